"""A tiny project for every registered task. A task without one here fails the tests that walk the table."""

from tests.support.contrastive_parts import CONVNET, class_project
from tests.support.harness import Project, draw_photos
from tests.support.setups import BATCHNORM, SETUPS
from tests.support.video_task import video_project
from tests.support.videos import draw_videos

_EVERY_PART = {
    **{f"train.{key}": 2 for key in ("checkpoint_save", "checkpoint_test")},
    "train.total_iter": 4,
    "train.checkpoint_print": 1,
    "train.manual_seed": 1,
    "train.E_decay": 0.5,
}
_FINE_TUNING = {"mixup": 1, "cutmix": 1, "rare_class_margin": 0.3, "backbone_frozen_iter": 1, "backbone_lr_mul": 0.5}


def tiny_task(name, folder):
    """The project, its `--set` changes for a run of four steps, and the flags that run it on the user's files."""
    project, changes, flags = _MAKERS[name](name, folder)
    return project, changes | _EVERY_PART, [*flags, "--output", "out"]


def _restoration(name, folder):
    draw_photos(folder / "train", 5)
    draw_photos(folder / "test", 2, seed=1)
    changes = SETUPS[name] | ({} if name == "plain4" else BATCHNORM)
    return Project(folder), changes, ["--input", "test", "--set", "test.sigma=10"]


def _neighbors(name, folder):
    project, _, flags = _restoration("plain", folder)
    noisy = {"dataset_type": "noisy", "dataroot_L": "train", "H_size": 16, "dataloader_batch_size": 6}
    project.replace(model=name, datasets=project.options["datasets"] | {"train": noisy})
    return project, BATCHNORM, flags


def _classes(name, folder):
    project = class_project(folder, "simclr" if name == "classify" else name)
    if name == "classify":
        data = {"dataset_type": "classes", "dataroot": "train", "image_size": 16, "dataloader_batch_size": 6}
        netG = {"net_type": "classifier", "backbone": CONVNET}
        project.replace(model=name, datasets={"train": data, "test": data}, netG=netG, train=_FINE_TUNING)
    if name == "burst":
        backbone = {"name": "convnet", "widths": [4], "strides": [2]}
        project.replace(netG={"net_type": "burst", "backbone": backbone, "widths": [4, 4]})
    draw_photos(folder / "own" / "scene", 3, seed=2)
    return project, {}, ["--input", "own"]


def _clips(name, folder):
    draw_videos(folder / "videos", 2)
    data = {"dataroot": "videos", "image_size": 16}
    return _project(name, folder, data, {"net_type": "rnn", "hidden": 4}), {}, ["--input", "videos"]


def _video(name, folder):
    return video_project(folder), {"train.fix_keys": ["head"], "train.fix_iter": 3}, ["--input", "test"]


def _grounding(name, folder):
    draw_photos(folder / "own", 1)
    netG = {"net_type": "zsgnet", "levels": [5, 5], "nc": 4, "nb": 1, "emb_dim": 4, "lstm_dim": 4}
    project = _project(name, folder, {"synthetic_scenes": 5, "resize_img": 16}, netG)
    return project, {}, ["--input", "own/0.png", "--query", "the red circle"]


def _project(name, folder, data, netG):
    data |= {"dataset_type": name, "dataloader_batch_size": 4}
    options = {"task": "run", "model": name, "gpu_ids": [], "datasets": {"train": data, "test": data}}
    return Project(folder, options | {"netG": netG | {"backbone": CONVNET}})


_MAKERS = {
    **dict.fromkeys(("plain", "plain2", "plain4", "gan"), _restoration),
    **dict.fromkeys(("classify", "moco", "simclr", "burst"), _classes),
    "neighbors": _neighbors,
    "vrt": _video,
    "clips": _clips,
    "grounding": _grounding,
}

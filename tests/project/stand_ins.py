"""What the manual's commands find in their working folder, and how its recipes are made small."""

import json
import shutil
from functools import partial, reduce

import cv2
import numpy as np
import tifffile
import torch

from kairkit.config.json_file import read_json
from models.select_network import build_network
from tests.support.harness import ROOT, draw_photos
from tests.support.video_data import write_clips


def photos(count, size=(40, 48), seed=0):
    return partial(draw_photos, count=count, size=size, seed=seed)


def photo(path):
    cv2.imwrite(str(path), cv2.resize(np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8), (48, 40)))


def video(path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 4, 4, 3), np.uint8)
    avi = path.with_suffix(".avi")
    writer = cv2.VideoWriter(str(avi), cv2.VideoWriter.fourcc(*"MJPG"), 12, (32, 32))
    for frame in frames:
        writer.write(cv2.resize(frame, (32, 32)))
    writer.release()
    avi.rename(path)


def scenes(path):
    """Images, and masks of three classes."""
    (path / "masks").mkdir(parents=True)
    for image in draw_photos(path / "images", 2, (48, 48)).iterdir():
        cv2.imwrite(str(path / "masks" / image.name), cv2.imread(str(image), cv2.IMREAD_GRAYSCALE) // 86)


def phrases(path):
    draw_photos(path / "images", 2)
    for name in ("train", "val"):
        (path / f"{name}.csv").write_text('img_id,bbox,query\n0.png,"[1,1,20,20]",a cup\n1.png,"[9,9,30,30]",a dog\n')


def stack(path):
    pages = np.random.default_rng(0).poisson(1000, (3, 2, 40, 48)).astype(np.uint16)
    tifffile.imwrite(path, pages, imagej=True, metadata={"axes": "TZYX"})


def weights(network, *keys):
    def write(path):
        state = build_network(network).state_dict()
        torch.save(dict.fromkeys(keys, state) or state, path)

    return write


_CLASSES = ("train/cat", "train/dog", "val/cat", "val/dog")
_COMPACT = {"num_feat": 4, "num_conv": 1}
_IMDN = {"nc": 8, "nb": 1}

DATA = {
    "options": partial(shutil.copytree, ROOT / "options"),
    "examples": partial(shutil.copytree, ROOT / "examples", ignore=shutil.ignore_patterns("__pycache__")),
    "photo.jpg": photo,
    "photo.png": photo,
    "photos/train": photos(3, (72, 80)),
    "photos/test": photos(2, seed=1),
    "bursts/a": photos(3, seed=2),
    "bursts/b": photos(3, seed=3),
    "McMaster": photos(2),
    **{f"trainsets/{name}": photos(1) for name in ("denoising/train", "denoising/val", "sr/train", "sr/val", "noisy")},
    "testsets/set12": photos(1),
    "testsets/set5": photos(1),
    "results/bicubic": photos(1, seed=1),
    "results/mine": photos(1, seed=2),
    "results/real": photos(1, (96, 192)),
    **{f"classes/{name}": photos(4, (32, 32), seed) for seed, name in enumerate(_CLASSES)},
    **{f"videos/{name}/0.avi": video for name in _CLASSES},
    **{f"clips/{name}": lambda path: write_clips(path, [path.name], 4, (32, 32)) for name in ("train", "test")},
    "scenes/train": scenes,
    "scenes/val": scenes,
    "phrases": phrases,
    "clip.mp4": video,
    "stacks/noisy.tif": stack,
    "realesr-general-x4v3.pth": weights({"net_type": "SRVGGNetCompact", **_COMPACT}, "params"),
    "imdn_baseline.pth": weights({"net_type": "imdn", **_IMDN}),
    "dncnn_25.pth": weights({"net_type": "dncnn", "nc": 4, "nb": 3, "act_mode": "R"}),
    "ircnn_gray.pth": weights({"net_type": "ircnn"}, "11", "12"),
}
"""For each path, the function that makes it."""

SHORTER = {"train.total_iter": 2, "datasets.train.dataloader_batch_size": 4, "datasets.train.dataloader_num_workers": 0}
"""For every training. These win over the command's own keys."""


def _network(**keys):
    return {f"netG.{key}": value for key, value in keys.items()}


_PATCH = {"datasets.train.H_size": 32}
_DEGRADED = {**_PATCH, "datasets.train.crop_size": 48}

SMALLER = {
    "options/denoising/small.json": _network(nc=12, nb=2),
    "options/denoising/cpu.json": _network(nc=[4, 4, 4, 4]) | _PATCH,
    "options/denoising/noisy_only.json": _network(nc=8, nb=1) | _PATCH,
    "options/sr/small.json": _network(nc=8, nb=1),
    "options/sr/cpu_symmetric.json": _network(nc=8, nb=1) | _PATCH,
    "options/realworld/small.json": _network(**_COMPACT) | _DEGRADED,
    "options/realworld/finetune.json": _network(**_COMPACT) | _DEGRADED,
    "examples/finetune_imdn.json": _network(**_IMDN) | _DEGRADED,
    "options/video/small.json": _network(radius=1, nc=8, nb=1)
    | {"datasets.train.num_frame": 3, "datasets.train.gt_size": 32},
    "options/clips/small_cnn.json": _network(backbone="convnet")  # which needs no download
    | {"datasets.train.image_size": 32, "datasets.train.resize": 32},
    "options/classify/finetune.json": _network(backbone="convnet"),
    "options/grounding/finetune.json": _network(backbone={"name": "convnet", "frozen": True})
    | {"datasets.train.resize_img": 32},
    "options/grounding/small.json": {"datasets.test.synthetic_scenes": 4},
}
"""Written into the working folder's copies of these files."""


def shrink(path, changes):
    options = read_json(path)[0]
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(lambda section, inner: section.setdefault(inner, {}), sections, options)[name] = value
    path.write_text(json.dumps(options), encoding="utf-8")


def draw(folder):
    for name, make in DATA.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        make(folder / name)
    for name, changes in SMALLER.items():
        shrink(folder / name, changes)
    return folder

"""MoCo, SimCLR and linear evaluation, through the commands."""

import numpy as np
import pytest
import torch

from kairkit.config.options import read_layers
from kairkit.core.errors import InputError
from models.backbones import build_backbone
from models.backbones.features import frozen_encoder
from models.select_model import define_Model
from tests.support.contrastive_parts import CONVNET, HERE, OPTIONS, WITHOUT_BATCHNORM, class_project, under
from tests.support.harness import ROOT, assert_identical, draw_photos

RECIPES = [
    path
    for folder in ("simclr", "moco", "linear", "burst")
    for path in sorted((ROOT / "options" / folder).glob("*.json"))
    if path.name != "default.json"
]
ONE_PLAIN_STEP = {"train.G_optimizer_type": "sgd", "train.G_optimizer_lr": 100, "train.total_iter": 1}


@pytest.fixture
def make(tmp_path):
    made = []
    yield lambda task: made.append(class_project(tmp_path, task)) or made[-1]
    for project in made:
        project.close()


@pytest.fixture(scope="module")
def simclr(tmp_path_factory):
    project = class_project(tmp_path_factory.mktemp("simclr"), "simclr")
    project.train().ok()
    return project


@pytest.mark.parametrize("task", OPTIONS)
def test_exact_resume_with_the_whole_history(make, simclr, task):
    project = make(task)
    changes = {"path.backbone_init_from": str(simclr.models() / "4_G.pth"), "train.fast": True}
    changes["netG.backbone.frozen"] = task in ("linear", "burst")
    project.train({**changes, "task": "whole", "train.checkpoint_test": 1}).ok()  # validation must change nothing
    project.train({**changes, "train.total_iter": 2}).ok()
    project.train(changes).ok()
    project.assert_same_run(4)
    assert project.metrics("train") == project.metrics("train", "whole") and len(project.metrics("train")) == 4


def test_two_ranks_give_the_simclr_gradients_and_scores_of_one_process(make):
    project = make("simclr")
    changes = {**ONE_PLAIN_STEP, "netG.backbone": WITHOUT_BATCHNORM, "test.knn_k": 3}
    project.train({**changes, "task": "start", "train.G_optimizer_lr": 0}).ok()
    project.train({**changes, "task": "whole"}).ok()
    assert "sync_batchnorm" in project.train_on_ranks(2, changes)[0].text
    start, one, two = (project.load("1_G.pth", task) for task in ("start", "whole", "run"))
    for key, weight in start.items():
        gradient = weight - one[key]
        assert (weight - two[key] - gradient).norm() < 1e-3 * gradient.norm(), key
    for phase in ("train", "test"):
        ours, whole = ({**project.metrics(phase, task)[-1], "phase": 0} for task in ("run", "whole"))
        assert ours == pytest.approx(whole, rel=1e-5)
    assert project.scores(changes)["mean"] == {"knn_top1": project.metrics("test")[-1]["knn_top1"]}


def test_every_rank_enqueues_the_keys_of_all_as_do_micro_batches(make):
    project = make("moco")
    changes = {"model": HERE + "MoCoShowingQueues", "netG.backbone": WITHOUT_BATCHNORM, "train.total_iter": 2}
    changes["train.G_optimizer_type"] = "sgd"
    project.train({**changes, "task": "whole"}).ok()
    project.train({**changes, "task": "parts", "train.accumulation_steps": 2}).ok()
    project.train_on_ranks(2, changes)
    for step in (1, 2):
        names = ("whole_0", "parts_0", "run_0", "run_1")
        whole, parts, first, second = (torch.load(project.folder / f"queue_{name}_{step}.pth") for name in names)
        assert_identical(first, second)
        assert first["pointer"] == 8 * step % 11
        torch.testing.assert_close([first, parts], [whole, whole])
    for task in ("run", "parts"):
        torch.testing.assert_close(project.load("2_G.pth", task), project.load("2_G.pth", "whole"))


def test_moco_resumes_exactly_on_two_ranks(make):
    project = make("moco")
    for changes in ({"task": "whole"}, {"train.total_iter": 2}, {}):
        project.train_on_ranks(2, changes)
    project.assert_same_run(4)


def test_the_key_encoder_starts_as_G_follows_by_momentum_and_keeps_its_own_statistics(make, simclr):
    project, start = make("moco"), simclr.load("4_G.pth")
    project.train({"path.init_from": str(simclr.models() / "4_G.pth"), "train.total_iter": 1}).ok()
    G, K = project.load("1_G.pth"), project.load("1_K.pth")
    for key in (key for key in G if key.endswith(("weight", "bias"))):
        assert not torch.equal(G[key], start[key])
        torch.testing.assert_close(K[key], 0.75 * start[key] + 0.25 * G[key])
    counter = "backbone.layers.0.1.num_batches_tracked"
    assert (G[counter] - start[counter], K[counter] - start[counter]) == (1, 4)


def test_keys_are_shuffled_among_sub_batches_and_come_back_in_order():
    model = define_Model({**OPTIONS["moco"], "is_train": True})
    seen, images = [], torch.rand(16, 3, 8, 8)
    model.netK.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.netK.eval()
    keys = model.encode_keys(images)
    assert [len(part) for part in seen] == [4] * 4 and not torch.equal(torch.cat(seen), images)
    torch.testing.assert_close(keys, torch.nn.functional.normalize(model.netK(images)))


def test_a_skipped_step_leaves_the_queue_and_the_key_encoder_clean(make):
    project = make("moco")
    assert "Step 3 was skipped" in project.train({"model": HERE + "MoCoWithBadKeys", "train.checkpoint_save": 1}).text
    for label in ("G", "K", "Queue"):
        assert_identical(project.load(f"3_{label}.pth"), project.load(f"2_{label}.pth"))
    queue = project.load("4_Queue.pth")
    assert queue["keys"].isfinite().all() and queue["pointer"] == 3 * 8 % 11


@pytest.mark.parametrize(
    ("task", "changes", "words"),
    [
        ("simclr", {"train.accumulation_steps": 2}, "its own negatives"),
        ("simclr", {"datasets.train.dataloader_batch_size": 1}, "at least 2"),
        ("simclr", {"datasets.train.dataset_type": "classes"}, '"views"'),
        ("moco", {"sync_batchnorm": True}, "sync_batchnorm"),
        ("moco", {"datasets.train.views": 3}, "2 views"),
    ],
)
def test_what_would_train_wrongly_is_refused(make, task, changes, words):
    make(task).train(changes).refused(words)


def test_flat_folders_train_without_a_score_and_a_long_queue_is_warned_of(make):
    project = make("moco")
    flat = {"datasets.train.dataroot": "train/a", "datasets.test.dataroot": "test/a"}
    assert "own old keys" in project.train(flat).ok().text
    assert "knn_top1" not in project.metrics("test")[-1] and project.scores(flat)["mean"] == {}
    scores = project.scores()
    assert list(scores["mean"]) == ["knn_top1"] and "leave-one-out" in scores["protocol"]


def test_weights_alone_write_features(simclr, tmp_path):
    (draw_photos(tmp_path / "in", 2, (16, 16)) / "broken.png").write_text("no image")
    command = "main_test", "--model_path", simclr.models() / "4_G.pth", "--input", tmp_path / "in", "--output", tmp_path
    for _ in range(2):
        simclr.command(*command).refused("1 of the files")
    with np.load(tmp_path / "features.npz") as written:
        assert written["files"].tolist() == ["0.png", "1.png"] and written["features"].shape == (2, 8)
    (tmp_path / "features.npz").write_text("mine")
    simclr.command(*command).refused("no earlier result")


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


LAYOUTS = {
    "official MoCo": lambda state: {
        "epoch": 200,
        "arch": "resnet18",
        "state_dict": {
            **prefixed("module.encoder_k.", {key: value + 1 for key, value in state.items()}),
            **prefixed("module.encoder_q.", {**state, "fc.0.weight": torch.ones(4, 16)}),
            "module.queue": torch.ones(4, 8),
            "module.queue_ptr": torch.zeros(1, dtype=torch.long),
        },
    },
    "DataParallel MoCo": lambda state: {
        "encoder": prefixed("module.resnet.", {**state, "fc.weight": torch.ones(4, 16)})
    },
    "SimCLR": lambda state: {**prefixed("encoder.", state), "projector.projector.0.weight": torch.ones(4, 16)},
    "module": lambda state: prefixed("module.", state),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_probe_leaves_a_foreign_backbone_bit_identical(make, layout):
    project, backbone = make("linear"), {"name": "resnet18", "width": 2}
    state = {
        key: value + torch.rand(()).to(value.dtype) for key, value in build_backbone(backbone).state_dict().items()
    }
    torch.save(LAYOUTS[layout](state), project.folder / "foreign.pth.tar")
    project.replace(netG={"net_type": "classifier", "backbone": {**backbone, "frozen": True}})
    project.train({"path.backbone_init_from": "foreign.pth.tar", "train.total_iter": 2}).ok()
    trained = project.load("2_G.pth")
    assert_identical({key: trained[key] for key in state}, state)
    encoder = frozen_encoder(project.folder / "foreign.pth.tar", backbone=backbone)
    assert_identical(encoder.backbone.state_dict(), state)
    with pytest.raises(InputError, match="which backbone"):
        frozen_encoder(project.folder / "foreign.pth.tar")


@pytest.mark.parametrize("frozen", [True, False])
def test_our_weights_start_a_probe_and_a_fine_tune(make, simclr, frozen):
    project, start = make("linear"), under("backbone.", simclr.load("4_G.pth"))
    changes = {"path.backbone_init_from": str(simclr.run()), "train.G_optimizer_lr": 1e-4}
    assert "random weights" not in project.train({**changes, "netG.backbone.frozen": frozen}).ok().text
    trained = project.load("4_G.pth")
    assert {torch.equal(trained[key], value) for key, value in start.items()} == {frozen}
    torch.testing.assert_close(trained["layers.0.0.weight"], start["layers.0.0.weight"], atol=1e-3, rtol=0)


def test_a_probe_warns_of_a_random_backbone_and_refuses_other_strides(make, simclr):
    project = make("linear")
    assert "random weights" in project.train({}, "--check").ok().text
    assert "random weights" not in project.train({"netG.backbone.frozen": False}, "--check").ok().text
    changes = {"path.backbone_init_from": str(simclr.run()), "netG.backbone.strides": [2, 1, 1]}
    project.train(changes).refused("path.backbone_init_from", "strides")


def test_a_folded_probe_is_not_called_random_on_resume(make, simclr):
    project, changes = make("linear"), {"path.backbone_init_from": str(simclr.run()), "merge_bn": True}
    texts = [
        project.train({**changes, "merge_bn_startpoint": 1, "train.total_iter": last}).ok().text for last in (2, 4)
    ]
    assert "Resuming from step 2" in texts[1] and "random weights" not in "".join(texts)


def test_a_frozen_encoder_gives_dense_features_of_any_width(simclr):
    path, frames = simclr.models() / "4_G.pth", torch.rand(2, 3, 3, 13, 18)
    backbone = build_backbone(CONVNET).eval()
    backbone.load_state_dict(under("backbone.", simclr.load("4_G.pth")))
    encoder = frozen_encoder(simclr.run()).train()
    features = encoder(frames)
    assert features.shape == (2, 3, 3 + 4 + 8 + 8, 13, 18) and not features.requires_grad
    assert_identical(encoder.backbone.state_dict(), backbone.state_dict())
    torch.testing.assert_close(features[:, :, :3], frames)
    torch.testing.assert_close(features[1, :, -8:, 5, 7], backbone(frames[1]))
    torch.testing.assert_close(frozen_encoder(path, 6)(frames[0, 0]), features[0, 0, [0, 1, 3, 4, 7, 15]])
    for arguments in ({"width": 24}, {"width": 0}, {"stages": 3}):
        with pytest.raises(InputError):
            frozen_encoder(path, **arguments)


def shrunk(path):
    """Paths and sizes for a cheap step. A ResNet keeps its depth, and 8 channels: with fewer, oneDNN's strided
    channels-last 1x1 convolution corrupts memory on AVX2."""
    opt = read_layers(path).values
    changes = {"datasets.train.dataloader_batch_size": 16 if opt.get("dist") else 4, "gpu_ids": []}
    for name in ("train", "test"):
        changes |= {f"datasets.{name}.dataroot": name, f"datasets.{name}.dataloader_num_workers": 0}
    changes["datasets.train.H_size" if opt["model"] == "burst" else "datasets.train.image_size"] = 16
    if path.stem != "small":
        backbone = opt["netG"]["backbone"]
        changes["netG.backbone"] = {"name": backbone if isinstance(backbone, str) else backbone["name"], "width": 8}
    return changes


@pytest.mark.parametrize("path", [path for path in RECIPES if path.stem != "small"], ids=lambda path: path.stem)
def test_a_large_recipe_passes_the_check_and_says_that_it_was_not_run(make, path):
    text = make("simclr").train(shrunk(path), "--check", opt=path).ok().text
    assert "unknown key" not in text and "Not run to the end" in path.read_text()


def test_the_small_recipes_build_on_one_another(make):
    project = make("simclr")

    def run(folder, changes):
        path = ROOT / "options" / folder / "small.json"
        assert (
            "unknown key" not in project.train({**shrunk(path), "train.total_iter": 1, **changes}, opt=path).ok().text
        )
        return project.load("1_G.pth", changes.get("task", f"{folder}_small"))

    simclr, moco = run("simclr", {}), run("moco", {})
    for start, trained in [
        (simclr, run("linear", {"path.backbone_init_from": "runs/simclr_small"})),
        (moco, run("linear", {"path.backbone_init_from": "runs/moco_small", "task": "second"})),
        (simclr, under("backbone.", run("burst", {}))),  # finds the run by itself
    ]:
        backbone = under("backbone.", start)
        assert_identical({key: trained[key] for key in backbone}, backbone)

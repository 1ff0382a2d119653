"""`train.G_losses`, and the losses beyond KAIR's."""

import json

import numpy as np
import pytest
import torch

from kairkit.core.errors import InputError
from kairkit.degradations.sharpening import sharpen_batch
from kairkit.media.imageio import read_image
from models.backbones import build_backbone
from models.select_loss import LOSSES, define_loss
from tests.support.harness import assert_identical
from tests.support.recipes import write_formula_vgg
from tests.support.tasks import tiny_task

COLOUR = {"n_channels": 3, "netG.in_nc": 3, "netG.out_nc": 3}
WITHOUT_A_NETWORK = [name for name in LOSSES.entries if name != "perceptual"]
CONVNET = {"name": "convnet", "widths": [4, 6], "strides": [2, 2]}


@pytest.fixture(scope="module")
def vgg_file(tmp_path_factory):
    return str(write_formula_vgg(tmp_path_factory.mktemp("vgg") / "vgg19.pth"))


def loss_of(kind, **arguments):
    return define_loss({"G_losses": [{"type": kind, **arguments}]})[0]


def images(side=24, channels=3):
    return torch.rand(3, 2, channels, side, side, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("kind", WITHOUT_A_NETWORK)
def test_a_loss_falls_along_its_gradient_which_is_finite_even_on_black(kind):
    loss, (noise, target, _) = loss_of(kind), images()
    estimate = (target + 0.3 * (noise - 0.5)).requires_grad_()
    (slope,) = torch.autograd.grad(before := loss(estimate, target, target), estimate)
    assert loss(target, target, target) < loss(estimate - 0.01 * slope.sign(), target, target) < before
    for same in (target, 0 * target):
        estimate = same.clone().requires_grad_()
        assert torch.autograd.grad(loss(estimate, same, same), estimate)[0].isfinite().all()


@pytest.mark.parametrize("kind", WITHOUT_A_NETWORK)
def test_grey_gives_the_value_of_three_equal_channels_or_is_refused(kind):
    grey = images(channels=1)
    if kind in ("colour", "cosine"):
        with pytest.raises(InputError, match=f"The {kind} loss"):
            loss_of(kind)(*grey)
    elif kind not in ("l2sum", "ldl"):  # which add up the channels
        torch.testing.assert_close(loss_of(kind)(*grey), loss_of(kind)(*(x.expand(-1, 3, -1, -1) for x in grey)))


class TestAgainstOthers:
    @pytest.fixture
    def golden(self, reference):
        return json.loads((reference / "basicsr/cases/losses.json").read_text())

    @staticmethod
    def set5(reference, folder, repeat):
        paths = sorted((reference / "images/set5" / folder).iterdir())
        crops = [read_image(path).repeat(repeat, 0).repeat(repeat, 1)[:192, :192] for path in paths]
        return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255

    def test_values(self, reference, golden):
        E, H, average = (self.set5(reference, *f) for f in (("LR_bicubic/X4", 4), ("HR", 1), ("LR_bicubic/X2", 2)))
        cases = [case for case in golden["losses"] if case["loss"] in LOSSES.entries]
        assert {case["loss"] for case in cases} == set(WITHOUT_A_NETWORK) - {"l1", "l2", "l2sum", "ssim"}
        for case in cases:
            options = {key.replace("times", "weight"): value for key, value in case["options"].items()}
            value = loss_of(case["loss"], **options)(E, H, average + 1e-4)
            assert value.item() == pytest.approx(case["value"], rel=1e-4), case

    def test_perceptual_and_style(self, reference, golden, vgg_file):
        E, H = (self.set5(reference, *folder)[:2, :, :48, :48] for folder in (("LR_bicubic/X4", 4), ("HR", 1)))
        for case in golden["perceptual"]:
            for key, off in (("l_percep", "style_weight"), ("l_style", "feature_weight")):
                if key in case:
                    value = loss_of("perceptual", path=vgg_file, **case["options"] | {off: 0})(E, H)
                    assert value.item() == pytest.approx(case[key], rel=1e-4), case
        assert loss_of("perceptual", path=vgg_file)(E, H).item() == pytest.approx(
            golden["perceptual"][0]["l_percep"], 1e-4
        )


class TestOnABackbone:
    @pytest.fixture
    def backbone(self, tmp_path):
        backbone = build_backbone(CONVNET).eval()
        torch.save(backbone.state_dict(), tmp_path / "backbone.pth")
        return backbone, {"backbone": CONVNET, "path": str(tmp_path / "backbone.pth")}

    def test_the_stages_are_compared_and_never_change(self, backbone):
        (network, named), (x, y, _) = backbone, images()
        first, second = ((a - b).abs().mean() for a, b in zip(network.stages(x), network.stages(y)))
        torch.testing.assert_close(loss_of("perceptual", **named).train()(x, y), first + second)
        loss = loss_of("perceptual", **named, layer_weights={"stage2": 3})
        torch.testing.assert_close(loss(x, y), 3 * second)
        assert not any(parameter.requires_grad for parameter in loss.parameters())

    def test_a_transformers_layers_are_named(self, tmp_path):
        pytest.importorskip("timm")
        sizes = {"img_size": 32, "depth": 2, "embed_dim": 12}
        section = {"name": "timm/vit_tiny_patch16_224", "arguments": sizes}
        torch.save(build_backbone(section).state_dict(), tmp_path / "vit.pth")
        named, (x, y, _) = {"backbone": section, "path": str(tmp_path / "vit.pth")}, images(32)
        with pytest.raises(InputError, match=r"layer_weights, from .*blocks\.1"):
            loss_of("perceptual", **named)
        loss = loss_of("perceptual", **named, layer_weights={"blocks.1": 1}, style_weight=1)
        assert loss(y, y) == 0 < torch.autograd.grad(loss(x.requires_grad_(), y), x)[0].abs().sum()

    @pytest.mark.download
    def test_a_pretrained_one_tells_a_blur_from_a_change_of_brightness(self):
        loss, (x, _, _) = loss_of("perceptual", backbone="timm/resnet18.a1_in1k"), images(64)
        blurred = torch.nn.functional.avg_pool2d(x, 3, 1, 1)
        assert loss(blurred, x) > 2 * loss(x + (blurred - x).abs().mean(), x) > 0


def test_a_target_can_be_sharpened():
    x, y, _ = images()
    assert loss_of("l1", sharpen=True)(x, y) == (x - sharpen_batch(y)).abs().mean() != loss_of("l1")(x, y)


def test_each_loss_is_logged_by_name_and_a_resume_is_exact(project, vgg_file):
    project.write("mine.py", "def worst(E, H, power):\n    return (E - H).abs().max() ** power")
    listed = [
        "l1",
        {"type": "L1", "weight": 0.5, "sharpen": True},
        {"type": "psnr", "weight": "1e-2"},
        {"type": "ldl", "name": "artefacts"},
        {"type": "perceptual", "path": vgg_file, "layer_weights": {"relu1_2": 1}},
        {"type": "mine.py:worst", "power": 2},
        {"type": "fft", "weight": 0},
    ]
    project.replace(train=project.options["train"] | {"G_losses": listed})
    project.train({"task": "whole"}).ok()
    project.train({"train.total_iter": 4}).ok()
    project.train().ok()
    project.assert_same_run(8)
    record = project.metrics("train")[-1]
    names = ["l1", "l1_2", "psnr", "artefacts", "perceptual", "worst"]
    assert record.keys() - {"step", "phase", "epoch", "lr"} == {*names, "G_loss"}
    assert sum(record[name] for name in names) == pytest.approx(record["G_loss"], abs=1e-5)
    scores = [record["psnr"] for record in project.metrics("test")]  # the loss of this name must not turn it round
    assert_identical(project.load("best/best_G.pth"), project.load(f"{4 * (1 + int(np.argmax(scores)))}_G.pth"))


@pytest.mark.parametrize("task", ["plain", "gan"])
def test_the_keys_for_one_loss_are_a_list_of_one(tmp_path, task):
    project, common, _ = tiny_task(task, tmp_path)
    common |= {"train.accumulation_steps": 2, "datasets.train.dataloader_batch_size": 2, "train.total_iter": 2}
    project.train(common | {"task": "keys", "train.G_lossfn_type": "l2sum", "train.G_lossfn_weight": 0.3}).ok()
    project.train(common | {"train.G_losses": [{"type": "l2sum"}], "train.G_losses.0.weight": 0.3}).ok()
    assert_identical(project.load("2_G.pth"), project.load("2_G.pth", "keys"))
    record = project.metrics("train")[-1]
    assert record["l2sum"] == record["G_loss"] == project.metrics("train", "keys")[-1]["G_loss"]


def test_a_gan_may_have_no_other_loss_and_show_D_sharpened_targets(tmp_path):
    project, changes, _ = tiny_task("gan", tmp_path)
    for task, sharpen in (("plain", False), ("sharp", True)):
        project.train(
            changes | {"task": task, "train.G_losses": [], "train.D_sharpen": sharpen, "train.total_iter": 1}
        ).ok()
    plain, sharp = (project.metrics("train", task)[0] for task in ("plain", "sharp"))
    assert "G_loss" not in plain and plain["D_real"] != sharp["D_real"]


def test_ldl_spares_what_G_does_better_than_its_average():
    x, y, _ = images()
    assert loss_of("ldl")(x, y, y + 2) == 0 < loss_of("ldl")(x, y, y)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train.G_losses": {"type": "l1"}}, ["should be a list"]),
        ({"train.G_losses": ["l1", {"weight": 2}]}, ["entry 1: type: is required"]),
        ({"train.G_losses": ["color"]}, ['Did you mean "colour"']),
        ({"train.G_losses": [{"type": "fft", "wieght": 2}]}, ['Did you mean "weight"']),
        ({"train.G_losses": [{"type": "ms_ssim_l1", "alpha": 2}]}, ["entry 0: alpha"]),
        ({"train.G_losses": [{"type": "l1", "weight": -1}]}, ["entry 0: weight"]),
        ({"train.G_losses": []}, ["a weight above 0"]),
        ({"train.G_losses": ["l1"], "train.G_losses.1.weight": 1}, ["only 1 entries"]),
        ({"train.G_losses": ["ldl"], "train.E_decay": 0}, ["train.E_decay"]),
        ({"train.G_losses": ["ms_ssim"], "datasets.train.H_size": 8}, ["H_size"]),
        ({"train.G_losses": [{"type": "perceptual", "backbone": "resnet18"}]}, ["random weights"]),
        ({"train.G_losses": [{"type": "perceptual", "layer_weights": {"conv5_5": 1}}]}, ['no layer "conv5_5"']),
    ],
)
def test_a_wrong_list_is_refused(project, changes, words):
    project.train(changes, "--check").refused(*words)


@pytest.mark.parametrize("result", ["loss.detach()", "loss.item()", "E - H", "loss, None"])
def test_a_loss_that_would_train_nothing_is_named(project, result):
    project.write("mine.py", f"def odd(E, H):\n    loss = (E - H).mean()\n    return {result}")
    project.train({"train.G_losses": ["l1", "mine.py:odd"]}, "--check").refused("train.G_losses: odd")


def test_a_patch_that_vgg_would_pool_away_is_refused(vgg_file):
    with pytest.raises(InputError, match="at least 16 pixels"):
        loss_of("perceptual", path=vgg_file)(*images(15)[:2])


def test_a_single_loss_that_the_list_replaces_is_named(project):
    changes = {"train.G_losses": ["l1"], "train.G_lossfn_type": "l2"}
    assert "no effect: G_lossfn_type" in project.train(changes, "--check").ok().text

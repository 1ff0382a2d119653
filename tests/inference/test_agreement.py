"""`--input`, the Python API and an export give what validation scored, or are refused."""

import shutil

import numpy as np
import pytest
import torch

import kairkit
from kairkit.core.errors import InputError
from kairkit.media.imageio import read_image, write_image
from tests.support.harness import draw_photos

MINE = """
import torch
import torch.nn.functional as F
from models.model_base import ModelBase
from models.model_plain import ModelPlain
from models.select_network import define_G

class Bare(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def run(self, L):
        return self.netG(L)

    def compute_losses(self):
        self.E = self.run(self.batch["L"])
        return {"G_loss": F.l1_loss(self.E, self.batch["H"])}

class Clips(Bare):
    def run(self, L):
        return self.netG(L).clamp(0, 1)

class Pads(Bare):
    def run(self, L):
        return self.netG(F.pad(L, (0, 3, 0, 5), mode="replicate"))[..., :-5, :-3]

class AddsNoise(Bare):
    def run(self, L):
        self.L = L + 1e-4 * torch.randn_like(L)
        return self.netG(self.L)

class FromTheTarget(Bare):
    def run(self, L):
        return self.netG(self.batch["H"] + 1e-4 * torch.randn_like(L))

class Scales(Bare):
    def run(self, L):
        return self.netG(L * 255) / 255

class Centres(Bare):
    def run(self, L):
        self.L = 2 * L - 1
        return self.netG(self.L)

class Inverts(Bare):
    def run(self, L):
        return self.netG(1 - L)

class Residual(Bare):
    def run(self, L):
        return (L + self.netG(L)) / 2

class KeepsNoOutput(Bare):
    def compute_losses(self):
        return {"G_loss": F.l1_loss(self.netG(self.batch["L"] * 255), self.batch["H"] * 255)}

class NeedsItsData(Scales):
    def run(self, L):
        assert self.batch["H_path"][0]
        return super().run(L)

class ShowsOtherwise(ModelPlain):
    def current_visuals(self):
        return {**super().current_visuals(), "E": self.E[0] / 2}

class Hooked(Bare):
    def input_to_result(self, L):
        return self.netG(4 * L - 2) / 4 + 0.5

    def run(self, L):
        return self.input_to_result(L)

class HookedAside(Hooked):
    def run(self, L):
        return self.netG(4 * L - 2)

class HookedPlain(ModelPlain):
    input_to_result = Hooked.input_to_result

class Learns(Hooked):
    def __init__(self, opt):
        super().__init__(opt)
        self.netH, self.offset = self.model_to_device(torch.nn.Conv2d(1, 1, 1)), 0.0

    def after_update(self, step):
        self.offset += 0.02

    def input_to_result(self, L):
        return super().input_to_result(L) + self.netH(L) / 4 + self.offset

class Prepares(Hooked):
    def __init__(self, opt):
        super().__init__(opt)
        self.code, self.mean = torch.rand(()) / 4, 0.0
        self.layers = [torch.nn.Sequential(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1)))]

    def define_optimizer(self):
        self.mean, self.gain = 0.2, torch.tensor(0.8)
        self.G_optimizer = torch.optim.Adam([*self.netG.parameters(), *self.layers[0].parameters()], 0.01)

    def input_to_result(self, L):
        return self.gain * self.netG(L) + self.code + self.mean - self.layers[0](L) / 4

class Darkens(Bare):
    def feed_data(self, data):
        super().feed_data({**data, "L": data["L"] ** 2})

class TakesNoFlag(ModelPlain):
    def feed_data(self, data):
        super().feed_data(data)

class HookedTooLate(Hooked):
    def feed_data(self, data):
        super().feed_data({**data, "L": data["L"] * 255})

class PlainScales(ModelPlain):
    def netG_forward(self):
        self.E = self.netG(4 * self.L - 2) / 4 + 0.5
"""
INPUT = ("--input", "test", "--output", "out")


def trained(project, name):
    project.write("mine.py", MINE)
    project.replace(model=f"mine.py:{name}")
    project.replace(
        datasets={
            **project.options["datasets"],
            "test": {"dataset_type": "dncnn", "dataroot_H": "test", "sigma_test": 0},
        }
    )
    for path in (project.folder / "test").iterdir():
        write_image(path, read_image(path, 1))
    project.train({"train.E_decay": 0}).ok()


def export(project, kind="onnx", *more):
    return project.command(
        "main_export", "--opt", "opt.json", "--format", kind, "--output", f"g.{kind.replace('int8', 'onnx')}", *more
    )


def assert_validated(project, picture, margin=0):
    validated = read_image(project.run() / "images" / "0" / "0_8.png", 1).astype(int)
    assert validated.std() > 10
    assert np.abs(picture.reshape(validated.shape) - validated)[: 40 - margin, : 48 - margin].max() <= 1


@pytest.mark.parametrize("name", ["Bare", "Clips", "Pads", "AddsNoise", "FromTheTarget", "PlainScales", "TakesNoFlag"])
def test_a_task_that_needs_no_hook_runs_as_it_is(project, name):
    trained(project, name)
    assert "Warning" not in project.test({}, *INPUT).ok().text
    assert_validated(project, read_image(project.folder / "out" / "0.png", 1), margin=4)


@pytest.mark.parametrize(
    "name",
    [
        "Scales",
        "Centres",
        "Inverts",
        "Residual",
        "KeepsNoOutput",
        "NeedsItsData",
        "ShowsOtherwise",
        "HookedTooLate",
        "Darkens",
    ],
)
def test_a_task_that_does_more_in_validation_is_refused(project, monkeypatch, name):
    trained(project, name)
    project.test({}, *INPUT).refused(name, "input_to_result")
    export(project).refused(name, "input_to_result")
    assert not (project.folder / "out").exists() and not (project.folder / "g.onnx").exists()
    monkeypatch.chdir(project.folder)
    with pytest.raises(InputError, match="input_to_result"):
        kairkit.load(options="opt.json")(np.zeros((8, 8), np.uint8))


def test_weights_alone_can_be_exported_from_any_task(project):
    trained(project, "PlainScales")
    export(project).refused("input_to_result")
    export(project, "safetensors").ok()


def test_a_task_that_cannot_be_checked_says_so(project):
    trained(project, "NeedsItsData")
    assert "it is not known whether" in project.test({"datasets.test.dataroot_H": "gone"}, *INPUT).ok().text


@pytest.mark.parametrize("name", ["Hooked", "HookedAside", "HookedPlain", "Learns", "Prepares"])
def test_the_hook_is_shared_by_all(project, monkeypatch, name):
    trained(project, name)
    psnr = project.metrics("test")[-1]["psnr"]
    assert project.scores()["mean"]["psnr"] == psnr
    assert "Warning" not in project.test({}, *INPUT).ok().text
    assert_validated(project, read_image(project.folder / "out" / "0.png", 1))
    monkeypatch.chdir(project.folder)
    assert_validated(project, kairkit.load(options="opt.json")(read_image("test/0.png", 1)))

    export(project).ok()
    import onnxruntime

    L = read_image("test/0.png", 1).transpose(2, 0, 1)[None].astype(np.float32) / 255
    assert_validated(
        project, (255 * onnxruntime.InferenceSession("g.onnx").run(None, {"input": L})[0].clip(0, 1)).round()
    )
    assert project.scores({}, "--model_path", "g.onnx")["mean"]["psnr"] == pytest.approx(psnr, abs=1e-3)
    project.test({}, "--model_path", "g.onnx", "--input", "test", "--output", "graph").ok()
    assert_validated(project, read_image("graph/0.png", 1))


def test_the_hook_can_be_quantised(project):
    trained(project, "Hooked")
    assert "Cost in psnr" in export(project, "int8", "--set", "export.timing_rounds=1").ok().text


@pytest.mark.parametrize("name", ["Learns", "Prepares"])
def test_the_best_weights_bring_the_rest_of_the_task(project, name):
    trained(project, name)
    best = max(record["psnr"] for record in project.metrics("test"))
    assert project.scores({}, "--model_path", "runs/run/models/best/best_G.pth")["mean"]["psnr"] == best


def test_weights_without_the_rest_of_their_step_warn(project):
    trained(project, "Learns")
    shutil.copy(project.models() / "8_G.pth", project.folder)
    assert "self.netH stays as it is built" in project.test({}, "--model_path", "8_G.pth").text


@pytest.mark.parametrize(
    ("method", "refused"),
    [
        ("def compute_logits(self): return super().compute_logits() + torch.arange(2.0)", True),
        ("def compute_logits(self): return self.netG(self.batch['L'] * 255)", True),
        ("def input_to_result(self, L): return self.netG(1 - L) + torch.arange(2.0)", False),
    ],
)
def test_a_classifier_is_checked_too(project, monkeypatch, method, refused):
    project.write("mine.py", f"import torch\nfrom models.model_classify import *\nclass M(ModelClassify):\n {method}")
    for number in range(2):
        draw_photos(project.folder / "classes" / str(number), 1, seed=number)
    block = {"dataset_type": "classes", "dataroot": "classes", "image_size": 16}
    network = {"net_type": "classifier", "backbone": {"name": "convnet", "widths": [4]}}
    project.replace(model="mine.py:M", n_channels=3, netG=network, datasets={"train": block, "test": block})
    project.train().ok()
    if refused:
        project.test({}, "--input", "classes").refused("input_to_result")
        return
    monkeypatch.chdir(project.folder)
    chance = kairkit.load(options="opt.json")("classes/0/0.png").probabilities["0"]
    assert -np.log(chance) == pytest.approx(project.scores()["items"][0]["loss"], rel=1e-4)


def test_the_self_ensemble_is_applied_or_refused(project):
    trained(project, "Bare")
    plain = project.scores({"model": "plain"}, "--x8")["mean"]["psnr"]
    assert project.scores({}, "--x8")["mean"]["psnr"] == plain != project.scores()["mean"]["psnr"]
    project.test({"model": "mine.py:Residual"}, "--x8").refused("test.x8", "input_to_result")


def test_predicting_again_adds_no_hook(project, monkeypatch):
    trained(project, "Bare")
    monkeypatch.chdir(project.folder)
    task = kairkit.load(options="opt.json").task
    hooks = len(task.netG.module._forward_hooks)
    task.in_memory_predictor()(torch.rand(1, 8, 8))
    assert len(task.netG.module._forward_hooks) == hooks and not task.netG.module._forward_pre_hooks

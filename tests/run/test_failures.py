"""A message names the true cause, and a result that is not finite is none."""

import json
import os
import sys

import pytest
import torch

import kairkit
import main_train
from kairkit.core.errors import InputError, RunError
from kairkit.media.imageio import read_image
from kairkit.run.failures import failures_explained
from tests.support.harness import USER

NOT_FINITE = """
import torch
from models.model_plain import ModelPlain

class Spoilt(ModelPlain):
    def netG_forward(self):
        super().netG_forward()
        if self.batch.get("H_path", [""])[0].endswith("1.png") and not self.is_train:
            self.E[..., 0, 0] = float(self.opt["value"])
"""


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "No such file", "/dev/shm/out of memory.png"),
        RuntimeError("my_shm_dataset is out of memory: DataLoader worker killed. Connection closed by peer"),
        ValueError("Expected more than 1 value per channel"),
    ],
)
def test_words_in_a_text_explain_nothing(error):
    with pytest.raises(type(error)) as raised, failures_explained():
        raise error
    assert raised.value is error


@pytest.mark.parametrize("where", ["torch.load", "PIL.Image.open"])
def test_lack_of_memory_is_no_damaged_file_and_moves_nothing(project, monkeypatch, where):
    project.train({"train.total_iter": 4}).ok()
    monkeypatch.setattr(where, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    for outcome in (project.train({"datasets.train.skip_unreadable": True}), project.test()):
        assert "damaged" not in outcome.refused("memory", status=1).text
    assert project.saved_steps() == [2, 4]


@pytest.mark.parametrize("workers", [0, 1])
def test_lack_of_memory_in_a_dataset_is_one_message(project, workers):
    project.write("mine.py", """
import numpy as np

class Huge:
    def __init__(self, block): ...
    def __len__(self): return 6
    def __getitem__(self, index): return np.empty(2**60, np.uint8)
""")  # fmt: skip
    changes = {"datasets.train": {"dataset_type": "mine.py:Huge", "dataloader_num_workers": workers}}
    project.start(changes).finish().refused("Out of memory", status=1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"netG.act_mode": "BR", "datasets.train": {"H_size": 1, "dataloader_batch_size": 1}}, "two samples"),
        ({"train.G_optimizer_lr": 1e39}, "G_optimizer_lr"),
        ({"train.G_optimizer_lr": 1e39, "train.G_optimizer_type": "muon"}, "G_optimizer_lr"),
        ({"netG.nc": 10**17}, "netG (dncnn)"),
        ({"netG.nc": 10**30}, "netG (dncnn)"),
        ({"task": "a\0"}, "task: holds a NUL"),
        ({"task": "x" * 300}, "cannot write"),
        ({"model": "~nobody_here/a.py:A"}, "no file"),
        ({"model": "x" * 300 + ".py:A"}, "no file"),
        ({"path.pretrained_netG": "x" * 300}, "Cannot read"),
        ({"datasets.train.dataroot_H": "x" * 300}, "no folder"),
        ({"train.G_optimizer_type": "torch.optim:LBFGS"}, "closure"),
        ({"datasets.train.dataset_type": USER + "Pool"}, "block of options"),
    ],
)
def test_bad_input_is_one_message(project, changes, words):
    project.train(changes).refused(words)


@pytest.mark.parametrize("name", ["~nobody_here/a.json", "x" * 300, "a\0", "loop.json"])
def test_a_file_that_cannot_be_extended_is_one_message(project, name):
    if name == "loop.json":
        if os.name != "posix":
            pytest.skip("makes a link")
        os.symlink(name, project.folder / name)
        project.train(opt=name).refused(name)
    project.write("other.json", json.dumps({"extends": name}))
    project.train(opt="other.json").refused()


@pytest.mark.parametrize("budget", [None, "7"])
def test_a_check_leaves_its_process_as_it_was(project, monkeypatch, budget):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setenv("KAIRKIT_CACHE_GB", budget) if budget else monkeypatch.delenv("KAIRKIT_CACHE_GB", raising=False)
    assert main_train.main(["--opt", "opt.json", "--check"]) == 0
    assert (os.environ.get("KAIRKIT_CACHE_GB"), sys.dont_write_bytecode) == (budget, False)


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_an_output_that_is_not_finite_is_neither_scored_nor_written(project, monkeypatch, value):
    project.write("mine.py", NOT_FINITE)
    changes = {"model": "mine.py:Spoilt", "value": value}
    project.train(changes).ok()
    project.test(changes, "--json", "scores.json", "--output", "out").refused("1 of 2 samples", "1.png", status=1)
    scores = json.loads((project.folder / "scores.json").read_text())
    assert ([item["name"] for item in scores["items"]], scores["failed"]) == (["0.png"], ["1.png"])
    assert scores["mean"]["psnr"] == scores["items"][0]["psnr"]
    assert [read_image(path).shape for path in (project.folder / "out" / "test").iterdir()] == [(40, 48, 3)]
    monkeypatch.chdir(project.folder)
    with pytest.raises(RunError, match=r"1\.png"):
        kairkit.test("opt.json", changes)


def test_weights_that_overflow_give_no_score(project):
    project.train().ok()
    weights = project.load("8_G.pth")
    for tensor in weights.values():
        tensor.fill_(1e30)
    torch.save(weights, project.folder / "w.pth")
    project.test({}, "--model_path", "w.pth", "--output", "out").refused("2 of 2 samples", status=1)
    assert not (project.folder / "out").exists()


def test_a_file_that_fails_its_crc_is_refused_and_one_without_is_read(tmp_path):
    from kairkit.weights.tensorfile import load_tensors

    tensors = {"a.weight": torch.ones(1000)}
    torch.save(tensors, path := tmp_path / "w.pth")
    load_tensors(path)
    ones = tensors["a.weight"].numpy().tobytes()
    (tmp_path / "hole.pth").write_bytes(path.read_bytes().replace(ones, bytes(4) + ones[4:]))
    with pytest.raises(InputError, match="fails its CRC"):
        load_tensors(tmp_path / "hole.pth")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "unchecked.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_tensors(tmp_path / "unchecked.pth")["a.weight"].sum() == 1000

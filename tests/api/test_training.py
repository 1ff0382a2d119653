"""`kairkit.train`, `test` and `export` give what the commands give."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kairkit
from tests.support.harness import ROOT, TINY

CELL = """
import torch, kairkit
from models.select_network import define_G

class Gain:
    value = 1.0

class Net(torch.nn.Conv2d):
    def __init__(self, size=3):
        super().__init__(1, 1, size, padding="same")

class Noise(torch.utils.data.Dataset):
    def __init__(self, opt):
        pass
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return {"L": (H := torch.rand(1, 12, 12)) + 0.1, "H": H}

class Task(kairkit.ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG, self.gain = self.model_to_device(define_G(opt)), Gain()
    def compute_losses(self):
        self.gain.value *= 0.9 if self.netG.training else 1
        self.E = self.netG(self.batch["L"])
        return {"G_loss": self.gain.value * (self.E - self.batch["H"]).abs().mean()}

options = {"extends": "opt.json", "model": Task, "netG": {"net_type": Net}}
options["datasets"] = {"train": {"dataset_type": Noise}, "test": {"dataset_type": Noise}}
SPAWNED = {"datasets.train": {"dataloader_num_workers": 1, "dataloader_start_method": "spawn"}}
"""


def test_a_call_gives_the_commands_run_and_reports_it(project):
    project.train({"task": "whole", "train.total_iter": 6}).ok()
    result = kairkit.train("opt.json", {"train.total_iter": 6})
    project.assert_same_run(6)
    last = project.metrics("test")[-1]
    assert (result.folder, result.step, result.finished) == (project.run(), 6, True)
    assert {"step": 6, "phase": "test", **result.scores} == last
    assert result.weights == project.models() / f"6_{'E' if last['E_psnr'] > last['psnr'] else 'G'}.pth"
    assert kairkit.train("opt.json", {"train.total_iter": 6}) == result
    assert kairkit.train(Path("opt.json")).step == 8


def test_a_dict_may_hold_pythons_own_values_and_is_left_alone(project):
    project.train({"task": "whole"}).ok()
    options = copy.deepcopy(TINY)
    options["datasets"]["train"]["dataroot_H"] = (project.folder / "train",)
    options["train"] |= {
        "total_iter": np.int64(8),
        "G_optimizer_lr": np.float64(2e-3),
        "G_lossfn_type": torch.nn.L1Loss,
    }
    before = copy.deepcopy(options)
    result = kairkit.train(options)
    project.assert_same_run(8)
    assert options == before
    saved = json.loads(next(project.run().glob("options/*.json")).read_text())
    assert kairkit.train(saved) == result


def test_a_sweep_that_forgets_to_name_its_runs_is_told(project, caplog):
    kairkit.train("opt.json")
    assert "Nothing was trained" not in caplog.text
    kairkit.train("opt.json", {"train.G_optimizer_lr": 0.1})
    assert "Nothing was trained with the new train.G_optimizer_lr" in caplog.text
    for loss in (lambda E, H: (E - H).abs().mean(), lambda E, H: (E - H).square().mean()):
        assert "new code of" not in caplog.text
        kairkit.train("opt.json", {"task": "redefined", "train.G_lossfn_type": loss})
    assert "Nothing was trained with the new code of" in caplog.text


def test_a_run_without_steps_or_test_set_has_no_weights_or_scores(project):
    result = kairkit.train("opt.json", {"train.total_iter": 0, "datasets.test": None})
    assert (result.step, result.scores) == (0, {})
    with pytest.raises(kairkit.InputError, match="no weights"):
        kairkit.load(result.weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kairkit.train("absent.json"), "absent.json"),
        (lambda: kairkit.train(None), "options: is required"),
        (lambda: kairkit.train(changes={"task": "a"}), "options: is required"),
        (lambda: kairkit.train(3), "options: should be a path or a dict, not 3"),
        (lambda: kairkit.train({}), "options: datasets.train"),
        (lambda: kairkit.train({"train": {1: 2}}), "options: train: a key should be text"),
        (lambda: kairkit.train({"extends": "absent.json"}), "extends: there is no file"),
        (lambda: kairkit.train("opt.json", ["train.total_iter=1"]), "changes: should be a dict"),
        (lambda: kairkit.train("opt.json", {"train.total_itr": 1}), 'changes: train.total_itr.*mean "total_iter"'),
        (lambda: kairkit.train("opt.json", {"train..a": 1}), "changes train..a"),
        (lambda: kairkit.train("opt.json", {"netG.net_type": torch.nn.ReLU()}), "net_type: .* class .* not a ReLU"),
        (lambda: kairkit.train("opt.json", {"model": dict}), "not a subclass"),
        (lambda: kairkit.train("opt.json", {"datasets.train.dataroot_H": "nowhere"}), "no folder or file 'nowhere'"),
        (lambda: kairkit.load(), "Give `options` .* or `weights`"),
        (lambda: kairkit.load("opt.json"), "option file, not weights. Give it as `options`"),
        (lambda: kairkit.load("a.pth", {"test.tile": 8}), "Give it in `changes`"),
        (lambda: kairkit.train("opt.json", {"train.G_lossfn_args": {"f": abs}}), "G_lossfn_args.f: should be a JSON"),
        (lambda: kairkit.train("opt.json", {"datasets.train.dataset_type": lambda opt: [(0, 1)]}), "must be a dict"),
        (lambda: kairkit.train("opt.json", {"train.G_scheduler_type": lambda position: -1}), "gives the rate -0.002"),
        (lambda: kairkit.load(torch.zeros(1)), "weights: should be a path"),
        (lambda: kairkit.test(None), "Give `options`"),
        (lambda: kairkit.test("opt.json"), "Train it first"),
        (lambda: kairkit.export("a.pth", "onxx"), 'Did you mean "onnx"'),
        (lambda: kairkit.export("a.pth"), "format: should be one of"),
    ],
)
def test_wrong_input_raises_input_error(project, call, message):
    with pytest.raises(kairkit.InputError, match=message):
        call()


def test_scoring_and_export_give_what_the_commands_give(project, capsys):
    changes = {"netG.act_mode": "BR", "datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "train"}}
    result = kairkit.train("opt.json", changes)
    scores, expected = kairkit.test("opt.json", changes, output="out"), project.scores(changes)
    assert (scores.mean, scores.items, scores.protocol) == tuple(expected[key] for key in ("mean", "items", "protocol"))
    assert scores.weights == result.weights and (project.folder / "out" / "test_2" / "4_E.png").is_file()
    assert scores.sets["test_2"].mean == expected["sets"]["test_2"]["mean"]

    exported = kairkit.export(result.weights, "fused")
    project.command("main_export", "--model_path", result.weights, "--format", "fused", "--output", "theirs.pth").ok()
    assert exported.read_bytes() == (project.folder / "theirs.pth").read_bytes()
    assert kairkit.test("opt.json", changes, weights=exported).mean == pytest.approx(scores.mean, abs=0.01)
    assert capsys.readouterr().out == ""


def test_without_arguments_they_are_the_commands(project, monkeypatch):
    for command, words in [("train", []), ("test", ["--json", "a.json"]), ("export", ["--format", "safetensors"])]:
        monkeypatch.setattr(sys, "argv", [command, "--opt", "opt.json", *words])
        assert getattr(kairkit, command)() == 0
        monkeypatch.setattr(sys, "argv", [command, "--opt", "absent.json", *words])
        assert getattr(kairkit, command)() == 2
    assert (project.folder / "a.json").is_file() and list(project.models().glob("8_*.safetensors"))


def test_a_cells_classes_are_task_network_and_dataset(project):
    program = """
kairkit.train(options, {"task": "whole"})
kairkit.train(options, {"train.total_iter": 5})
result = kairkit.train(options, {"model": "__main__:Task"})
print(kairkit.load(result.weights, options)(torch.rand(5, 7)).shape, list(kairkit.test(options).mean))
for call in (
    lambda: kairkit.load(result.weights),
    lambda: kairkit.train(options, {"task": "spawned", **SPAWNED}),
    lambda: kairkit.train(options, {"task": "ranks", "nproc": 2}),
):
    try:
        call()
    except kairkit.InputError as error:
        print(error)
"""
    text = project.python(CELL + program).ok().text
    project.assert_same_run(8)
    assert "torch.Size([5, 7]) ['psnr'" in text and "never run on a file's word. Give `options`" in text
    assert "Noise is defined in a notebook or at the prompt, where spawned data workers cannot" in text
    assert "Task is defined in a notebook or at the prompt, where the processes of a distributed run" in text


def test_a_scripts_classes_reach_spawned_ranks_and_their_workers_beside_its_own_utils(project):
    project.write("utils.py", "MINE = True")
    program = """
from utils import MINE
if __name__ == "__main__":
    print("steps", kairkit.train(options, {"nproc": 2, "train.total_iter": 2, "datasets.test": None, **SPAWNED}).step)
"""
    assert "steps 2" in project.python(CELL + program, as_script=True).ok().text


def test_a_fault_in_a_rank_is_raised_in_the_caller(project):
    with pytest.raises(kairkit.InputError, match="7 samples do not divide among 2"):
        kairkit.train("opt.json", {"nproc": 2, "datasets.train.dataloader_batch_size": 7})


def test_a_script_without_a_guard_is_told_of_it(project):
    outcome = project.python(CELL + "kairkit.train(options, SPAWNED)", as_script=True)
    assert outcome.status == 1 and 'Put it under `if __name__ == "__main__":`' in outcome.text


def test_classes_of_one_name_from_inside_a_function_stay_apart(project):
    def scaled(factor):
        def distance(E, H):
            return factor * (E - H).abs().mean()

        return distance

    changes = {"train.G_lossfn_type": scaled(1), "test.metrics": ["psnr", scaled(0)], "train.total_iter": 1}
    assert kairkit.train("opt.json", changes).scores["distance_2"] == 0 < project.metrics("train")[0]["G_loss"]
    with pytest.raises(kairkit.InputError, match="distance is defined inside a function"):
        kairkit.train("opt.json", {**changes, "nproc": 2})


def test_an_edited_file_is_read_anew(project):
    for task, factor in (("once", "1"), ("twice", "2.0")):
        project.write("mine.py", f"def loss(E, H):\n    return {factor} * (E - H).abs().mean()")
        kairkit.train("opt.json", {"task": task, "train.G_lossfn_type": "mine.py:loss", "train.total_iter": 1})
    assert project.metrics("train", "twice")[0]["G_loss"] == 2 * project.metrics("train", "once")[0]["G_loss"]


def test_a_task_may_load_its_teacher(project):
    teacher = kairkit.train("opt.json", {"task": "teacher"}).weights
    project.write(
        "mine.py",
        "import kairkit\nfrom models.model_plain import ModelPlain\n"
        "class Student(ModelPlain):\n"
        "    def define_loss(self):\n"
        f"        teacher = kairkit.load({str(teacher)!r})\n"
        "        self.G_lossfn, self.G_lossfn_weight = lambda E, H: (E - teacher(self.L)).abs().mean(), 1",
    )
    project.train({"model": "mine.py:Student", "task": "whole"}).ok()
    kairkit.train("opt.json", {"model": "mine.py:Student"})
    project.assert_same_run(8)


def test_the_version_is_the_packages():
    assert f'\nversion = "{kairkit.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert all(hasattr(kairkit, name) and name in dir(kairkit) for name in kairkit.__all__)

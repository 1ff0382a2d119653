"""Users' tasks resume exactly, or say what will not. Validation leaves them as they were."""

import shutil

import pytest
import torch

from tests.support import state_tasks
from tests.support.harness import assert_identical

MINE = f"{state_tasks.__file__}:"
QUIET = {"train.E_decay": 0, "netG.act_mode": "BR"}


def task(name, **train):
    return {**QUIET, "model": MINE + name, **{f"train.{key}": value for key, value in train.items()}}


@pytest.mark.parametrize("name", [kind.__name__ for kind in state_tasks.KEPT])
def test_state_survives_two_stops_and_every_validation(project, name):
    texts = [project.train({**task(name, checkpoint_test=0), "task": "whole"}).ok().text]
    texts += [project.train(task(name, checkpoint_test=1, total_iter=last)).ok().text for last in (1, 5, 8)]
    project.assert_same_run(8)
    assert "Warning" not in "".join(texts)


def test_each_rank_keeps_its_own_state(project):
    project.train_on_ranks(2, {**task("LastStepsOutput"), "task": "whole"})
    for last in (3, 8):
        project.train_on_ranks(2, task("LastStepsOutput", total_iter=last))
    project.assert_same_run(8)


@pytest.mark.parametrize("name", ["InsideTheNetwork", "Teacher"])
@pytest.mark.parametrize("fold_at", [0, 2, 6])
def test_state_survives_a_fold(project, name, fold_at):
    changes = {**task(name), "merge_bn": True, "merge_bn_startpoint": fold_at}
    texts = [project.train({**changes, "task": "whole"}).ok().text]
    texts += [project.train({**changes, "train.total_iter": last}).ok().text for last in (4, 7, 8)]
    project.assert_same_run(8)
    assert "Warning" not in "".join(texts)


def test_a_project_can_move_with_its_state(project):
    for folder, last, name in (("a", 8, "whole"), ("a", 4, "run"), ("b", 8, "run")):
        (project.folder / folder).mkdir(exist_ok=True)
        shutil.copy(state_tasks.__file__, project.folder / folder / "mine.py")
        project.train({**QUIET, "model": f"{folder}/mine.py:Values", "train.total_iter": last, "task": name}).ok()
    project.assert_same_run(8)


def test_what_cannot_be_kept_is_named_once_at_the_first_save(project):
    first, _, rest = project.train(task("NotKept")).ok().text.partition("iter:       3")
    named = [line.split()[4] for line in first.splitlines() if "cannot be saved" in line]
    assert sorted(named) == ["self.box.inner[0]", "self.rule", "self.waiting"]
    assert "cannot be saved" not in rest


def test_a_network_that_grows_is_named(project):
    assert "self.netG has other parameters" in project.train(task("Grows", total_iter=1)).ok().text


def test_a_constant_that_comes_out_otherwise_is_named(project):
    project.train(task("Anchored")).ok()
    for path in project.models().glob("8_*"):
        path.unlink()
    assert "Warning: The task has made self.anchor otherwise" in project.train(task("Anchored")).ok().text


def test_what_training_left_alone_follows_the_options(project):
    project.train(task("Tunable", given=1, total_iter=4)).ok()
    project.train(task("Tunable", given=2)).ok()
    assert {key: project.metrics("train")[-1][key] for key in ("given", "steps")} == {"given": 2, "steps": 8}


def test_neither_the_batch_nor_a_frozen_module_is_stored(project):
    project.write("big.py", """
import torch
from models.model_plain import ModelPlain

class Big(ModelPlain):
    def define_loss(self):
        super().define_loss()
        self.features = [torch.nn.Linear(500, 500)]
""")  # fmt: skip
    project.train({"model": "big.py:Big", "datasets.train.dataloader_batch_size": 200, "train.total_iter": 2}).ok()
    assert (project.models() / "2_state.pth").stat().st_size < 200 * 16 * 16 * 4 / 4


def test_every_hook_of_validation_runs_in_evaluation_mode_and_leaves_no_trace(project):
    project.train({**task("Curious", checkpoint_test=0), "task": "whole"}).ok()
    project.train(task("Curious", checkpoint_test=1)).ok()
    assert_identical(project.load("8_G.pth"), project.load("8_G.pth", "whole"))


@pytest.mark.parametrize("stop", [3, 4])
def test_a_schedule_that_reads_the_score_works_and_resumes(project, stop):
    changes = task("Steered", checkpoint_test=1)
    project.train({**changes, "task": "whole"}).ok()
    assert [record["lr"] for record in project.metrics("train", "whole")][:4] == [0.01, 0.01, 0.005, 0.0025]
    project.train({**changes, "train.total_iter": stop}).ok()
    project.train(changes).ok()
    project.assert_same_run(8)
    assert project.metrics() == project.metrics(task="whole")


def test_a_batch_may_hold_named_tuples(project):
    from models.model_base import ModelBase

    model = ModelBase({"gpu_ids": None})
    model.device = torch.device("meta")
    model.feed_data({"pair": state_tasks.Pair(torch.ones(2), [torch.ones(2)])})
    assert model.batch["pair"].count.is_meta and model.batch["pair"].rng[0].is_meta

    seen = []
    model = ModelBase({"gpu_ids": None, "train": {"accumulation_steps": 2}})
    model.optimize_parameters = lambda step: seen.append(model.batch["pair"].count.tolist())
    model.train_step({"pair": state_tasks.Pair(torch.arange(4), torch.arange(4))}, 1)
    assert seen == [[0, 1], [2, 3]]


def test_a_network_with_weight_norm_gets_an_average_and_resumes(project):
    project.write(
        "normed.py", "from torch import nn\ndef Net():\n    return nn.utils.weight_norm(nn.Conv2d(1, 1, 3, padding=1))"
    )
    project.replace(netG={"net_type": "normed.py:Net"})
    project.train({"task": "whole"}).ok()
    for last in (3, 8):
        project.train({"train.total_iter": last}).ok()
    project.assert_same_run(8)
    assert not torch.equal(project.load("8_E.pth")["weight_g"], project.load("2_E.pth")["weight_g"])

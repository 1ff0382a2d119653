import json
import os
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from kairkit.run.checkpoints import STATE_FORMAT, Checkpoints
from tests.support.harness import ROOT, USER, Project, assert_identical, draw_photos
from tests.support.setups import BATCHNORM, SETUPS

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
TROUBLED = {**BATCHNORM, "model": USER + "Troubled"}


def events(run):
    files = sorted(run.glob("events.*"))
    return [(v.tag, e.step) for file in files for e in LegacyEventFileLoader(str(file)).Load() for v in e.summary.value]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a project copies of runs that many tests start from, each of which is trained once."""
    source = Project(tmp_path_factory.mktemp("trained"))
    draw_photos(source.folder / "train", 5)
    draw_photos(source.folder / "test", 2, seed=1)
    source.train({"task": "whole"}).ok()
    source.train({"task": "six", "train.total_iter": 6}).ok()
    source.train({**TROUBLED, "task": "troubled"}).ok()
    return lambda project, name, task: shutil.copytree(source.run(name), project.run(task))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_continued_run_equals_an_unbroken_one(project, setup):
    project.train({**SETUPS[setup], "task": "whole"}).ok()
    project.train({**SETUPS[setup], "train.total_iter": 5}).ok()
    assert "Resuming from step 5" in project.train(SETUPS[setup]).ok().text
    project.assert_same_run(8)
    assert project.metrics("train") == project.metrics("train", "whole")
    assert not any(map(torch.equal, *(list(project.load(f"{n}_G.pth").values())[-1:] for n in (5, 8))))


def test_dropout_resumes_and_the_number_of_workers_changes_nothing(project):
    project.replace(netG={"net_type": USER + "DropoutNet"})
    project.train({"task": "whole"}).ok()
    project.start({"train.total_iter": 3, "datasets.train.dataloader_num_workers": 2}).finish().ok()
    spawned = {"dataloader_num_workers": 1, "dataloader_start_method": "spawn", "dataset_type": USER + "Spoilt"}
    project.start({"datasets.train": spawned}).finish().ok()
    project.assert_same_run(8)


def test_a_drawn_seed_is_kept(project):
    project.train({"train.manual_seed": None, "train.total_iter": 3}).ok()
    project.train({"train.manual_seed": None}).ok()
    seed = json.loads(max((project.run() / "options").iterdir()).read_text())["train"]["manual_seed"]
    project.train({"task": "whole", "train.manual_seed": seed}).ok()
    project.assert_same_run(8)


@posix
@pytest.mark.parametrize("trouble", ["kill 1", "kill 6", "kill-in-save 2", "kill-in-save 6", "kill-in-validation 4",
                                     "kill-in-validation 8"])  # fmt: skip
def test_kill_at_any_moment(project, trained, trouble):
    trained(project, "troubled", "whole")
    assert project.start(TROUBLED, env={"TROUBLE": trouble}).finish().status == -signal.SIGKILL
    project.train(TROUBLED).ok()
    project.assert_same_run(8)
    assert project.metrics() == project.metrics(task="whole")
    assert events(project.run()) == events(project.run("whole"))
    assert_identical(project.load("best/best_G.pth"), project.load("best/best_G.pth", "whole"))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-200])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_off, flip_a_bit, os.remove])
@pytest.mark.parametrize("name", ["6_G.pth", "6_optimizerG.pth", "6_state.pth"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(project, trained, damage, name):
    trained(project, "whole", "whole")
    trained(project, "six", "run")
    damage(project.models() / name)
    remains = {path.name: path.read_bytes() for path in project.models().glob("6_*")}
    text = project.train().ok().text
    assert name in next(line for line in text.splitlines() if "Warning: Passing over step 6" in line)
    assert {path.name: path.read_bytes() for path in (project.models() / "damaged").iterdir()} == remains
    project.assert_same_run(8)
    assert project.metrics() == project.metrics(task="whole")


@pytest.mark.parametrize("damage", [cut_off, os.remove])
def test_a_run_without_a_usable_checkpoint_stops_every_time(project, damage):
    project.train({"train.total_iter": 4}).ok()
    for path in project.models().glob("*_state.pth"):
        damage(path)
    for _ in range(2):
        project.train().refused("none can be used", "4_state.pth")
    assert (project.models() / "4_G.pth").exists()


@pytest.mark.parametrize("damage", [cut_off, os.remove])
def test_the_mark_of_the_folder_can_be_lost(project, trained, damage):
    trained(project, "whole", "whole")
    trained(project, "six", "run")
    damage(project.models() / "run.json")
    project.train().ok()
    project.assert_same_run(8)


def test_changed_options_are_listed_and_applied(project):
    project.train({"train.total_iter": 4}).ok()
    text = project.train({"train.G_optimizer_lr": 5e-4, "train.G_optimizer_wd": 0.1}).ok().text
    assert "train.G_optimizer_lr was 0.002 and is now 0.0005" in text
    group = project.load("8_optimizerG.pth")["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (5e-4, 0.1)
    assert project.load("8_optimizerG.pth")["state"][0]["step"] == 8


@pytest.mark.parametrize(
    ("key", "value"),
    [("netG.nc", 8), ("netG.act_mode", "L"), ("model", USER + "KairStyle"), ("train.G_optimizer_type", "sgd")],
)
def test_changes_that_cannot_apply_are_refused(project, key, value):
    project.train({"train.total_iter": 4}).ok()
    project.train({key: value}).refused(key, "another `task`")
    assert project.saved_steps() == [2, 4]


def test_a_run_folder_can_move(project):
    project.train({"task": "whole"}).ok()
    project.train({"task": "old [1]", "train.total_iter": 4}).ok()
    project.run("old [1]").rename(project.run())
    project.train().ok()
    project.assert_same_run(8)


def test_a_newer_format_is_refused_and_left_alone(project):
    project.train({"train.total_iter": 4}).ok()
    Checkpoints(project.models()).seal(4, {"format": STATE_FORMAT + 1})
    project.train().refused("newer kairkit")
    assert project.saved_steps() == [2, 4]


@pytest.mark.parametrize("name", ["format_1_task", *(f"format_{number}" for number in range(1, STATE_FORMAT + 1))])
def test_the_stored_run_of_each_format_resumes(tmp_path, name):
    stored = ROOT / "tests" / "stored_runs" / name
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, json.loads((stored / "opt.json").read_text()))
    text = project.train().ok().text
    assert "Resuming from step 4" in text and "afresh" not in text and "cannot be" not in text
    for label in "GE":  # another CPU may round otherwise
        expected = torch.load(stored / f"expected_8_{label}.pth", weights_only=True)
        torch.testing.assert_close(project.load(f"8_{label}.pth"), expected, atol=1e-5, rtol=1e-4)

"""The run folder loses nothing of the user's, has one writer, and says what has changed."""

import json
import os
import shutil
import signal
import struct
from pathlib import Path

import pytest

from kairkit.run.checkpoints import Checkpoints
from kairkit.weights.files import read_description
from tests.run.test_resume import events
from tests.support.harness import ROOT, USER, Project, draw_photos

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals, and removes open files")

ENDLESS = {"train.total_iter": None, "train.checkpoint_test": 0, "train.checkpoint_save": 0}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_keep_last_deletes_what_save_wrote_and_nothing_else(project):
    project.write("mine.py", """
from pathlib import Path
from models.model_plain import ModelPlain

class Notes(ModelPlain):
    def save(self, step):
        super().save(step)
        Path(self.save_dir, f"{step}_notes.txt").write_text("saved")
""")  # fmt: skip
    changes = {"model": "mine.py:Notes", "train.keep_last": 2}
    project.train({**changes, "train.total_iter": 2}).ok()
    mine = ["2_E.pth", "2_G_fused.pth", "4_backup.pth", "4_bit.onnx", "8_mine.pth", "99_mine.pth"]
    for name in mine[1:]:
        (project.models() / name).write_text("mine")
    assert "Warning" not in project.train({**changes, "train.total_iter": 4}).ok().text
    (project.models() / "2_E.pth").write_text("mine")
    project.train(changes).ok()
    assert project.saved_steps() == [6, 8]
    assert sorted(path.name for path in project.models().glob("[24]_*")) == mine[:4]

    (project.models() / "8_G.pth").write_text("cut off")
    project.train(changes).ok()
    assert {(project.models() / name).read_text() for name in mine} == {"mine"}
    assert (project.models() / "damaged" / "8_notes.txt").exists()


def test_a_set_of_format_1_may_list_a_file_of_the_users_which_stays(tmp_path):
    stored = ROOT / "tests" / "stored_runs" / "format_1"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, json.loads((stored / "opt.json").read_text()))
    (project.models() / "4_bit.onnx").write_text("mine")
    state = project.load("4_state.pth")
    Checkpoints(project.models()).seal(4, {key: value for key, value in state.items() if key != "files"})
    project.train({"train.keep_last": 1}).ok()
    assert [path.name for path in project.models().glob("4_*")] == ["4_bit.onnx"]


def test_pruning_that_was_cut_short_is_finished_later(project, monkeypatch):
    project.train().ok()
    unlink = Path.unlink

    def only_once(path):
        monkeypatch.undo()
        unlink(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "unlink", only_once)
    with pytest.raises(KeyboardInterrupt):
        Checkpoints(project.models()).prune(1)
    project.train({"train.keep_last": 1, "train.total_iter": 10}).ok()
    assert {path.name.split("_")[0] for path in project.models().glob("*.pth")} == {"10"}


@pytest.mark.parametrize(
    "changes",
    [{}, {"train.best_metric": "ssim", "train.manual_seed": 5, "train.checkpoint_test": 3}, {"train.total_iter": 6}],
)
def test_a_finished_run_says_so_and_changes_no_file(project, changes):
    project.train().ok()
    before = contents(project.run())
    assert "already finished" in project.train(changes).ok().text
    assert contents(project.run()) == before


@pytest.mark.parametrize("damage", [{"validations": None}, {"validations": [{"stage": 4}]}, {"kept": {"G": 1}}])
def test_a_journal_of_the_wrong_shape_is_passed_over(project, damage):
    project.train({"train.total_iter": 4}).ok()
    path = project.models() / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert "run.json is damaged" in project.train().ok().text


def test_a_set_that_lacks_a_file_never_takes_the_place_of_a_whole_one(project):
    project.write("mine.py", """
import os
from models.model_plain import ModelPlain

class Robbed(ModelPlain):
    def save(self, step):
        super().save(step)
        if step == 8:
            os.remove(os.path.join(self.save_dir, "8_G.pth"))
""")  # fmt: skip
    project.train({"model": "mine.py:Robbed"}).refused("8_G.pth vanished", status=1)
    (project.models() / "6_G.pth").unlink()
    Checkpoints(project.models()).prune(1)
    assert project.saved_steps() == [4, 6]


def test_a_continued_run_logs_its_whole_start(project):
    project.train().ok()
    project.train({"train.total_iter": 9}).ok()
    log = (project.run() / "train.log").read_text()
    assert "total_iter was 8 and is now 9" in log and "Resuming from step 8" in log


@pytest.mark.parametrize("damage", ["zeros", "noise", "length"])
def test_damaged_curves_do_not_block_a_resume(project, damage):
    project.train({"train.total_iter": 4}).ok()
    (path,) = project.run().glob("events.*")
    content = path.read_bytes()
    second = 16 + struct.unpack("<Q", content[:8])[0]
    cut, filler = {"zeros": (second + 14, b"\0"), "noise": (second + 14, b"\xff"), "length": (second, b"\xff")}[damage]
    path.write_bytes(content[:cut].ljust(len(content), filler))
    project.train().ok()
    assert [step for tag, step in events(project.run()) if tag == "train/G_loss"] == [5, 6, 7, 8]


@pytest.mark.parametrize("pattern", ["*optimizer*", "*_state.pth", "*_[Eos]*"])
def test_a_tidied_run_can_be_tested(project, pattern):
    project.train().ok()
    for path in project.models().glob(pattern):
        path.unlink()
    assert project.scores()["weights"].endswith(("8_G.pth", "8_E.pth"))


def test_a_test_passes_over_damaged_weights(project):
    project.train().ok()
    (project.models() / "8_G.pth").write_text("cut off")
    assert project.scores()["weights"].endswith(("6_G.pth", "6_E.pth"))


def test_a_long_name_is_cut_for_its_pictures(project):
    for number in range(2):
        (project.folder / "test" / f"{number}.png").rename(project.folder / "test" / ("\u732b" * 83 + f"{number}.png"))
    project.train().ok()
    project.test({}, "--output", "scored").ok()
    for _ in range(2):
        project.test({}, "--input", "test", "--output", "test/../restored").ok()
    folders = (project.run() / "images", project.folder / "scored", project.folder / "restored")
    assert [len(list(folder.rglob("*.png"))) for folder in folders] == [4, 2, 2]


@posix
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda run: run.rename(run.with_name("old"))])
def test_a_job_whose_folder_is_made_anew_by_another_stops(project, remove):
    old = project.start({**ENDLESS, "train.checkpoint_save": 10**6, "train.manual_seed": 2}).wait_for("iter:       3")
    os.kill(old.pid, signal.SIGSTOP)
    remove(project.run())
    project.train().ok()
    before = contents(project.run())
    os.kill(old.pid, signal.SIGCONT)
    old.finish().refused("removed, moved or taken over", status=1)
    assert contents(project.run()) == before


@posix
def test_a_job_goes_on_without_its_hidden_files(project):
    running = project.start(ENDLESS).wait_for("iter:       3")
    for path in project.run().glob(".*"):
        path.unlink()
    seen = running.text.count("iter:")
    running.wait_for(lambda: running.text.count("iter:") > seen + 2)
    os.kill(running.pid, signal.SIGTERM)
    assert (running.finish().status, len(project.saved_steps())) == (143, 1)


class TestAnnouncements:
    @pytest.mark.parametrize("dataset", ["dncnn", "mine.py:Mine"])
    @pytest.mark.parametrize("change", ["remove", "replace", "rename", "move"])
    def test_other_training_files(self, project, dataset, change):
        project.write("mine.py", """
import os, torch

class Mine:
    def __init__(self, block):
        self.names = os.listdir(block["dataroot_H"])
    def __len__(self):
        return len(self.names)
    def __getitem__(self, index):
        return {"L": torch.rand(1, 8, 8), "H": torch.rand(1, 8, 8)}
""")  # fmt: skip
        changes, folder = {"datasets.train.dataset_type": dataset}, project.folder / "train"
        project.train({**changes, "train.total_iter": 4}).ok()
        {
            "remove": lambda: (folder / "0.png").unlink(),
            "replace": lambda: draw_photos(folder, 1, seed=9),
            "rename": lambda: (folder / "0.png").rename(folder / "9.png"),
            "move": lambda: shutil.copytree(folder, project.folder / "moved"),
        }[change]()
        changes |= {"datasets.train.dataroot_H": "moved"} if change == "move" else {}
        assert ("Warning: The training files have changed" in project.train(changes).ok().text) == (change != "move")

    @pytest.mark.parametrize(("batch", "last"), [(10, 8), (1, 44)])
    def test_another_batch_size_keeps_the_epochs_and_their_schedule(self, project, batch, last):
        lengths = {"total_epoch": 12, "total_iter": None, "checkpoint_test": 0, "checkpoint_save": 0}
        lengths |= {"G_scheduler_unit": "epoch", "G_scheduler_milestones": [8], "G_scheduler_gamma": 0.5}
        project.train({"train": {**lengths, "total_iter": 4}, "datasets.train.dataloader_batch_size": 5}).ok()
        changes = {"train": lengths, "datasets.train.dataloader_batch_size": batch}
        assert "4 of 12 epochs are done" in project.train({**changes, "train.total_iter": 6}).ok().text
        assert f"Finished at step {last}" in project.train(changes).ok().text
        records = project.metrics("train")
        assert [record["epoch"] for record in records] == [0, 1, 2, 3, *(4 + n // 5 for n in range(0, 40, batch))]
        assert all(record["lr"] == (2e-3 if record["epoch"] < 8 else 1e-3) for record in records)

    def test_other_code(self, project):
        source = project.write("mine.py", "from models.model_plain import ModelPlain\nfrom . import helper\n")
        project.write("helper.py", "A = 1")
        project.train({"model": "mine.py:ModelPlain", "train.total_iter": 4}).ok()
        project.write("helper.py", "A = 22")
        text = project.train({"model": "mine.py:ModelPlain"}).ok().text
        assert "the code in helper.py" in text and f"the code in {source.name}" not in text

    def test_the_ranks_and_their_share_of_the_batch(self, project):
        project.train({"train.total_iter": 4}).ok()
        text = project.train_on_ranks(2)[0].text
        assert "3 for each rank" in text and "number of processes was 1 and is now 2" in text

    def test_the_first_step(self, project):
        text = project.train({"train.checkpoint_print": 4}).ok().text
        assert text.count("The first step is done (iter: 1,") == 1 and [
            r["step"] for r in project.metrics("train")
        ] == [4, 8]

    def test_the_weights_that_a_run_starts_from(self, project):
        assert "from new weights" in project.train().ok().text
        project.write("mine.py", f"""
import torch
from models.model_plain import ModelPlain
from tests.support.user_tasks import DropoutNet

class Loads(ModelPlain):
    def load(self):
        self.netG.module.load_state_dict(torch.load({str(project.models() / "8_G.pth")!r}))

class Pretrained(DropoutNet):
    def __init__(self):
        super().__init__()
        self.backbone.pretrained = True
""")  # fmt: skip
        assert "the task has set itself" in project.train({"task": "a", "model": "mine.py:Loads"}).ok().text
        project.replace(netG={"net_type": "mine.py:Pretrained"})
        assert "from the pretrained backbone" in project.train({"task": "b"}).ok().text
        project.replace(netG={"net_type": USER + "DropoutNet"})
        start = {"task": "c", "path.backbone_init_from": "runs/b"}
        assert "from backbone_init_from (runs/b)" in project.train(start).ok().text
        assert read_description(project.models("c") / "8_G.pth")["step"] == 8

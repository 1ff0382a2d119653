"""What "best" means, and what becomes of the records when a run changes."""

import json
import math
import shutil

import cv2
import numpy as np
import pytest

from kairkit.weights.files import read_description
from tests.support.harness import ROOT, Project, assert_identical, draw_photos

MINE = """
import torch.nn.functional as F
from models.model_base import ModelBase
from models.select_network import define_G

class Losses(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self):
        loss = F.huber_loss(self.netG(self.batch["L"]), self.batch["H"])
        return {"fit": loss, "ssim": 2 * loss, "gain": -loss.detach()}

class Figure(Losses):
    def current_scores(self):
        return {"mae": self._test_losses["fit"]}
"""
MISSES = {"train.best_mode": "min", "train.checkpoint_test": 2}  # the PSNR rises, so only the first is a record
PLATEAU = {
    **MISSES,
    "train.G_scheduler_type": "plateau",
    "train.G_scheduler_patience": 0,
    "train.G_scheduler_gamma": 0.5,
}


def journal(project):
    return json.loads((project.models() / "run.json").read_text())


def best_step(project, folder="best"):
    return read_description(project.models() / folder / "best_G.pth")["step"]


def rates(project):
    return [record["lr"] for record in project.metrics("train")]


@pytest.mark.parametrize(
    ("model", "metric", "mode", "assumed"),
    [("Losses", None, "min", ""), ("Losses", "ssim", "min", ""), ("Losses", "gain", "max", "higher"),
     ("Figure", None, "min", "lower")],
)  # fmt: skip
def test_a_loss_should_fall_and_a_guess_is_told(project, model, metric, mode, assumed):
    project.write("mine.py", MINE)
    changes = {"model": f"mine.py:{model}", "train.best_metric": metric}
    text = project.train({**changes, "train.total_iter": 4}).ok().text + project.train(changes).ok().text
    assert (journal(project)["mode"], best_step(project)) == (mode, 8)
    assert (f"{assumed} is assumed" in text) == bool(assumed) == ("train.best_mode" in text)
    assert "afresh" not in text


def replace_a_test_image(project):
    draw_photos(project.folder / "test", 1, seed=9)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"train.best_metric": "ssim"}, "by psnr and is now by ssim"),
        ({"train.best_mode": "min"}, "direction of psnr"),
        ({"datasets.test.sigma_test": 90}, "sigma_test"),
        ({"test.border": 4}, "border"),
        ({"datasets.test.dataroot_H": "train"}, "files of datasets.test"),
        (replace_a_test_image, "files of datasets.test"),
    ],
)
def test_another_metric_or_test_set_starts_afresh_and_keeps_the_old_best(project, change, words):
    project.train().ok()
    changes = {**((change(project) or {}) if callable(change) else change), "train.G_optimizer_lr": 0.5}
    text = project.train({**changes, "train.total_iter": 12}).ok().text
    assert words in next(line for line in text.splitlines() if "start afresh" in line)
    assert (best_step(project), best_step(project, "best/psnr_until_8")) == (12, 8)
    assert "afresh" not in project.train({**changes, "train.total_iter": 13}).ok().text


def test_what_does_not_bear_on_the_score_keeps_the_records(project):
    project.train().ok()
    shutil.copytree(project.folder / "test", project.folder / "copy")
    changes = {
        "datasets.test": {"dataroot_H": "copy", "dataloader_batch_size": 2, "sigma": 25, "name": "mine"},
        "datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "train"},
        "test": {"metrics": ["psnr"], "x8": False},
        "train": {"total_iter": 12, "checkpoint_test": 3, "G_optimizer_lr": 0.5},
    }
    assert "afresh" not in project.train(changes).ok().text
    assert best_step(project) == 8


def test_a_record_survives_a_fall_back_to_an_older_step(project):
    project.train().ok()
    best = project.load("best/best_G.pth")
    for name in ("6_G.pth", "8_G.pth", "4_G.pth"):
        (project.models() / name).unlink()
    for last in (4, 8):
        project.train({"train.G_optimizer_lr": 0, "train.total_iter": last}).ok()
    assert_identical(project.load("best/best_G.pth"), best)
    project.train({"train.total_iter": 20}).ok()
    assert best_step(project) == 20


@pytest.mark.parametrize("lost", [["*.*"], ["run.json", "*_state.pth"], ["run.json", "[68]_state.pth"]])
def test_best_weights_whose_score_is_lost_are_kept(project, lost):
    project.train().ok()
    for path in [path for pattern in lost for path in project.models().glob(pattern)]:
        path.unlink()
    assert "best weights so far" in project.train({"train.G_optimizer_lr": 0, "train.total_iter": 9}).ok().text
    assert best_step(project, "best/earlier") == 8


def test_a_run_of_format_1_notices_another_test_folder(tmp_path):
    stored = ROOT / "tests" / "stored_runs" / "format_1"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, json.loads((stored / "opt.json").read_text()))
    assert "start afresh" in project.train({"datasets.test.dataroot_H": "train"}).ok().text


def test_a_run_that_begins_again_keeps_its_old_best(project):
    project.train().ok()
    for path in project.models().glob("*.pth"):
        path.unlink()
    (project.models() / "run.json").write_text(json.dumps({**journal(project), "saved_step": 0}))  # never saved
    assert "step 0 again" in project.train({"netG.nc": 2, "train.total_iter": 1}).ok().text
    assert (best_step(project), best_step(project, "best/psnr_until_8")) == (1, 8)


@pytest.mark.parametrize("change", [{"train.checkpoint_test": 5}, {"train.checkpoint_test": 0}, {"test.border": 2}])
def test_a_rate_that_has_fallen_stays_down(project, change):
    project.train(PLATEAU).ok()
    project.train({**PLATEAU, **change, "train.total_iter": 10}).ok()
    assert rates(project)[-3:] == [2e-3 / 4, 2e-3 / 8, 2e-3 / 8]


def test_early_stopping_survives_another_interval_but_not_another_metric(project):
    changes = {**MISSES, "train.early_stop": 2, "train.total_iter": 20}
    for more in ({}, {"train.checkpoint_test": 5}):
        assert "Finished early at step 6" in project.train({**changes, **more}).ok().text
    assert "Finished early at step 12" in project.train({**changes, "train.best_metric": "ssim"}).ok().text


def test_a_blank_image_makes_no_mean_infinite_and_decides_nothing(project):
    cv2.imwrite(str(project.folder / "test" / "black.png"), np.zeros((32, 32), np.uint8))
    project.write("mine.py", """
from models.model_plain import ModelPlain

class Fades(ModelPlain):
    def test(self):
        super().test()
        if not self.H.any():
            self.E = self.H + max(self.state.step - 4, 0) / 255
""")  # fmt: skip
    changes = {"model": "mine.py:Fades", "train.checkpoint_test": 2}
    text = project.train(changes).ok().text
    assert text.count("psnr is infinite for black.png") == 1 and "blank image" in text
    assert all(math.isfinite(record["psnr"]) for record in project.metrics("test"))
    assert best_step(project) == 8 != max(project.metrics("test"), key=lambda record: record["psnr"])["step"]

    scores = project.scores(changes)
    *real, black = (item["psnr"] for item in scores["items"])
    assert (black, scores["mean"]["psnr"]) == ("inf", pytest.approx(sum(real) / 2))


@pytest.mark.parametrize(("decay", "warnings"), [(0.999, 1), (0.1, 0)])
def test_an_average_that_lags_is_told_once(project, decay, warnings):
    text = project.train({"train.E_decay": decay, "train.total_iter": 16, "train.G_optimizer_lr": 5e-3}).ok().text
    assert text.count("E lags far behind G") == warnings


def test_the_best_weights_follow_the_chosen_metric(project):
    project.train({"train.checkpoint_test": 2, "train.best_metric": "ssim", "train.best_mode": "min"}).ok()
    for label, name in (("G", "ssim"), ("E", "E_ssim")):
        best = min(project.metrics("test"), key=lambda record, name=name: record[name])["step"]
        assert_identical(project.load(f"best/best_{label}.pth"), project.load(f"{best}_{label}.pth"))
    project.train({"task": "other", "train.best_metric": "pnsr"}).refused("train.best_metric", '"psnr"')
    assert project.saved_steps("other") == []


def test_early_stopping_ends_the_run_for_good(project):
    setup = {"train": {"checkpoint_test": 1, "checkpoint_save": 100, "early_stop": 2, "best_mode": "min"}}
    for _ in range(2):
        assert "Finished early at step 3" in project.train(setup).ok().text
        assert project.saved_steps() == [3]

"""Metrics of the user's in `test.metrics`, and which way is better."""

import json

import numpy as np
import pytest
import torch

from kairkit.media.imageio import read_image
from tests.support.harness import assert_identical

MINE = """
def distance(E, H):
    return (E - H).abs().mean()

distance.higher_is_better = False

class Mute:
    def __call__(self, E, H):
        return (E - H).abs().max()

def psnr(E, H):
    return E - H
"""


@pytest.fixture(autouse=True)
def mine(project):
    project.write("mine.py", MINE)


def test_a_metric_scores_the_8_bit_pictures_inside_the_border_and_decides_what_is_best(project):
    changes = {"test.metrics": ["mine.py:distance", "PSNR"], "test.border": 3, "train.checkpoint_test": 2}
    project.train(changes).ok()
    records = project.metrics("test")
    best, worst = (choose(records, key=lambda record: record["distance"])["step"] for choose in (min, max))
    assert best != worst
    assert_identical(project.load("best/best_G.pth"), project.load(f"{best}_G.pth"))

    item = project.scores(changes, "--output", "out")["items"][0]
    E, H = (read_image(project.folder / name, 1)[3:-3, 3:-3] / 255 for name in ("out/test/0_E.png", "test/0.png"))
    assert item["distance"] == pytest.approx(np.abs(E - H).mean(), abs=1e-6) and "psnr" in item


def test_a_deciding_metric_must_say_which_way_is_better(project):
    project.train({"test.metrics": ["mine.py:Mute"]}).refused("Mute", "higher_is_better", "train.best_mode")
    project.train({"test.metrics": ["mine.py:Mute"], "train.best_mode": "min"}).ok()
    project.train({"test.metrics": ["ssim", "mine.py:Mute"], "task": "second"}).ok()
    project.train({"test.metrics": ["torch.nn.functional:l1_loss"], "task": "third"}).ok()
    assert json.loads((project.models("third") / "run.json").read_text())["mode"] == "min"


@pytest.mark.parametrize(
    ("metrics", "words"),
    [(["psnr", "mine.py:psnr"], "is taken"), (["mine.py:psnr"], "single number"), (["smim"], 'Did you mean "ssim"')],
)
def test_faults_are_named(project, metrics, words):
    project.train({"test.metrics": metrics}).refused("test.metrics", words)


def test_a_metric_is_never_imported_on_a_files_word(project):
    project.train().ok()
    project.write("trap.py", "raise SystemExit('imported')")
    weights = project.load("8_G.pth")
    description = json.loads(weights._metadata["kairkit"]["description"])
    description["options"]["test"] = {"metrics": ["psnr", "trap.py:metric"]}
    weights._metadata["kairkit"]["description"] = json.dumps(description)
    torch.save(weights, project.folder / "trap.pth")
    project.command("main_test", "--model_path", "trap.pth", "--input", "test").refused("never run on a file's word")

"""`kairkit preview`."""

import numpy as np
import pytest
from PIL import Image

from kairkit.media.arrays import tensor2uint
from kairkit.media.imageio import read_image
from kairkit.stream.loaders import TrainLoader
from models.select_model import MODELS
from tests.support.harness import assignments
from tests.support.tasks import tiny_task


def preview(project, *flags, changes=None):
    return project.command("kairkit.__main__", "preview", "--opt", "opt.json", *assignments(changes), *flags)


def holds(sheet, tensor, zoom):
    wanted = np.atleast_3d(tensor2uint(tensor)).repeat(zoom, 0).repeat(zoom, 1)
    corners = np.argwhere((sheet == wanted[0, 0]).all(axis=2))
    parts = (sheet[top : top + len(wanted), left : left + wanted.shape[1]] for top, left in corners)
    return any(part.shape[:2] == wanted.shape[:2] and (part == wanted).all() for part in parts)


def test_the_sheet_shows_the_inputs_and_targets_that_a_run_trains_on(project, monkeypatch):
    changes = {"scale": 2, "n_channels": 3, "netG": {"net_type": "compact", "act_mode": None}}
    changes |= {"datasets.train.dataset_type": "realesrgan", "datasets.test.dataset_type": "realesrgan"}
    assert "8 samples" in preview(project, "--count", 8, changes=changes).ok().text
    assert not project.run().exists()
    samples, draw = [], TrainLoader._sample
    monkeypatch.setattr(TrainLoader, "_sample", lambda *args: samples.append(draw(*args)) or samples[-1])
    project.train(changes | {"train.total_iter": 2}).ok()
    sheet = read_image(project.folder / "preview.png")
    assert [holds(sheet, sample["L"], 16) and holds(sheet, sample["H"], 8) for sample in samples[:9]] == [True] * 8 + [
        False
    ]


@pytest.mark.parametrize("task", MODELS.entries)
def test_every_tasks_datasets_can_be_seen(tmp_path, task):
    project, changes, _ = tiny_task(task, tmp_path)
    for name in project.options["datasets"]:
        preview(project, "--dataset", name, "--count", 2, changes=changes).ok()
        with Image.open(project.folder / "preview.png") as sheet:
            assert np.count_nonzero((np.asarray(sheet) != 32).any(axis=2)) > 100**2


def test_what_cannot_be_done_is_refused_and_no_picture_is_lost(project):
    photo = (project.folder / "test/0.png").read_bytes()
    preview(project, "--output", "test/0.png").refused("It is kept")
    assert (project.folder / "test/0.png").read_bytes() == photo
    preview(project, "--dataset", "tset").refused('Did you mean "test"')
    preview(project, "--count", 10**9).refused("--count")
    preview(project, "--output", "a.txt").refused(".png")
    project.write(
        "mine.py", "class Numbers(list):\n    def __init__(self, block):\n        super().__init__([{'x': 1}])"
    )
    preview(project, changes={"datasets.train.dataset_type": "mine.py:Numbers"}).refused("preview(sample)")

import json
import re
import sys

import pytest

from kairkit.media.imageio import read_image
from kairkit.media.video import count_frames
from tests.support.harness import ROOT, Project

TASKS = ["denoising", "sr", "gan", "neighbors", "video", "classify", "moco", "simclr", "burst", "clips"]
TASKS += ["grounding", "segment"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demos")  # shared, as the demos share their data


@pytest.mark.parametrize("task", TASKS)
def test_a_demo_trains_tests_and_points_to_its_pictures(task, folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "timm", None)  # so a model that was downloaded earlier cannot stand in
    monkeypatch.setattr("demo_data.PHOTOS", {"train": ("coins",), "test": ("text",)})
    monkeypatch.setattr("demo_data._PAN_SIDE", 64)
    changes = ["train.total_iter=2", "datasets.train.dataloader_batch_size=8"]
    changes += ["datasets.test.synthetic_scenes=16"] * (task == "grounding")
    text = Project(folder).command("demo", task, "--set", *changes).ok().text
    assert "$ python main_train.py --opt" in text
    last = json.loads((folder / "demo" / task / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["phase"]) == (2, "test")
    assert (folder / text.split()[-1]).name == "report.html" and (folder / text.split()[-1]).is_file()
    if task == "video":
        assert count_frames(str(folder / "demo/video/restored/noisy.mp4")) == 72
    if task == "segment":
        assert len(list((folder / "demo/segment/restored").glob("*.png"))) == 20
    if task in TASKS[:4]:
        assert read_image(folder / "demo" / task / "before_after.png").shape[1] > 3 * 400
        restored = float(re.search(r"restored ([\d.]+) dB", text)[1])
        assert min(abs(restored - last[key]) for key in {"psnr", "E_psnr"} & last.keys()) < 0.01

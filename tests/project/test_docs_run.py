"""Each page's commands and Python run, in its order and in one folder of stand-ins."""

import re
import shutil
import sys
import textwrap
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch

import kairkit
from tests.forks.conftest import Fork
from tests.project import stand_ins
from tests.project.manual import OURS, WRITTEN, blocks, commands_of_block, name_of
from tests.project.parsing import KEY_NOTICE, run_script
from tests.project.stand_ins import SHORTER, SMALLER
from tests.support.harness import Project, assignments


class Reader:
    """Someone who types a page in."""

    def __init__(self, folder, monkeypatch):
        self.project, self.monkeypatch = Project(folder), monkeypatch
        self.cells = {"__name__": "cells", "nn": torch.nn}
        train = kairkit.train
        monkeypatch.setattr(kairkit, "train", lambda options, changes=(): train(options, {**dict(changes), **SHORTER}))
        monkeypatch.chdir(folder)

    def follow(self, text):
        for language, code in blocks(text):
            if language == "python":
                exec(textwrap.dedent(code), self.cells)
            for command in commands_of_block(language, code):
                if command.words[0] == "cd":  # into a project built on KAIR
                    self.project = Fork(self.project.folder / command.words[1])
                    options = self.project.folder / "options"
                    (options / "train.json").rename(options / "train_fbcnn_color.json")
                elif command.is_run:
                    with self.monkeypatch.context() as patch:
                        for name, value in command.environment.items():
                            patch.setenv(name, value)
                        self.run(*command.words)

    def run(self, program, *argv):
        if program not in OURS:
            with self.monkeypatch.context() as patch:
                patch.setattr(sys, "argv", [program, *argv])
                try:
                    run_script(Path(program).resolve())
                except SystemExit as end:
                    assert not end.code, program
            return
        argv = [re.sub(r"(?<=backbone=)(timm|torchvision)/.*", "convnet", word) for word in argv]  # so no download
        shorter = assignments(SHORTER) if OURS[program] == "main_train" else []
        text = self.project.command(OURS[program], *argv, *shorter).ok().text
        assert not KEY_NOTICE.search(text), text
        if argv[0] == "copy":  # which takes the recipe from the checkout
            stand_ins.shrink(Path(argv[2]), SMALLER.get(f"options/{argv[1]}.json", {}))


def has_something_to_run(page):
    found = blocks(page.read_text(encoding="utf-8"))
    return any(kind == "python" or any(one.is_run for one in commands_of_block(kind, code)) for kind, code in found)


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return stand_ins.draw(tmp_path_factory.mktemp("stand_ins"))


@pytest.fixture
def reader(drawn, tmp_path, monkeypatch):
    monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / "cache"))  # as one page clears it
    return Reader(shutil.copytree(drawn, tmp_path / "work"), monkeypatch)


@pytest.mark.parametrize("page", list(filter(has_something_to_run, WRITTEN)), ids=name_of)
def test_a_page_can_be_followed(page, reader):
    reader.follow(page.read_text(encoding="utf-8"))
    if page.stem in ("README", "python"):
        assert reader.cells["result"].step == 2
    if page.stem == "science":
        with tifffile.TiffFile("stacks/noisy.tif") as source, tifffile.TiffFile("restored/noisy.tif") as result:
            noisy, restored = source.series[0], result.series[0]
            assert (restored.shape, restored.axes, restored.dtype) == (noisy.shape, noisy.axes, noisy.dtype)
            assert restored.asarray().max() < 4096 and not np.array_equal(noisy.asarray(), restored.asarray())
    if page.stem == "fine-tuning":
        published, tuned = (torch.load(name)["params"] for name in ("realesr-general-x4v3.pth", "4x_mine.pth"))
        assert list(tuned) == list(published) and not torch.equal(tuned["body.0.weight"], published["body.0.weight"])
    if page.stem == "comparing":
        rows = [line.partition(" &")[0] for line in Path("table.tex").read_text().splitlines() if " &" in line]
        assert rows == ["run", "narrow", r"mean of wide, wide\_2"]
        assert cv2.imread("figure.png").shape[1] > 5 * 256 and Path("compare.html").is_file()


@pytest.mark.parametrize(
    ("language", "code", "words"),
    [
        ("sh", "python main_test.py --model_path absent.pth --input photo.jpg", "absent.pth"),
        ("text", "kairkit preview --opt options/sr/small.json --set datasets.train.dataroot_H=absent", "absent"),
        (
            "sh",
            "kairkit preview --opt options/sr/small.json --set datasets.train.dataroot_H=McMaster train.zebra=1",
            "zebra",
        ),
        ("python", "from kairkit import absent", "absent"),
    ],
)
def test_a_wrong_page_fails(reader, language, code, words):
    with pytest.raises((AssertionError, ImportError), match=words):
        reader.follow(f"```{language}\n{code}\n```")

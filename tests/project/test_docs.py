"""The manual is true: its commands run, in each page's order and shrunk to two steps, and its links lead somewhere."""

import re
import shlex
import shutil

import cv2
import numpy as np
import pytest
import tifffile
import torch

import kairkit
from kairkit.core.moved import MOVED
from models.select_network import build_network
from tests.forks.conftest import Fork
from tests.support.harness import ROOT, Project, assignments, draw_photos
from tests.support.video_data import write_clips

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {f"main_{name}.py": f"main_{name}" for name in ("train", "test", "export")}
SCRIPTS |= {f"kairkit-{name}": f"main_{name}" for name in ("train", "test", "export")}
SCRIPTS["kairkit"] = "kairkit.__main__"
SHRUNK = {"train.total_iter": 2, "datasets.train.dataloader_batch_size": 4, "datasets.train.dataloader_num_workers": 0}
DOWNLOADING = ("clips",)


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def draw_stand_ins(folder):
    """The folders that the manual's commands name."""
    for seed, name in enumerate(("photos/train", "photos/test", "bursts/a", "bursts/b")):
        draw_photos(folder / name, 3, (72, 80), seed)
    for name in ("denoising/train", "denoising/val", "sr/train", "sr/val", "noisy"):
        draw_photos(folder / "trainsets" / name, 2, (80, 80))
    for name in ("set12", "set5"):
        draw_photos(folder / "testsets" / name, 1)
    for seed, name in enumerate(("bicubic", "mine", "real"), 1):
        draw_photos(folder / "results" / name, 1, (96, 192) if name == "real" else (40, 48), seed)
    for seed, name in enumerate(("train/cat", "train/dog", "val/cat", "val/dog")):
        frames = [cv2.imread(str(path)) for path in draw_photos(folder / "classes" / name, 6, (32, 32), seed).iterdir()]
        (folder / "videos" / name).mkdir(parents=True)
        video = cv2.VideoWriter(str(folder / "videos" / name / "0.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (32, 32))
        for frame in frames:
            video.write(frame)
        video.release()
    for name in ("train", "test"):
        write_clips(folder / "clips" / name, [name], 10, (48, 48))
    shutil.copy(folder / "videos/val/cat/0.avi", folder / "clip.mp4")
    compact = build_network({"net_type": "SRVGGNetCompact", "num_conv": 32})
    torch.save({"params": compact.state_dict()}, folder / "realesr-general-x4v3.pth")
    torch.save(build_network({"net_type": "imdn"}).state_dict(), folder / "imdn_baseline.pth")
    draw_photos(folder / "McMaster", 2, (80, 80))
    (folder / "stacks").mkdir()
    stack = np.random.default_rng(0).poisson(1000, (3, 2, 72, 80)).astype(np.uint16)
    tifffile.imwrite(folder / "stacks/noisy.tif", stack, imagej=True, metadata={"axes": "TZYX"})
    cv2.imwrite(str(folder / "photo.jpg"), np.tile(frames[0], (2, 3, 1)))


def check_without_running(words):
    """Installing, `make`, tests and benchmarks take minutes, so only what they name is looked up."""
    if words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.M), words
    elif words[:2] == ["pip", "install"]:
        for extra in re.findall(r"\w+", words[-1].partition("[")[2]):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text(), words
    elif words[0] == "pytest":
        assert all((ROOT / word).is_file() for word in words[1:]), words
    else:
        assert words[0].startswith("benchmarks/"), f"{words} is not a command that this test knows"
        assert (ROOT / words[0]).is_file(), words


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.download] * (page.stem in DOWNLOADING))
        for page in PAGES
        if commands(page)
    ],
)
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / "cache"))
    draw_stand_ins(tmp_path)
    project = Project(tmp_path)
    for words in commands(page):
        words = words[2:] if words[:2] == ["python", "-m"] else words[words[0] == "python" :]
        if words[0] == "cd":  # into a project built on KAIR
            project = Fork(tmp_path / words[1])
            (project.folder / "options/train.json").rename(project.folder / "options/train_fbcnn_color.json")
            continue
        if words[0] not in SCRIPTS:
            check_without_running(words)
            continue
        script, changes = SCRIPTS[words[0]], {}
        ours = () if "--project" in words else ("options/", "examples/")
        argv = [ROOT / word if word.startswith(ours) else word for word in words[1:]]
        if script == "main_train":
            changes |= SHRUNK
        if "options/grounding/small.json" in words:
            changes["datasets.test.synthetic_scenes"] = 4
        project.command(script, *argv, *assignments(changes)).ok()
    if page.stem == "science":
        noisy, restored = (
            tifffile.TiffFile(tmp_path / name / "noisy.tif").series[0] for name in ("stacks", "restored")
        )
        assert (restored.shape, restored.axes, restored.dtype) == (noisy.shape, noisy.axes, noisy.dtype)
        assert restored.asarray().max() < 4096 and not np.array_equal(noisy.asarray(), restored.asarray())
    if page.stem == "fine-tuning":
        published, tuned = (
            torch.load(tmp_path / name)["params"] for name in ("realesr-general-x4v3.pth", "4x_mine.pth")
        )
        assert list(tuned) == list(published) and not torch.equal(tuned["body.0.weight"], published["body.0.weight"])
    if page.stem == "comparing":
        table = (tmp_path / "table.tex").read_text().splitlines()
        assert [line.partition(" &")[0] for line in table if " &" in line] == [
            "run",
            "narrow",
            r"mean of wide, wide\_2",
        ]
        assert cv2.imread(str(tmp_path / "figure.png")).shape[1] > 5 * 256 and (tmp_path / "compare.html").is_file()
    if page.stem in ("README", "python", "comparing", "scoring", "profiling"):
        run_examples(page, tmp_path, monkeypatch)


def run_examples(page, folder, monkeypatch):
    """A page's Python, as the cells of one notebook."""
    train, cells = kairkit.train, {"__name__": "cells"}
    monkeypatch.setattr(kairkit, "train", lambda options, changes=(): train(options, {**dict(changes), **SHRUNK}))
    monkeypatch.chdir(folder)
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        exec(block, cells)
    assert page.stem not in ("README", "python") or cells["result"].step == 2


def test_the_readmes_commands_without_make_are_those_of_the_makefile():
    (block,) = re.findall(r"^```bat\n(.*?)^```", PAGES[0].read_text(encoding="utf-8"), re.M | re.S)
    makefile = (ROOT / "Makefile").read_text().replace(" --quiet", "").replace("$*", "dev")
    arguments = [line.partition("python ")[2] for line in block.splitlines()]
    assert len(arguments) == 4 and all(words and f" {words}" in makefile for words in arguments)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for name in re.findall(
        r"(?<![\w/])(?:kairkit|models|data|utils|tests|tools|benchmarks|examples)/[\w/]+\.py\b", text
    ):
        assert (ROOT / name).is_file() or page.stem == "from-kair", name  # that page names KAIR's files too


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_import_what_exists_under_todays_names(page):
    for module, names in re.findall(r"^from ([\w.]+) import (.+)", page.read_text(encoding="utf-8"), re.M):
        assert module not in MOVED
        exec(f"from {module} import {names}", {})


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

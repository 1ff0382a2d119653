"""`report.html`: what it holds, and how it behaves in a real browser."""

import json
import os
import signal

import cv2
import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

from kairkit.metrics.classes import summarize_classes
from kairkit.run.evaluation import Result
from kairkit.run.report.curves import MOST_POINTS, Curves
from kairkit.run.report.format_1 import gallery
from tests.support.browser import FILE_NAME, MARKUP
from tests.support.harness import USER, draw_photos
from tests.support.reports import first_sample, on_screen, report, steps_of
from tests.support.video_data import draw_clip, write_clips
from tests.support.video_task import video_project

SECOND_SET = {"datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "test", "sigma_test": 50}}
ODD_TASK = f"""
import torch
from models.model_plain import ModelPlain

TEXT = {MARKUP!a}

class Odd(ModelPlain):
    def current_log(self):
        self.calls = getattr(self, "calls", 0) + 1
        return {{**super().current_log(), TEXT: float("inf") if self.calls % 5 == 0 else 1.0, "never": float("nan")}}

    def current_scores(self):
        return {{"perfect": float("inf"), "phrase": TEXT}}

    def current_visuals(self, need_H=True):
        return {{TEXT: self.E[0], "wide": torch.zeros(1, 4, 900)}}

    def summarize_scores(self, items):
        tables = {{"table": {{TEXT: 1.0, "__proto__": TEXT}}, "names": [TEXT, "b"], "counts": [[3, 1], [0, 0]]}}
        return {{**super().summarize_scores(items), **tables, "map": torch.eye(8)[None]}}
"""


def plotted(chart, line=0):
    return {first: mean for first, _, _, mean, _, _ in chart["lines"][line]["points"]}


def test_the_report_holds_the_figures_and_pictures_of_a_resumed_run(project):
    project.train({**SECOND_SET, "train.total_iter": 5}).ok()
    project.train(SECOND_SET).ok()
    data = report(project)
    assert (data["state"], data["step"], data["total"]) == ("Finished", 8, 8)
    assert [chart["name"] for chart in data["training"]] == ["G_loss", "lr"]
    assert plotted(data["training"][0]) == pytest.approx(
        {m["step"]: m["G_loss"] for m in project.metrics("train")}, 1e-5
    )

    scores, tests = {chart["name"]: chart for chart in data["scores"]}, project.metrics("test")
    assert list(scores) == ["psnr", "ssim", "test_2/psnr", "test_2/ssim"]
    for line, name in enumerate(["test_2/psnr", "test_2/E_psnr"]):
        assert plotted(scores["test_2/psnr"], line) == pytest.approx({m["step"]: m[name] for m in tests}, 1e-5)
    best = max(tests, key=lambda record: record["E_psnr"])
    assert data["best"][1] == {"label": "E", "step": best["step"], "value": best["E_psnr"]}

    output = first_sample(data["galleries"][1], 8)["Output"]
    saved = np.fromfile(project.run() / "images/test_2/0/0_8.png", np.uint8)
    assert np.array_equal(output, cv2.imdecode(saved, -1))

    project.train(SECOND_SET).ok()
    assert data["speed"]["steps_per_second"] > 0
    assert {**report(project), "written": ""} == {**data, "written": ""}


def test_steps_that_are_taken_back_leave_the_report(project):
    project.train().ok()
    (project.models() / "8_state.pth").unlink()
    project.train({"train.total_iter": 7, "train.checkpoint_test": 0}).ok()
    data = report(project)
    assert list(plotted(data["training"][0])) == [1, 2, 3, 4, 5, 6, 7]
    assert list(plotted(data["scores"][0])) == [4]
    assert [(steps_of(shown), shown["last"], len(shown["images"])) for shown in data["galleries"]] == [([4], None, 8)]


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_a_killed_run_leaves_the_report_of_its_last_validation(project):
    changes = {"model": USER + "Troubled", "train.checkpoint_save": 0}
    assert project.start(changes, env={"TROUBLE": "kill 6"}).finish().status == -signal.SIGKILL
    data = report(project)
    assert (data["state"], data["step"], steps_of(data["galleries"][0])) == ("In progress", 4, [4])


def test_a_run_that_ends_early_says_so(project):
    project.train({"train.early_stop": 1, "train.checkpoint_test": 1, "train.G_optimizer_lr": 1e-30}).ok()
    data = report(project)
    assert (data["state"], data["step"], data["best"][0]["step"]) == ("Finished early", 2, 1)


def test_a_failed_run_says_why(project):
    changes = {"G_optimizer_type": "sgd", "G_optimizer_lr": 1e38, "G_lossfn_weight": 1e6}
    project.train({"train": changes}).refused("not finite", status=1)
    assert report(project)["state"] == "Failed" and "not finite" in report(project)["error"]


def test_a_report_that_cannot_be_written_or_read_does_not_end_the_run(project):
    path = project.run() / "report.html"
    path.mkdir(parents=True)
    text = project.train({"train.total_iter": 4}).ok().text
    assert text.count("Warning: The report is not up to date") == 1 and "Finished at step 4" in text
    path.rmdir()
    path.write_bytes(b"\xff damaged")
    assert "The report" not in project.train().ok().text
    assert report(project)["step"] == 8


def test_long_curves_are_thinned_with_their_spikes_and_read_once(tmp_path):
    path, special = tmp_path / "metrics.jsonl", {123_450: 90.0, 654_350: -7.0, 800_050: "nan"}
    lines = [json.dumps({"step": n, "phase": "train", "loss": special.get(n, 1)}) for n in range(50, 1_000_001, 50)]
    path.write_text("\n".join(["[1]", "a note", *lines]))  # the last line is not complete yet
    curves = Curves(path)
    curves.catch_up()
    assert curves.last_step == 999_950
    with open(path, "r+b") as file:
        content = file.read()
        file.seek(0)
        file.write(content.replace(b"90.0", b"99.0") + b"\n")
    curves.catch_up()

    ((line,),) = (chart["lines"] for chart in curves.training())
    first, last, not_finite, _, low, high = zip(*line["points"])
    assert MOST_POINTS // 2 <= len(first) <= MOST_POINTS and len(json.dumps(line)) < 15_000
    assert (first[0], last[-1], sum(not_finite), min(low), max(high)) == (50, 1_000_000, 1, -7, 90)
    assert first[high.index(90)] <= 123_450 <= last[high.index(90)]


@pytest.mark.parametrize(("count", "matrices", "pictures", "left_out"), [(3, 1, 0, 0), (600, 0, 1, 400)])
def test_a_confusion_matrix_has_labels_or_is_a_picture(count, matrices, pictures, left_out):
    classes = [f"class {index}" for index in range(count)]
    items = [{"label": name, "prediction": name, "top1": 100, "top5": 100, "loss": 0} for name in classes]
    shown = gallery({}, Result(items, summarize_classes(items, classes)), budget=0)
    assert [matrix["labels"] for matrix in shown["matrices"]] == [classes] * matrices
    assert (len(shown["pictures"]), shown["tables"][0]["left_out"]) == (pictures, left_out)
    assert len(json.dumps(shown)) < 70_000


def test_in_a_browser_a_clip_moves_with_its_input_until_it_is_paused(tmp_path, page):
    project = video_project(tmp_path)
    write_clips(tmp_path / "test", ["first"], 14, (160, 160))
    project.train({"train.total_iter": 1, "train.E_decay": 0}).ok()
    strips = first_sample(report(project)["galleries"][0], 1).values()
    output, before, target = (strip.reshape(12, 160, 160, 3) for strip in strips)
    assert np.array_equal(target[..., ::-1], draw_clip("first", 14, (160, 160))[1:13])
    page.open(project.run() / "report.html").assert_sound()
    frame, button, seen = page.all(".compare")[0], page.all(".play")[0], set()

    def frames_shown():
        """On each side of the slider. The screen doubles each pixel."""
        screen = on_screen(frame, cv2.IMREAD_COLOR)[::2, ::2]
        sides = (before, np.s_[100:130, 20:50]), (output, np.s_[100:130, 110:140])
        return [n for clip, patch in sides for n in range(12) if np.array_equal(clip[n][patch], screen[patch])]

    for _ in range(20):
        button.click()
        left, right = frames_shown()
        assert button.text == "Play" and frames_shown() == [left, left] == [right, right]
        if len(seen := seen | {left}) > 1:
            break
        button.click()
        page.driver.execute_async_script("setTimeout(arguments[0], 150)")
    assert len(seen) > 1


def test_in_a_browser_the_curves_are_drawn_and_the_slider_moves(project, page):
    draw_photos(project.folder / "test", 1, size=(320, 320))
    project.train({"datasets.test.sigma_test": 50}).ok()
    page.open(project.run() / "report.html")
    assert page.texts(".chart h3") == ["psnr", "ssim", "G_loss", "lr"]
    assert [curve.size["width"] > 100 for curve in page.all(".curve")] == [True] * 6
    assert len(page.all(".best")) == 2

    losses = [record["G_loss"] for record in project.metrics("train")]
    dots = page.all(".chart")[2].find_elements("css selector", "circle")
    assert np.corrcoef([float(dot.get_attribute("cy")) for dot in dots], losses)[0, 1] < -0.999
    ActionChains(page.driver).move_to_element(dots[2]).perform()
    assert page.all(".tip")[2].text.split() == ["step", "3", f"{losses[2]:.5g}"]

    output, before, target = first_sample(report(project)["galleries"][0], 8).values()
    frame, slider = page.all(".compare")[0], page.all(".compare input")[0]

    def shown_at(left):
        """Which picture the screen shows in a patch."""
        screen = on_screen(frame)
        patch = np.s_[200:260, left : left + 30]
        pictures = {"output": output, "input": before, "target": target}
        return [name for name, picture in pictures.items() if np.array_equal(screen[patch], picture[patch])]

    assert (shown_at(60), shown_at(200)) == (["input"], ["output"])
    ActionChains(page.driver).drag_and_drop_by_offset(slider, 120, 0).perform()
    assert shown_at(200) == ["input"]
    page.all(".sample button")[1].click()
    assert shown_at(200) == ["target"]
    slider.send_keys(Keys.HOME)
    assert shown_at(60) == ["output"]
    page.assert_sound()


def test_in_a_browser_names_stay_text_and_any_figure_can_be_shown(project, page):
    project.write("odd.py", ODD_TASK)
    (project.folder / "test/0.png").rename(project.folder / "test" / FILE_NAME)
    project.train({"model": "odd.py:Odd", "_note": MARKUP}).ok()
    page.open(project.run() / "report.html")
    assert page.driver.title == "run · run report" and len(page.all("script")) == 2
    assert len(page.all(".followed img")) == 4 and len(page.all("img")) == 9 and not page.all("[onerror]")
    assert FILE_NAME in page.texts(".sample h3")
    for place in (".chart h3", ".facts b", ".pictures p", ".values th", ".values td", ".matrix th", ".options td"):
        assert MARKUP in page.texts(place), place
    assert "inf" in page.texts(".tile .value") and len(page.all(".fault")) == 4
    assert "8 not finite, marked at the top" in page.texts(".warning")

    with page.narrow():
        assert page.width() == 360
    page.assert_sound()


def test_in_a_browser_a_run_without_a_test_set_has_its_curves(project, page):
    project.replace(datasets={"train": project.options["datasets"]["train"]})
    project.train({"train.total_iter": 1}).ok()
    page.open(project.run() / "report.html")
    assert page.texts("h2") == ["Training", "Options"] and page.texts(".state") == ["Finished"]
    assert len(page.all(".chart circle")) == 2
    page.assert_sound()

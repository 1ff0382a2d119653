"""The report's samples: G and E over the validated steps, the worst ones, and the bound on the page's size."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from selenium.webdriver import ActionChains, Keys

from kairkit.media.imageio import read_image
from kairkit.run.evaluation import Result, given_pictures
from kairkit.run.journal import Journal
from kairkit.run.report.format_1 import gallery
from kairkit.run.report.gallery import MOST_STEPS, extended
from kairkit.run.report.html import MOST_BYTES, Report, read_data
from kairkit.run.report.records import to_json
from tests.models.test_classify import make_project as classifier_project
from tests.support.harness import draw_photos
from tests.support.reports import first_sample, on_screen, pictures_of, pixels, report, steps_of

TASKS = """
import math
import torch
from models.model_classify import ModelClassify
from models.model_plain import ModelPlain

class Scored(ModelPlain):
    def current_scores(self):
        number = int(self.batch["H_path"][0][-5])
        psnr, error = [30, math.inf, 20, 25, math.nan, 22][number], [1, 9, 2, math.inf, 3, 8][number]
        return {"number": number, "psnr": psnr, "error": error}

    def summarize_scores(self, items):
        return {"overall": 1.0, "error": 2.0, "psnr": 3.0}

class Fussy(Scored):
    def current_visuals(self, need_H=True):
        if not self.batch["H_path"][0].endswith("0.png"):
            raise KeyError("only the first")
        return super().current_visuals()

class Shifted(ModelClassify):
    def compute_logits(self):
        logits = super().compute_logits()
        return logits + 9 * torch.arange(len(logits))[:, None] * torch.tensor([1.0, 0, -1])
"""


def psnr(pictures):
    return 10 * math.log10(255**2 / np.mean((pictures["Output"].astype(float) - pictures["Target"]) ** 2))


def worst_of(project, task="run"):
    return report(project, task)["galleries"][0]["last"]["worst"]["samples"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def test_each_step_keeps_the_pictures_and_scores_of_G_and_E_through_a_resume(project):
    project.train({"train.total_iter": 5, "train.checkpoint_test": 2}).ok()
    project.train({"train.checkpoint_test": 2}).ok()
    (shown,) = report(project)["galleries"]
    assert steps_of(shown) == [2, 4, 5, 6, 8] and len(shown["images"]) == 2 * (2 + 2 * 5)
    for entry, record in zip(shown["steps"], project.metrics("test"), strict=True):
        for label, figure in (("G", "psnr"), ("E", "E_psnr")):
            views = [sample["views"][str(entry["step"])][label] for sample in shown["samples"]]
            scores = [dict(view["facts"])["psnr"] for view in views]
            assert scores == pytest.approx([psnr(pictures_of(shown, view)) for view in views])
            assert dict(entry["means"][label])["psnr"] == record[figure] == pytest.approx(np.mean(scores))


@pytest.mark.parametrize(("size", "seed"), [((40, 48), 5), ((44, 48), 0)])
def test_other_images_under_the_same_names_start_afresh(project, size, seed):
    project.train({"train.total_iter": 4}).ok()
    draw_photos(project.folder / "test", 2, size, seed)
    project.train().ok()
    (shown,) = report(project)["galleries"]
    assert steps_of(shown) == [8] and len(shown["images"]) == 8


def test_programs_still_find_the_keys_of_format_1(project):
    project.train().ok()
    (shown,) = read_data(project.run() / "report.html")["galleries"]
    sample, saved = shown["samples"][0], read_image(project.run() / "images/0/0_8.png", 1)
    assert (shown["step"], shown["tables"], sample["slider"], sample["facts"][0][0]) == (8, [], True, "psnr")
    assert np.array_equal(pixels(sample["pictures"][0]), saved[..., 0])

    samples, result = {name: {"L": saved, "E": saved} for name in "abc"}, Result([{"name": name} for name in "abc"])
    (sample,) = gallery(samples, result, budget=1)["samples"]
    assert [picture["title"] for picture in sample["pictures"]] == ["Output", "Input"]
    assert len(gallery(samples, result, budget=5 * len(sample["pictures"][0]["source"]))["samples"]) == 2


def test_a_page_of_format_1_is_taken_over(project):
    project.train({"train.total_iter": 4}).ok()
    data, path = report(project), project.run() / "report.html"
    (shown,) = data["galleries"]
    view = shown["samples"][0]["views"]["4"]["G"]
    pictures = [{"title": title, **shown["images"][key]} for title, key in view["pictures"]]
    sample = {"name": "0.png", "facts": view["facts"], "pictures": pictures, "slider": True, "cropped": False}
    old = {"name": "test", "step": 4, "samples": [sample], "pictures": [], "matrices": [], "tables": []}
    data |= {"format": 1, "galleries": [old], "speed": {"steps_per_second": 1234.5, "waiting_for_data": 0}}
    path.write_text(f'<script id="data" type="application/json">{json.dumps(data)}</script>')
    journal = Journal.read(project.models())
    opt = {**project.options, "path": {"task": str(project.run())}, "datasets": {"test": {"phase": "test"}}}
    Report(opt, None, journal, 4, 8).write(4, "Stopped", {})
    assert (report(project)["format"], report(project)["speed"]) == (2, data["speed"])

    project.train().ok()
    (later,) = report(project)["galleries"]
    assert [list(sample["views"]) for sample in later["samples"]] == [["4", "8"], ["8"]]
    assert np.array_equal(first_sample(later, 4)["Output"], first_sample(shown, 4)["Output"])
    assert len(later["images"]) == 9


@pytest.mark.parametrize(
    ("changes", "numbers"),
    [
        ({"best_metric": "psnr"}, [4, 2, 5]),
        ({"best_metric": "psnr", "best_mode": "min"}, [4, 1, 0]),
        ({"best_metric": "error"}, [3, 1, 5]),
        ({"best_metric": "overall", "save_images": 0}, [4, 2, 5]),
    ],
)
def test_the_worst_go_by_the_deciding_figure_over_the_whole_set(project, changes, numbers):
    draw_photos(project.folder / "test", 6)
    project.write("tasks.py", TASKS)
    train = {"total_iter": 1, "save_images": 1, **changes}
    project.train({"model": "tasks.py:Scored", "train": train}).ok()
    (shown,) = report(project)["galleries"]
    assert [sample["name"] for sample in worst_of(project)] == [f"{number}.png" for number in numbers]
    assert len(shown["samples"]) == len(list(project.run().glob("images/*/*"))) == train["save_images"]
    assert bool(shown["images"]) == bool(train["save_images"])
    for sample in worst_of(project) if shown["images"] else ():
        original = read_image(project.folder / "test" / sample["name"], 1).squeeze()
        assert all(np.array_equal(pictures_of(shown, sample["views"][label])["Target"], original) for label in "GE")


def test_a_task_that_cannot_show_a_sample_trains_on(project):
    draw_photos(project.folder / "test", 6)
    project.write("tasks.py", TASKS)
    text = project.train({"model": "tasks.py:Fussy", "train.save_images": 1}).ok().text
    assert text.count("The report lacks some samples") == 1
    worst = worst_of(project)[0]
    assert (worst["name"], worst["views"]["G"]["pictures"]) == ("4.png", [])


def test_ranks_find_the_same_worst(project):
    draw_photos(project.folder / "test", 7)
    changes = {"train.total_iter": 1, "train.save_images": 2}
    project.train({**changes, "task": "whole"}).ok()
    project.train_on_ranks(2, changes)
    (shown,) = report(project)["galleries"]
    assert [sample["name"] for sample in shown["samples"]] == ["0.png", "1.png"]
    names = [sample["name"] for sample in worst_of(project)]
    assert names == [sample["name"] for sample in worst_of(project, "whole")]
    assert {int(name[0]) % 2 for name in names} == {0, 1}
    for view in (view for sample in worst_of(project) for view in sample["views"].values()):
        assert psnr(pictures_of(shown, view)) == pytest.approx(dict(view["facts"])["psnr"])


def test_a_sample_within_a_batch_has_its_own_picture_or_none(tmp_path):
    project = classifier_project(tmp_path)
    project.write("tasks.py", TASKS)

    def worst(task, size, **changes):
        changes |= {"task": task, "train.total_iter": 2, "datasets.test.dataloader_batch_size": size}
        project.train(changes).ok()
        return [(sample["name"], sample["views"]["G"]["pictures"]) for sample in worst_of(project, task)]

    alone = worst("whole", 1)
    assert worst("run", 9) == alone and len({str(pictures) for _, pictures in alone}) == 3
    project.assert_same_run(2)
    assert [pictures for _, pictures in worst("shifted", 9, model="tasks.py:Shifted")] == [[]] * 3


def test_given_pictures_are_named_as_in_a_validation():
    batch = {"L": torch.ones(1, 2, 4, 6), "H": torch.zeros(1, 1, 4, 6), "H_path": ["a/x.png"]}
    found = dict(given_pictures([batch, None, batch, {"L": torch.ones(1, 5, 3, 4, 6)}]))
    assert list(found) == ["x.png", "x~2.png", "2"] and not found["2"]
    assert {key: (p.shape, p.max()) for key, p in found["x.png"].items()} == {
        "L": ((4, 6, 1), 255),
        "H": ((4, 6, 1), 0),
    }


def test_steps_are_thinned_evenly_around_the_first_the_best_and_the_last():
    shown, given = None, noise(4, 4, 1)
    for step in range(1, 301):
        samples = {"a": {"L": given, "E": noise(4, 4, 1, seed=step)}}
        shown = extended(samples, Result([{"name": "a"}]), 1_000_000, step, shown, best={77})
    steps = steps_of(shown)
    assert len(steps) == MOST_STEPS == len(shown["images"]) - 1 and {1, 77, 300} <= set(steps)
    assert max(np.diff(steps)) <= 2 * 300 / MOST_STEPS


@pytest.mark.parametrize(("frames", "budget"), [((), 3_000_000), ((2,), 40_000)])
def test_the_crop_shrinks_alike_at_every_step(frames, budget):
    small, shown = noise(*frames, 171, 200, 3), None
    outputs = {step: noise(*frames, 342, 400, 3, seed=step) for step in range(1, 10)}
    for step, output in outputs.items():
        shown = extended({"a": {"L": small, "E": output}}, Result([{"name": "a"}]), budget, step, shown)
        assert len(json.dumps(shown)) <= budget
    assert steps_of(shown)[0] == 1 and len(steps_of(shown)) >= 4
    side = next(iter(shown["images"].values()))["width"]
    assert side < (160 if frames else 320)
    crop = np.s_[..., 171 - side // 2 : 171 + side // 2, 200 - side // 2 : 200 + side // 2, ::-1]
    for step in steps_of(shown):
        pictures = first_sample(shown, step)
        assert np.array_equal(pictures["Output"], outputs[step][crop].reshape(-1, side, 3))
        assert np.array_equal(pictures["Input"], small.repeat(2, -3).repeat(2, -2)[crop].reshape(-1, side, 3))


def test_the_page_keeps_its_bound_whatever_it_is_given(tmp_path, page):
    sets = {f"test_{number}": {"phase": "test"} for number in range(12)}
    notes = {str(number): "<" * 5000 for number in range(2000)}
    opt = {"task": "run", "path": {"task": str(tmp_path)}, "datasets": sets, "notes": notes}
    figures = {f"{number}{'<' * 1000}": 1.0 for number in range(1000)}
    (tmp_path / "metrics.jsonl").write_text(to_json({"step": 1, "phase": "test", **figures}) + "\n")
    written = Report(opt, SimpleNamespace(describe_protocol=str), Journal(0), 0, None)
    result = Result([{"name": name} for name in "abc"], {"table": notes})
    for name in sets:
        samples = {name: {key: noise(330, 330, 3, seed=ord(name) * ord(key)) for key in "LEH"} for name in "abc"}
        written.show(1, name, samples, result)
    written.write(1, "Failed", {}, "<" * 3_000_000)
    assert MOST_BYTES / 2 < written.path.stat().st_size <= MOST_BYTES
    assert [len(shown["samples"]) for shown in read_data(written.path)["galleries"]] == [3] * 12
    page.open(written.path).assert_sound()
    assert re.fullmatch(r"Left out .* curves: \d+; groups of options: 1\.", page.texts(".thinned")[0])


def test_in_a_browser_the_steps_and_networks_can_be_walked(project, page):
    draw_photos(project.folder / "test", 4, size=(160, 160))
    project.train({"train.total_iter": MOST_STEPS + 2, "train.checkpoint_test": 1, "train.save_images": 1}).ok()
    (shown,) = report(project)["galleries"]
    steps = steps_of(shown)
    page.open(project.run() / "report.html")
    assert page.texts(".thinned") == [f"Pictures are kept of {MOST_STEPS} of the {MOST_STEPS + 2} validated steps."]
    frame, slider = page.all(".compare")[0], page.all(".steps input")[0]
    outputs = {(label, step): first_sample(shown, step, label)["Output"] for label in "GE" for step in steps}

    def seen(left=100):
        """Whose output the screen shows in a patch. It doubles each pixel."""
        screen, patch = on_screen(frame)[::2, ::2], np.s_[90:150, left : left + 50]
        return [key for key, output in outputs.items() if np.array_equal(screen[patch], output[patch])]

    def scores_shown():
        return [float(text.split("psnr ")[1].split("ssim")[0]) for text in page.texts(".followed .sample .facts")]

    def scores(step, labels):
        return [float(f"{psnr(first_sample(shown, step, label)):.4g}") for label in labels]

    assert (seen(), scores_shown()) == ([("G", steps[-1])], scores(steps[-1], "G"))
    slider.send_keys(Keys.HOME, Keys.RIGHT)
    assert (seen(), scores_shown()) == ([("G", steps[1])], scores(steps[1], "G"))
    page.all(".networks button")[1].click()
    assert (seen(), scores_shown()) == ([("E", steps[1])], scores(steps[1], "E"))
    page.all(".sample button")[2].click()
    ActionChains(page.driver).move_to_element(page.all(".ticks i")[4]).move_by_offset(0, -15).click().perform()
    assert page.texts(".at b") == [f"step {steps[4]}"]
    assert (seen(10), seen(), scores_shown()) == ([("G", steps[4])], [("E", steps[4])], scores(steps[4], "EG"))

    worst = worst_of(project)
    assert page.texts(".worst .sample h3") == [sample["name"] for sample in worst]
    screen, patch = on_screen(page.all(".worst .compare")[0])[::2, ::2], np.s_[90:150, 100:150]
    assert np.array_equal(screen[patch], pictures_of(shown, worst[0]["views"]["E"])["Output"][patch])

    with page.narrow():
        script = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getBoundingClientRect()"
        box = page.driver.execute_script(script, slider)
        for kind, points in (("touchStart", [{"x": box["right"] - 4, "y": box["y"] + 12}]), ("touchEnd", [])):
            page.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.settle()
        assert page.width() == 360 and page.texts(".at b") == [f"step {steps[-1]}"]
    page.assert_sound()

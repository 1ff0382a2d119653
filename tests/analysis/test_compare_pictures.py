"""`kairkit compare`: the figure, and the page in a real browser."""

import base64
import shutil

import cv2
import numpy as np
import pytest
import tifffile
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from kairkit.analysis.compare import page as comparison_page
from kairkit.media.imageio import read_image, write_image
from kairkit.run.report.document import page_data
from tests.support.browser import FILE_NAME, MARKUP
from tests.support.comparing import compare
from tests.support.harness import draw_photos

OUTPUT = "images/0/0_8.png"


@pytest.fixture
def two(project):
    project.train({"task": "a"}).ok()
    project.train({"task": "b", "netG.nc": 4, "train.manual_seed": 2, "train.checkpoint_test": 3}).ok()
    return project


def panels(project):
    sample = page_data(project.folder / "page.html")["samples"][0]
    sources = {panel["title"]: base64.b64decode(panel["source"].split(",")[1]) for panel in sample["panels"]}
    return sample, {title: cv2.imdecode(np.frombuffer(source, np.uint8), -1) for title, source in sources.items()}


def test_the_figure_has_the_same_crop_of_the_input_each_run_and_the_target(two):
    compare(two, "runs", "--figure", "figure.png", "--crop", "0.png@20,4,16").ok()
    figure = read_image(two.folder / "figure.png", 1)
    tiles = [figure[:256:16, left : left + 256 : 16] for left in range(0, figure.shape[1], 264)]
    wanted = [read_image(path, 1) for path in (two.run("a") / OUTPUT, two.run("b") / OUTPUT, two.folder / "test/0.png")]
    assert len(tiles) == 5
    for tile, whole in zip(tiles[2:], wanted):
        assert np.array_equal(tile, whole[4:20, 20:36])
    assert 20 < np.std(tiles[1] - tiles[4].astype(float)) < 30
    compare(two, "runs", "--figure", "figure.png", "--crop", "0@40,0,16").refused("48 wide and 40 high")
    compare(two, "runs", "--figure", "figure.png", "--crop", "0@1,2").refused("NAME@LEFT,TOP,SIDE")
    compare(two, "runs", "--figure", "figure.png", "--crop", "0@0,0,0").refused("from 1 to 1024")


def test_the_crop_is_where_the_runs_differ_and_the_page_keeps_its_bound(project, monkeypatch):
    draw_photos(project.folder / "test", 2, (200, 300))
    project.train({"task": "a"}).ok()
    shutil.copytree(project.run("a"), project.run("b"))
    changed = read_image(project.run("b") / OUTPUT, 1)
    changed[120:184, 30:94] ^= 128
    write_image(project.run("b") / OUTPUT, changed)
    monkeypatch.setattr(comparison_page, "PICTURE_BYTES", 100_000)
    compare(project, "runs", "--html", "page.html").ok()
    sample, shown = panels(project)
    assert sample["square"] == {"left": 30, "top": 120, "side": 64}
    (height, width), top, left = shown["b"].shape, sample["top"], sample["left"]
    assert 64 < width < 200 and np.array_equal(shown["b"], changed[top : top + height, left : left + width, 0])
    samples = page_data(project.folder / "page.html")["samples"]
    assert sum(len(panel["source"]) for sample in samples for panel in sample["panels"]) <= 100_000


def test_targets_are_found_from_elsewhere_and_only_while_they_are_the_same(two, tmp_path_factory, monkeypatch):
    home = two.folder
    monkeypatch.setattr(two, "folder", tmp_path_factory.mktemp("elsewhere"))
    compare(two, home / "runs", "--html", "page.html").ok()
    assert list(panels(two)[1]) == ["Input", "a", "b", "Target"]
    shutil.copytree(home / "runs", two.folder / "copied/runs")
    shutil.copytree(home / "test", two.folder / "test")
    compare(two, "copied", "--html", "page.html").ok()
    assert len(panels(two)[1]) == 4
    shutil.rmtree(two.folder / "test")
    draw_photos(home / "test", 2, seed=9)
    assert "Inputs and targets are not shown" in compare(two, home / "runs", "--html", "page.html").ok().text
    assert list(panels(two)[1]) == ["a", "b"]


def test_a_picture_of_the_same_name_from_another_set_is_not_shown(two):
    two.train({"task": "c", "datasets.test.dataroot_H": "train"}).ok()
    assert "no pictures of this test set from c" in compare(two, "runs", "--html", "page.html").ok().text
    assert list(panels(two)[1]) == ["Input", "a", "b", "Target"]


def test_deep_images_are_shown_over_their_range(project):
    (project.folder / "deep").mkdir()
    values = 16 * read_image(project.folder / "test/0.png", 1)[..., 0].astype(np.uint16)
    tifffile.imwrite(project.folder / "deep/0.tif", values)
    project.train({"datasets.test.dataroot_H": "deep", "data_range": 4080}).ok()
    compare(project, "runs", "--html", "page.html").ok()
    shown, saved = panels(project)[1], read_image(project.run() / OUTPUT, 1)[..., 0]
    assert np.array_equal(shown["Target"], values // 16)
    assert saved.dtype == np.uint16 and np.abs(shown["run"] - (saved / 16).clip(0, 255)).max() <= 0.501


def test_in_a_browser_curves_are_overlaid_and_crops_move_together(two, page):
    compare(two, "runs", "--html", "page.html", "--crop", "0@20,4,16", "1").ok()
    page.open(two.folder / "page.html")
    whole = list(panels(two)[1].values())

    def square():
        """As the page names it, and as every panel on the screen shows it."""
        left, top, side = map(int, page.texts(".tools code")[0].partition("@")[2].split(","))
        for frame, picture in zip(page.all(".frame"), whole, strict=True):
            screen = cv2.imdecode(np.frombuffer(frame.screenshot_as_png, np.uint8), cv2.IMREAD_GRAYSCALE)
            middles = ((np.arange(1, side - 1) + 0.5) * len(screen) / side).astype(int)
            assert np.array_equal(screen[middles][:, middles], picture[top:, left:][1 : side - 1, 1 : side - 1])
        return left, top, side

    assert square() == (20, 4, 16)
    frame = page.all(".frame")[1]
    ActionChains(page.driver).drag_and_drop_by_offset(frame, frame.size["width"] // 4 - 2, 90).perform()
    assert square() == (16, 0, 16)
    ActionChains(page.driver).scroll_from_origin(ScrollOrigin.from_element(frame), 0, -100).perform()
    page.settle()
    left, top, side = square()
    assert side == 14
    frame.send_keys(Keys.ARROW_RIGHT)
    assert square() == (left + 2, top, side)
    page.all(".tools input")[0].send_keys(Keys.HOME)
    assert square()[1:] == (0, 40)
    page.all(".choices button")[1].click()
    assert page.texts(".tools code")[0].startswith("1@")

    assert page.texts(".chart h3") == ["psnr", "E_psnr", "ssim", "E_ssim", "G_loss", "lr"]
    chart = page.all(".chart")[0]
    curves = chart.find_elements("css selector", ".curve")
    assert len({curve.value_of_css_property("stroke") for curve in curves}) == 2
    dots = [float(dot.get_attribute("cy")) for dot in chart.find_elements("css selector", "g circle:not(.best)")]
    scores = [record["psnr"] for task in "ab" for record in two.metrics("test", task)]
    assert np.corrcoef(dots, scores)[0, 1] < -0.999
    chart.find_element("css selector", "svg").send_keys(Keys.ARROW_LEFT)
    assert page.all(".tip")[0].text.split() == ["step", "6", "b", f"{scores[3]:.5g}"]

    page.all(".legend button")[0].click()
    page.settle()
    assert len(page.all(".curve")) == 6 and len(page.all(".frame")) == 3
    page.assert_sound()


def test_in_a_browser_users_text_stays_text_and_a_phone_needs_no_scrolling_sideways(project, page):
    (project.folder / "test/0.png").rename(project.folder / "test" / FILE_NAME)
    name = FILE_NAME.removesuffix(".png")
    project.train({"task": "plain"}).ok()
    project.train({"task": name, "datasets.train.name": MARKUP, "datasets.test.sigma_test": 5}).ok()
    compare(project, "runs/plain", project.run(name), "--html", "page.html", "--figure", "figure.png").ok()
    page.open(project.folder / "page.html")
    assert page.driver.title == "2 runs compared" and len(page.all("script")) == 2 and not page.all("[onerror]")
    assert MARKUP in page.texts(".runs td") and name in page.texts(".choices button")
    for place in (".runs tbody th", ".legend button", ".panels .key"):
        assert f"{name} †" in page.texts(place), place
    assert len(page.all(".dashed")) == 4
    with page.narrow():
        assert page.width() == 360
    page.assert_sound()


def test_in_a_browser_a_run_without_a_test_set_has_its_curves(project, page):
    project.replace(datasets={"train": project.options["datasets"]["train"]})
    project.train().ok()
    compare(project, "runs", "--html", "page.html").ok()
    page.open(project.folder / "page.html").assert_sound()
    assert page.texts("h2") == ["Training"] and page.texts(".runs thead th") == ["run", "parameters", "steps/s"]

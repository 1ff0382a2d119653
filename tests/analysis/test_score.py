import json
import math
import shutil

import numpy as np
import pytest
import tifffile
import torch

import kairkit
from kairkit.media.arrays import single2uint, to_float
from kairkit.media.imageio import read_image, write_image
from kairkit.media.resize import imresize_np
from models.select_network import build_network
from tests.support.harness import Project, draw_photos

NAMES = ("img1", "img10", "img1_2")


def decibels(error, peak=255):
    return pytest.approx(20 * math.log10(peak / error))


class Folders(Project):
    """Targets in `HR`, and in `SR` results that are off by 1, 2 and 3 levels."""

    def __init__(self, folder):
        super().__init__(folder)
        rng = np.random.default_rng(0)
        self.images = {name: rng.integers(0, 200, (42, 51, 3), dtype=np.uint8) for name in NAMES}
        for error, (name, image) in enumerate(self.images.items(), 1):
            self.put(f"HR/{name}.png", image)
            self.put(f"SR/{name}_SR.png", image + error)

    def put(self, name, image):
        write_image(self.folder / name, image)

    def score(self, *argv):
        return self.command("kairkit.__main__", "score", *argv, "--json", "out.json")

    @property
    def report(self):
        return json.loads((self.folder / "out.json").read_text())

    def psnr(self, *argv):
        self.score(*argv).ok()
        return [item["psnr"] for item in self.report["items"]]


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path)


def test_bicubic_on_set5_has_its_published_score(folders, reference):
    for path in (reference / "images/set5/LR_bicubic/X4").iterdir():
        folders.put(f"bicubic/{path.stem}_SR.png", single2uint(imresize_np(to_float(read_image(path)), 4)))
    assert "28.42" in folders.score("bicubic", reference / "images/set5/HR", "--scale", 4).ok().text
    assert (round(folders.report["mean"]["psnr_y"], 2), len(folders.report["items"])) == (28.42, 5)


@pytest.mark.parametrize("kind", ["grey", "sr", "stack", "namesakes"])
def test_the_pictures_of_main_test_score_as_it_does(folders, kind):
    net, flags, changes = folders.options["netG"] | {"in_nc": 1, "out_nc": 1}, [], {}
    if kind == "stack":
        (folders.folder / "test").mkdir()
        stack = np.random.default_rng(0).integers(0, 4096, (2, 32, 40)).astype(np.uint16)
        tifffile.imwrite(folders.folder / "test/cells.tif", stack)
        flags, changes = ["--set", "data_range=4095"], {"data_range": 4095}
    for seed, name in enumerate({"stack": [], "namesakes": ["test/a", "test/b"]}.get(kind, ["test"])):
        draw_photos(folders.folder / name, 2, (41, 47), seed)
    if kind == "sr":
        net, flags = {"net_type": "msrresnet0", "nc": 4, "nb": 1, "scale": 2}, ["--scale", 2]
        folders.replace(
            scale=2, n_channels=3, netG=net, datasets={"test": {"dataset_type": "sr", "dataroot_H": "test"}}
        )
    torch.save(build_network(net).state_dict(), folders.folder / "G.pth")
    theirs = folders.scores(changes, "--model_path", "G.pth", "--output", "out")
    folders.score("out/test", "test", *flags).ok()
    ours = folders.report
    assert theirs.keys() <= ours.keys() and ours["protocol"] == theirs["protocol"]
    assert {"psnr", "ssim"} <= ours["mean"].keys() and ours["mean"].items() <= theirs["mean"].items()
    assert [item["psnr"] for item in ours["items"]] == [item["psnr"] for item in theirs["items"]]


def test_the_results_of_input_pair_too(folders):
    net = folders.options["netG"] | {"in_nc": 3, "out_nc": 3}
    torch.save(build_network(net).state_dict(), folders.folder / "G.pth")
    folders.command("main_test", "--model_path", "G.pth", "--input", "HR", "--output", "HR/restored").ok()
    folders.score("HR/restored", "HR").ok()
    assert [pair["name"] for pair in folders.report["pairs"]] == [f"{name}.png" for name in NAMES]


def test_each_result_meets_its_own_target(folders):
    text = folders.score("SR", "HR").ok().text
    assert "border 0" in text and "Warning" not in text
    scores = {item["name"]: item["psnr"] for item in folders.report["items"]}
    assert scores == {f"{name}.png": decibels(error) for error, name in enumerate(NAMES, 1)}


def test_targets_are_cropped_to_the_scale_and_the_border_is_left_out(folders):
    for number, (name, image) in enumerate(folders.images.items()):
        result = np.full_like(image, 255)
        result[4:36, 4:44] = image[4:36, 4:44] + 2
        folders.put(f"x4/{name}x4.BMP", result[:40, :48] if number else result)
    assert folders.psnr("x4", "HR", "--scale", 4) == [decibels(2)] * 3
    assert max(folders.psnr("x4", "HR", "--scale", 4, "--border", 3)) < 20


@pytest.mark.parametrize(
    ("size", "scale", "cause"),
    [
        ((40, 48), 1, "--scale 4"),
        ((40, 48), 3, "--scale 4"),
        ((32, 40), 4, "border of 4"),
        ((10, 12), 4, "4 times smaller"),
        ((84, 102), 1, "2 times larger"),
        ((51, 42), 1, "turned"),
        ((44, 52), 4, "padding"),
        ((36, 48), 4, "multiple of 12"),
        ((20, 45), 1, "another picture"),
    ],
)
def test_another_size_is_refused_with_its_likely_cause(folders, size, scale, cause):
    folders.put("SR/img10_SR.png", np.zeros((*size, 3), np.uint8))
    folders.score("SR", "HR", "--scale", scale).refused("img10_SR.png", "51x42", cause)


def test_a_scale_in_the_names_recalls_the_flag(folders):
    folders.put("x3/img1x3.png", folders.images["img1"] + 1)
    assert "Give --scale 3" in folders.score("x3", "HR/img1.png").ok().text


def test_a_suffix_that_is_no_usual_one_is_shown(folders):
    folders.put("mine/img1_b.png", folders.images["img1"] + 1)
    assert '"_b"' in folders.score("mine", "HR/img1.png").ok().text


def test_the_rest_is_scored_but_a_missing_result_fails(folders):
    (folders.folder / "SR/img1_SR.png").rename(folders.folder / "SR/other_SR.png")
    assert "other_SR.png" in folders.score("SR", "HR").refused("1 of 3", "img1.png").text
    report = folders.report
    assert (report["missing"], report["without_target"]) == (["img1.png"], ["other_SR.png"])
    assert [item["psnr"] for item in report["items"]] == [decibels(2), decibels(3)]
    (folders.folder / "HR/img1.png").unlink()
    assert "without a target: other_SR.png" in folders.score("SR", "HR").ok().text
    folders.score("SR/other_SR.png", "HR").refused("Nothing", "other_SR.png", "img10.png")
    assert folders.psnr("SR/other_SR.png", "SR/img10_SR.png")[0] < 20


def test_two_results_for_a_target_are_ambiguous(folders):
    folders.put("SR/img1_out.png", folders.images["img1"])
    assert "Ambiguous" in folders.score("SR", "HR").refused("img1.png").text
    assert folders.report["ambiguous"] == [{"target": "img1.png", "results": ["img1_SR.png", "img1_out.png"]}]
    assert folders.psnr("SR", "HR", "--suffix", "_SR")[0] == decibels(1)


def test_a_damaged_file_is_named_and_left_out(folders):
    path = folders.folder / "SR/img10_SR.png"
    path.write_bytes(path.read_bytes()[:300])
    (folders.folder / "HR/img1.png").write_bytes(b"")
    assert "img10_SR.png" in folders.score("SR", "HR").refused("2 of 3").text
    assert folders.report["failed"] == ["img1.png", "img10.png"] and folders.report["mean"]["psnr"] == decibels(3)
    folders.score(path, "HR/img10.png").refused("cannot be read")


def test_folders_that_overlap(folders):
    expected = folders.psnr("SR", "HR")
    text = folders.score("HR", "HR").ok().text
    assert "against itself" in text and "infinite" in text and folders.report["mean"]["psnr"] == "inf"
    for name in ("HR", "SR"):
        shutil.copytree(folders.folder / name, folders.folder / "both", dirs_exist_ok=True)
    assert folders.psnr("both", "both") == expected
    shutil.copytree(folders.folder / "SR", folders.folder / "HR/results")
    assert folders.psnr("HR/results", "HR") == expected


def test_an_identical_result_is_left_out_of_the_mean_with_a_notice(folders):
    folders.put("SR/img1_SR.png", folders.images["img1"])
    assert "infinite for img1.png" in folders.score("SR", "HR").ok().text
    assert folders.report["mean"]["psnr"] == pytest.approx(20 * math.log10(255 / math.sqrt(6)))


def test_grey_and_alpha_among_colour(folders):
    grey = folders.images["img1"][..., :1]
    folders.put("SR/img1_2_SR.png", np.dstack([folders.images["img1_2"] + 3, grey]))
    for result, target in ((grey, grey.repeat(3, 2)), (grey.repeat(3, 2), grey), (grey, grey)):
        folders.put("SR/img1_SR.png", result + 1)
        folders.put("HR/img1.png", target)
        assert folders.psnr("SR", "HR") == [decibels(1), decibels(2), decibels(3)]
        assert all("psnr_y" in item for item in folders.report["items"])
    folders.score("SR/img1_SR.png", "HR/img1.png", "--metrics", "psnr_y").refused("needs", "RGB", "n_channels=3")
    folders.put("SR/img10_SR.png", grey)
    folders.score("SR", "HR").refused("img10_SR.png is grey")
    assert "turned to grey" in folders.score("SR/img10_SR.png", "HR/img10.png").ok().text


def test_deep_files_are_scored_at_their_targets_depth(folders):
    image = folders.images["img1"]
    twelve, sixteen = image.astype(np.uint16) * 16, image.astype(np.uint16) * 257
    overshooting = np.where(image == 0, -0.2, image / 255).astype(np.float32)
    for result, target, data_range, expected in (
        (sixteen + 5, sixteen, "null", decibels(5, 65535)),
        (twelve + 5, twelve, 4095, decibels(5, 4095)),
        (image + 1, sixteen, "null", decibels(1)),
        (sixteen + 300, image, "null", decibels(1)),
        (overshooting, image, "null", "inf"),
        (image.astype(np.float32) + 2, image, 255, decibels(2)),
    ):
        folders.put("E.tif", result)
        folders.put("H.tif", target)
        assert folders.psnr("E.tif", "H.tif", "--set", f"data_range={data_range}") == [expected]
    folders.score("E.tif", "H.tif").refused("E.tif", "data_range")


def test_stacks_are_scored_page_by_page(folders):
    stack = np.random.default_rng(0).integers(0, 200, (5, 20, 24), dtype=np.uint8)
    tifffile.imwrite(folders.folder / "H.tif", stack)
    tifffile.imwrite(folders.folder / "E.tif", stack + np.arange(1, 6, dtype=np.uint8)[:, None, None])
    assert folders.psnr("E.tif", "H.tif") == [decibels(error) for error in range(1, 6)]
    tifffile.imwrite(folders.folder / "E.tif", stack[:2])
    folders.score("E.tif", "H.tif").refused("2 pages", "has 5")


def test_several_folders_give_one_table(folders):
    for name, image in folders.images.items():
        folders.put(f"far/{name}_out.png", image + 9)
    folders.put("few/img1.png", folders.images["img1"] + 1 + np.eye(42, 51, dtype=np.uint8)[..., None])
    folders.write("mine.py", "def gap(a, b):\n    return 255 * (a - b).abs().mean()\ngap.higher_is_better = False\n")
    flags = ("--metrics", "psnr", "mine.py:gap", "--markdown", "t.md", "--csv", "t.csv", "--latex", "t.tex")
    assert "few is not comparable" in folders.score("SR", "far", "few", "HR", *flags).refused("few: 2 of 3").text
    assert [report["weights"] for report in folders.report] == ["SR", "far", "few"]
    rows = (folders.folder / "t.md").read_text(encoding="utf-8").splitlines()[2:5]
    assert rows == ["| SR | **42.94** | **2.00** |", "| far | 29.05 | 9.00 |", "| few † | 47.88 | 1.02 |"]
    folders.score("far", "HR", "--csv", "t.csv").ok()
    assert float((folders.folder / "t.csv").read_text().splitlines()[1].split(",")[1]) == decibels(9)


def test_an_incomplete_mean_is_marked_however_many_folders_share_it(folders):
    def marked(*sources):
        folders.score(*sources, "HR", "--csv", "t.csv")
        return ["†" in line for line in (folders.folder / "t.csv").read_text(encoding="utf-8").splitlines()[1:]]

    for name in ("few", "same", "copy"):
        shutil.copytree(folders.folder / "SR", folders.folder / name)
        (folders.folder / name / "img10_SR.png").unlink()
    folders.put("copy/img10_SR.png", folders.images["img10"])
    assert (marked("few"), marked("few", "same", "SR")) == ([True], [True, True, False])
    assert marked("copy", "SR") == [True, False]
    assert "its psnr leaves out img10.png" in folders.score("copy", "SR", "HR").ok().text


def test_a_folder_with_inputs_results_and_targets_shares_a_table_with_others(folders):
    for name, image in folders.images.items():
        for side, pixels in {"HR": image, "LR": image[::3, ::3], "out": image + 5}.items():
            folders.put(f"all/{name}_x3_{side}.png", pixels)
    assert folders.psnr("all", "all", "--scale", 3, "--suffix", "_out") == [decibels(5)] * 3
    folders.score("all", "SR", "HR", "--scale", 3, "--suffix", "_out").ok()
    assert folders.report[0]["mean"]["psnr"] == decibels(5) and len(folders.report[1]["items"]) == 3


def test_niqe_needs_no_targets(folders):
    image = np.random.default_rng(0).integers(0, 256, (96, 192, 3), dtype=np.uint8)
    folders.put("a/photo_SR.png", image)
    folders.put("b/photo_out.png", image // 2)
    assert "--no_targets" in folders.score("a", "b", "--metrics", "niqe").ok().text
    folders.score("a", "--metrics", "niqe").ok()
    alone = folders.report["mean"]
    assert "not comparable" not in folders.score("a", "b", "--no_targets", "--metrics", "niqe").ok().text
    assert folders.report[0]["mean"] == alone != folders.report[1]["mean"]
    folders.score("a").refused("without targets")
    folders.score("a", "--metrics", "niqe", "ssim").refused("ssim cannot")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--set test.x8=true", "no bearing"),
        ("--set train.total_iter=1", "no bearing"),
        ("--set test.y_rouned=false", "test.y_rounded"),
        ("--set test=1", "section"),
        ("--metrics pnsr", '"psnr"'),
        ("--scale 0", "scale"),
        ("--scale 64", "too small"),
        ("--border 30", "lower --border"),
        ("--csv out.json", "both name"),
    ],
)
def test_bad_options_are_refused(folders, flags, words):
    folders.score("SR", "HR", *flags.split()).refused(words)


def test_the_call_gives_what_the_command_gives(folders):
    results, targets = folders.folder / "SR", folders.folder / "HR"
    folders.score("SR", "HR", "--scale", 3, "--set", "test.y_rounded=false").ok()
    scores = kairkit.score(results, targets, {"test.y_rounded": False}, scale=3)
    assert [scores.mean, scores.items, scores.protocol] == [folders.report[k] for k in ("mean", "items", "protocol")]
    assert scores.weights == results and scores.mean != kairkit.score(results, targets, scale=3).mean

    def gap(a, b):
        return 255 * (a - b).abs().mean()

    (listed,) = kairkit.score([str(results)], targets, metrics=[gap])
    assert listed.mean == {"gap": pytest.approx(2)}
    (results / "img1_SR.png").unlink()
    with pytest.raises(kairkit.InputError, match="allow_missing"):
        kairkit.score(results, targets)
    assert kairkit.score(results, targets, metrics="psnr", allow_missing=True).tables["missing"] == ["img1.png"]
    for wrong in ([], None, 3):
        with pytest.raises(kairkit.InputError, match="results"):
            kairkit.score(wrong, targets)

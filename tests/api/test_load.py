"""A loaded model gives, for what a program holds, what `main_test.py --input` gives for the same file."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import kairkit
from kairkit.media.imageio import read_image, read_picture, write_image
from kairkit.media.video import read_frames
from models.select_model import MODELS
from tests.models import test_clips, test_grounding
from tests.support.contrastive_parts import class_project
from tests.support.harness import ROOT, Project, draw_photos
from tests.support.setups import SETUPS

ENLARGING = {"scale": 2, "netG": {"net_type": "imdn", "nc": 8, "nb": 1}}
ENLARGING |= {f"datasets.{name}.dataset_type": "sr" for name in ("train", "test")}
RESTORERS = {
    "grey": {},
    "colour": {"n_channels": 3, "netG.in_nc": 3, "netG.out_nc": 3},
    "enlarging": {**ENLARGING, "n_channels": 3},
    "plain4": {**SETUPS["plain4"], "scale": 2},
    **{name: SETUPS[name] for name in ("plain2", "gan")},
}


def photo(channels=3, dtype=np.uint8):
    pixels = np.random.default_rng(channels).integers(0, np.iinfo(dtype).max, (15, 18, channels), dtype, endpoint=True)
    return pixels[..., 0] if channels == 1 else pixels


def run_input(project, source, *flags, output="out"):
    weights = project.models() / "best" / "best_G.pth"
    flags = ["--input", source, *(["--output", output] if output else []), *flags]
    return project.command("main_test", "--model_path", weights, *flags).ok().text, weights


@pytest.fixture(scope="module", params=RESTORERS)
def restorer(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    for name in ("train", "test"):
        draw_photos(project.folder / name, 1)
    project.train({**RESTORERS[request.param], "train.total_iter": 2}).ok()
    return project


def test_arrays_and_tensors_keep_their_type_and_get_the_files_pixels(restorer):
    photos = {f"{c}_{t.__name__}.png": photo(c, t) for c in (1, 3, 4) for t in (np.uint8, np.uint16)} | {
        "2.png": photo(2)
    }
    for name, pixels in photos.items():
        write_image(restorer.folder / "in" / name, pixels)
    restore = kairkit.load(run_input(restorer, "in")[1])
    for name, pixels in photos.items():
        expected, before = read_picture(restorer.folder / "out" / name).planes, pixels.copy()
        np.testing.assert_array_equal(restore(np.atleast_3d(pixels)), expected, strict=True)
        tensor = restore(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1))
        np.testing.assert_array_equal(tensor.permute(1, 2, 0).numpy(), expected, strict=True)
        expected = expected[..., 0] if pixels.ndim == 2 else expected
        for given in (pixels, np.asfortranarray(pixels), restorer.folder / "in" / name):
            np.testing.assert_array_equal(restore(given), expected, strict=True)
        white = np.iinfo(pixels.dtype).max
        if pixels.ndim == 2 or pixels.shape[2] == 3:  # alpha is resized in its own type
            levels = np.rint(restore(pixels.astype(np.float32) / white) * np.float32(white))
            np.testing.assert_array_equal(levels, expected.astype(np.float32), strict=True)
        assert np.array_equal(pixels, before)


def test_pil_images_are_turned_and_converted_as_their_files_are(restorer):
    folder, exif = restorer.folder / "pil", Image.Exif()
    folder.mkdir()
    exif[0x0112] = 6
    for mode in ("1", "L", "LA", "RGB", "RGBA", "P"):
        Image.fromarray(photo(4)).convert(mode).save(folder / f"{mode}.png", exif=exif)
    Image.fromarray(photo(1, np.uint16)).save(folder / "deep.png")
    Image.fromarray(photo()).convert("CMYK").save(folder / "ink.tif", exif=exif)
    restore = kairkit.load(run_input(restorer, "pil")[1])
    for path in folder.iterdir():
        with Image.open(path) as given, Image.open(restorer.folder / "out" / f"{path.stem}.png") as expected:
            result = restore(given)
            assert (result.mode, result.size, result.tobytes()) == (expected.mode, expected.size, expected.tobytes())


def test_changes_act_as_the_flags_do(restorer):
    write_image(restorer.folder / "a.png", photo())
    weights = run_input(restorer, "a.png", "--x8", "--tile", 8)[1]
    result = kairkit.load(weights, changes={"test.x8": True, "test.tile": 8})(photo())
    assert np.array_equal(result, read_image(restorer.folder / "out" / "a.png"))
    assert not np.array_equal(result, kairkit.load(weights)(photo()))


@pytest.fixture
def restore(project):
    return kairkit.load(kairkit.train("opt.json", {"train.total_iter": 1}).weights)


def test_floats_of_any_width_and_batches_come_back_alike(restore):
    for dtype in (np.float16, np.float64, ">f4"):
        assert restore((photo() / 255).astype(dtype)).dtype == dtype
    assert np.array_equal(restore(photo(1, np.uint16).astype(">u2")), restore(photo(1, np.uint16)))
    assert restore(Image.fromarray(np.float32(photo(1) / 255))).mode == "F"
    assert restore(np.random.normal(0, 75 / 255, (200, 200))).shape == (200, 200)  # noise on black is no wrong scale
    batch = (1.5 * torch.rand(2, 3, 6, 7) - 0.25).bfloat16().requires_grad_()
    result = restore(batch)
    assert result.dtype == torch.bfloat16 and not result.requires_grad and 0 <= result.min() <= result.max() <= 1
    assert torch.equal(result[1], restore(batch[1])) and restore(batch[0, 0]).shape == (6, 7)


def test_threads_may_share_a_model(restore):
    photos = [np.roll(photo(), shift, axis=0) for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(restore, photos)), list(map(restore, photos)))


def test_what_is_no_image_is_named(restore):
    for given, message in [
        (photo().astype(np.float32), "go from 0 to 25"),
        (photo().astype(np.int64), "int64"),
        (np.tile(np.linspace(-1, 1, 32), (9, 1)), "Undo any normalising"),
        (photo() > 0, "bool"),
        (photo() * np.nan, "NaN"),
        (photo().transpose(2, 0, 1), r"H x W x C.*\(3, 15, 18\)"),
        (torch.from_numpy(photo()), r"C x H x W.*\(15, 18, 3\)"),
        (photo()[:0], "shape"),
        (photo()[None], "shape"),
        (torch.zeros(0, 3, 4, 4), "shape"),
        (Image.new("L", (0, 0)), "shape"),
        (Image.new("I", (4, 4)), "int32"),
        ([[0.5]], "not a list"),
        (None, "not a NoneType"),
        ("absent.png", "Cannot read absent.png"),
    ]:
        with pytest.raises(kairkit.InputError, match=message):
            restore(given)
    with pytest.raises(kairkit.InputError, match="takes no query"):
        restore(photo(), "a dog")


def test_foreign_weights_load_and_ask_for_what_they_lack(project):
    project.train(SETUPS["plain2"] | {"netG.nb": 4}).ok()
    torch.save(dict(project.load("8_G.pth")), "foreign.pth")
    with pytest.raises(kairkit.InputError, match=re.escape('changes={"test.sigma": 25}')):
        kairkit.load("foreign.pth")(photo())
    ours, foreign = (
        kairkit.load(path, changes={"test.sigma": 9}) for path in (project.models() / "8_G.pth", "foreign.pth")
    )
    assert np.array_equal(ours(photo()), foreign(photo()))


def test_a_task_of_ones_own_runs_unless_it_has_its_own_way_with_files(project):
    opt = ROOT / "examples" / "colorize.json"
    changes = {"datasets.train.dataroot_H": "train", "datasets.test": None, "netG.nb": 3, "train.total_iter": 1}
    kairkit.train(opt, changes)
    project.test(changes, "--input", "test", "--output", "out", opt=opt).ok()
    model = kairkit.load(options=opt, changes=changes)
    assert np.array_equal(model("test/0.png"), read_image("out/0.png")) and model(photo(1)).shape == (15, 18, 3)

    own = type("Own", (type(model.task),), {"predict": lambda self, request: 0})
    with pytest.raises(kairkit.InputError, match="Own has its own predict"):
        kairkit.load(model.weights, opt, {"model": own, "netG.nb": 3})(photo())


@pytest.mark.parametrize("name", MODELS.entries)
def test_a_built_in_task_serves_files_and_memory_alike(name):
    for kind in MODELS.resolve(name).__mro__:
        assert ("predict" in vars(kind)) == ("in_memory_predictor" in vars(kind)), kind


def assert_is_row(label, row):
    assert (label.name, label.probability) == (row["class"], pytest.approx(float(row["probability"]), abs=1e-5))
    assert list(label.probabilities) == [row[key] for key in ("class", "class_2", "class_3")]
    assert sum(label.probabilities.values()) == pytest.approx(1)


def test_a_classifier_gives_labels(tmp_path):
    project = class_project(tmp_path, "linear")
    project.train().ok()
    classify = kairkit.load(run_input(project, "test")[1])
    for row in csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines()):
        pixels = read_image(tmp_path / "test" / row["file"])
        (of_batch,) = classify(torch.from_numpy(pixels).permute(2, 0, 1)[None])
        for label in (classify(pixels), classify(Image.fromarray(pixels).convert("RGBA")), of_batch):
            assert_is_row(label, row)
        assert classify(pixels / 255).probability == pytest.approx(label.probability, abs=0.01)


@pytest.mark.parametrize("task", ["moco", "simclr"])
def test_an_encoder_gives_features(tmp_path, task):
    project = class_project(tmp_path, task)
    project.train().ok()
    encode = kairkit.load(run_input(project, "test/a")[1])
    with np.load(tmp_path / "out" / "features.npz") as written:
        photos = np.stack([read_image(tmp_path / "test" / "a" / name) for name in written["files"]])
        np.testing.assert_allclose(encode(photos[1]), written["features"][1], atol=1e-6)
        batch = torch.from_numpy(photos).permute(0, 3, 1, 2)
        torch.testing.assert_close(encode(batch), torch.from_numpy(written["features"]))


def test_a_burst_gives_one_picture(tmp_path):
    project = class_project(tmp_path, "burst")
    project.train().ok()
    denoise = kairkit.load(run_input(project, "test/a")[1])
    frames, expected = (
        [read_image(tmp_path / "test" / "a" / f"{n}.png") for n in range(3)],
        read_image(tmp_path / "out" / "a.png"),
    )
    for burst in (frames, np.stack(frames), list(map(Image.fromarray, frames))):
        assert np.array_equal(denoise(burst), expected)
    batch = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)[None]
    assert np.array_equal(denoise(batch)[0].permute(1, 2, 0), expected)
    for wrong, message in (
        (frames[0], "several frames"),
        ([], "several frames"),
        ([frames[0], photo()], "frame 1 measures"),
    ):
        with pytest.raises(kairkit.InputError, match=message):
            denoise(wrong)


def test_a_clip_gives_a_label(tmp_path):
    project = test_clips.make_project(tmp_path)
    project.train({"datasets.train.frame_step": 2, "datasets.train.segments": 3}).ok()
    classify = kairkit.load(run_input(project, "test")[1])
    for row in csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines()):
        video = tmp_path / "test" / row["file"]
        assert_is_row(classify(video), row)
        assert_is_row(classify(np.stack(list(read_frames(str(video))))), row)


def test_grounding_gives_a_box(tmp_path):
    project = test_grounding.make_project(tmp_path)
    project.train(test_grounding.ROWS).ok()
    text, weights = run_input(project, "images/0.png", "--query", "the red box")
    find, pixels = kairkit.load(weights), read_image(tmp_path / "images" / "0.png")
    box = find(pixels, "the red box")
    assert f"{list(box[:4])}, score {box.score:.3f}" in text and box != find(pixels, query="the blue box")
    assert find(pixels / 255, "the red box") == pytest.approx(box, abs=0.2)
    with pytest.raises(kairkit.InputError, match='query="the left dog"'):
        find(pixels)

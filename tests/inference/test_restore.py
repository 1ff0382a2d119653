"""Restoring photos keeps what they had, and loses no file."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from kairkit.core.errors import InputError
from kairkit.inference.photo_files import restore_files
from kairkit.media.imageio import read_image, read_picture, write_image

DEEP = np.random.default_rng(0).integers(0, 65536, (300, 7, 4), dtype=np.uint16)
RGBA = (DEEP >> 8).astype(np.uint8)
RGB = RGBA[..., :3]


def invert(L):
    return 1 - L


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("channels", [1, 3, None])
def test_results_keep_subfolders_colour_bits_and_alpha(tmp_path, channels):
    photos = {"grey": RGBA[..., :1], "grey alpha": RGBA[..., :2], "é/rgba": RGBA, "é/deep/v1.2": DEEP}
    for name, planes in photos.items():
        write_image(tmp_path / "in" / f"{name}.png", planes)

    def restore(L):
        assert channels in (None, L.shape[1])
        return invert(L)

    assert restore_files(restore, tmp_path / "in", tmp_path / "out", channels=channels) == 0
    for name in photos:
        before, after = (read_picture(tmp_path / folder / f"{name}.png") for folder in ("in", "out"))
        assert np.array_equal(after.pixels, ~before.pixels)
        assert np.array_equal(after.alpha, before.alpha)


def test_alpha_is_enlarged_and_the_colour_profile_kept(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    planes = RGBA.copy()
    planes[:150, :, 3], planes[150:, :, 3] = 0, 255
    Image.fromarray(planes).save(tmp_path / "a.tif", icc_profile=profile)
    restore_files(torch.nn.Upsample(scale_factor=2), tmp_path / "a.tif", tmp_path / "out", channels=3)
    result = read_picture(tmp_path / "out" / "a.png")
    assert np.array_equal(result.pixels[::2, ::2], RGB)
    assert np.array_equal(result.alpha > 127, planes[..., 3:].repeat(2, 0).repeat(2, 1) > 127)
    assert result.icc_profile == profile


def test_a_colouring_model_is_given_the_grey_of_a_colour_photo(tmp_path):
    write_image(tmp_path / "a.png", RGB)
    restore_files(lambda L: L.repeat(1, 3, 1, 1), tmp_path / "a.png", tmp_path / "out", channels=1)
    assert np.array_equal(read_image(tmp_path / "out" / "a.png", None), read_image(tmp_path / "a.png", 1).repeat(3, 2))


def test_only_earlier_results_are_replaced(tmp_path):
    for name, planes in [("a.bmp", RGB[:5]), ("a.png", RGB[:6]), ("b.png", RGB[:7]), ("out/b.png", RGB[:8])]:
        write_image(tmp_path / name, planes)
    for restore in (torch.clone, invert):
        assert restore_files(restore, tmp_path, tmp_path / "out", channels=3) == 0
        assert files_under(tmp_path / "out") == ["a.png", "a_bmp.png", "b.png", "b_restored.png"]
    for name, planes in [("a_bmp", ~RGB[:5]), ("a", ~RGB[:6]), ("b_restored", ~RGB[:7]), ("b", RGB[:8])]:
        assert np.array_equal(read_image(tmp_path / "out" / f"{name}.png"), planes)


def test_an_input_is_never_replaced_even_if_it_is_a_result(tmp_path):
    write_image(tmp_path / "a.png", RGB)
    out = tmp_path / "out"
    restore_files(invert, tmp_path / "a.png", out, channels=3)
    restore_files(invert, out / "a.png", out, channels=3)
    assert np.array_equal(read_image(out / "a.png"), ~RGB)
    assert np.array_equal(read_image(out / "a_restored.png"), RGB)
    for output, message in [(out, "is the input folder"), (tmp_path / "a.png", "is a file")]:
        with pytest.raises(InputError, match=message):
            restore_files(invert, out, output, channels=3)


def test_bad_files_are_named_and_the_rest_restored(tmp_path, caplog):
    for name, planes in [("black.png", RGB * 0), ("blocked/a.png", RGB | 1), ("good.png", RGB | 1)]:
        write_image(tmp_path / "in" / name, planes)
    (tmp_path / "in" / "cut.png").write_bytes((tmp_path / "in" / "good.png").read_bytes()[:200])
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "blocked").touch()
    assert restore_files(torch.log, tmp_path / "in", tmp_path / "out", channels=3) == 3
    assert files_under(tmp_path / "out") == ["blocked", "good.png"]
    for words in ("black.png. The model gave NaN or infinite", "cut.png: it is cut off", "Cannot write"):
        assert words in caplog.text

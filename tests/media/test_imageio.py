"""Each ordinary kind of image file and folder gives the result of a clean one, or a message that names it."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from kairkit.core.errors import InputError, RunError
from kairkit.media.imageio import image_size, read_image, read_picture, write_image
from kairkit.media.listing import list_images
from tests.support.science import png_file

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)
GREY, ALPHA = RGB[..., :1], RGB[::-1, :, 1:2]
DEEP = np.random.default_rng(1).integers(0, 65536, (24, 40, 4), dtype=np.uint16)


def orientation(value):
    exif = Image.Exif()
    exif[274] = value
    return exif


@pytest.mark.parametrize("name", ["a.png", "b.PNG", "c.tif", "d.TIFF", "e.Bmp", "f.ppm", "g.webp", "照片 é [1].png"])
def test_lossless_formats_agree(tmp_path, name):
    write_image(tmp_path / name, RGB)
    assert np.array_equal(np.asarray(Image.open(tmp_path / name)), RGB)
    assert np.array_equal(read_image(tmp_path / name), RGB)
    assert np.abs(read_image(tmp_path / name, 1)[..., 0] - RGB @ [0.299, 0.587, 0.114]).max() < 0.51
    assert image_size(tmp_path / name) == (24, 40)
    assert list_images(tmp_path) == [str(tmp_path / name)]


def test_the_content_decides_the_format(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png", "JPEG")
    assert np.array_equal(read_image(tmp_path / "a.png"), np.asarray(Image.open(tmp_path / "a.png")))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("planes", [DEEP[..., :1], DEEP[..., :3], DEEP, GREY, np.dstack([RGB, ALPHA])])
def test_bits_and_alpha_survive(tmp_path, suffix, planes):
    write_image(tmp_path / f"a{suffix}", planes)
    picture = read_picture(tmp_path / f"a{suffix}")
    assert picture.pixels.dtype == planes.dtype
    assert picture.pixels.flags.writeable
    assert np.array_equal(picture.pixels, planes[..., :3])
    assert np.array_equal(picture.alpha, planes[..., 3:]) if planes.shape[2] == 4 else picture.alpha is None


def test_grey_with_alpha_stays_grey(tmp_path):
    write_image(tmp_path / "8.png", np.dstack([GREY, ALPHA]))
    rows = [row.astype(">u2").tobytes() for row in DEEP[..., :2]]
    (tmp_path / "16.png").write_bytes(png_file(40, 16, 4, rows))
    for name, grey, alpha in [("8.png", GREY, ALPHA), ("16.png", DEEP[..., :1], DEEP[..., 1:2])]:
        assert np.array_equal(read_image(tmp_path / name, None), grey)
        assert np.array_equal(read_image(tmp_path / name, 3), grey.repeat(3, axis=2))
        assert np.array_equal(read_picture(tmp_path / name).alpha, alpha)


@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
@pytest.mark.parametrize("white", [1023, 65535])
def test_deep_netpbm_is_scaled_by_its_white(tmp_path, magic, channels, white):
    values = DEEP[..., :channels] & white
    (tmp_path / "a.ppm").write_bytes(b"%s 40 24 %d\n" % (magic, white) + values.astype(">u2").tobytes())
    assert np.abs(read_image(tmp_path / "a.ppm", None) - values / white * 65535).max() < 0.51


def test_deep_tiffs_follow_their_header(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, ~DEEP[..., 0], photometric="miniswhite")
    assert np.array_equal(read_image(path, None), DEEP[..., :1])
    tifffile.imwrite(path, DEEP, photometric="rgb", extrasamples=["unspecified"])
    assert read_picture(path).alpha is None
    third = np.dstack([DEEP[..., :3] // 3, np.full_like(DEEP[..., 0], 65535 // 3)])
    tifffile.imwrite(path, third, photometric="rgb", extrasamples=["assocalpha"])
    assert np.array_equal(read_image(path), DEEP[..., :3] // 3 * 3)
    tifffile.imwrite(path, DEEP[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert np.array_equal(read_image(path), DEEP[..., :3])


def test_palettes_bilevel_and_cmyk(tmp_path):
    palette = Image.fromarray(RGB).quantize(16)
    palette.save(tmp_path / "palette.png", transparency=3)
    picture = read_picture(tmp_path / "palette.png")
    assert np.array_equal(picture.pixels, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)])
    assert np.array_equal(picture.alpha[..., 0] == 0, np.asarray(palette) == 3)

    Image.fromarray(GREY[..., 0]).convert("P").save(tmp_path / "greys.png")
    assert np.array_equal(read_image(tmp_path / "greys.png", None), GREY)
    Image.fromarray(GREY[..., 0] > 127).save(tmp_path / "bilevel.png")
    assert np.array_equal(read_image(tmp_path / "bilevel.png", None), (GREY > 127) * 255)
    for name, tolerance in [("cmyk.tif", 0), ("cmyk.jpg", 3)]:
        Image.fromarray(RGB).convert("CMYK").save(tmp_path / name, **({"quality": 100} if tolerance else {}))
        assert np.abs(read_image(tmp_path / name).astype(int) - RGB).max() <= tolerance


@pytest.mark.parametrize("value", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_orientation_is_applied(tmp_path, suffix, value):
    Image.fromarray(RGB).save(tmp_path / f"plain{suffix}")
    Image.fromarray(RGB).save(tmp_path / f"turned{suffix}", exif=orientation(value))
    upright = Image.fromarray(read_image(tmp_path / f"plain{suffix}"))
    upright.info["exif"] = orientation(value).tobytes()
    expected = np.asarray(ImageOps.exif_transpose(upright))
    assert np.array_equal(read_image(tmp_path / f"turned{suffix}"), expected)
    assert image_size(tmp_path / f"turned{suffix}") == expected.shape[:2]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_orientation_is_applied_once_to_16_bits(tmp_path, suffix):
    Image.fromarray(DEEP[..., 0]).save(tmp_path / f"a{suffix}", exif=orientation(6))
    assert np.array_equal(read_image(tmp_path / f"a{suffix}", 1), np.rot90(DEEP[..., :1], -1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("share", [0, 0.01, 0.6, 0.9])
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tif", "a.bmp", "deep.png", "deep.tif"])
def test_a_cut_off_file_is_named(tmp_path, name, share):
    path = tmp_path / name
    write_image(path, DEEP if "deep" in name else RGB)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(InputError, match=f"{name}.*(damaged|empty)"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_an_unfinished_download_of_full_length_is_named(tmp_path, name):
    write_image(tmp_path / name, RGB)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[:-300] + bytes(300))
    with pytest.raises(InputError, match=f"{name}.*cut off"):
        read_image(tmp_path / name)


def test_the_end_of_a_thumbnail_is_not_the_end_of_the_jpeg(tmp_path):
    exif = orientation(6)
    exif[37500] = b"\xff\xd8 a maker's preview \xff\xd9"
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    os.truncate(tmp_path / "a.jpg", (tmp_path / "a.jpg").stat().st_size - 100)
    with pytest.raises(InputError, match="no end marker"):
        read_image(tmp_path / "a.jpg")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: No such file"):
        read_image(tmp_path / "gone.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_judged_from_the_header(tmp_path):
    (tmp_path / "phone.png").write_bytes(png_file(16320, 8, 2, [], height=12240))
    assert image_size(tmp_path / "phone.png") == (12240, 16320)
    for side in (25_000, 1_000_000):
        (tmp_path / "huge.png").write_bytes(png_file(side, 8, 2, [], height=side))
        with pytest.raises(InputError, match=r"huge\.png is too large.*500,000,000"):
            read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("a.jpg", DEEP[..., :3], "16 bits"),
        ("a.jpg", np.dstack([RGB, ALPHA]), "alpha"),
        ("a.txt", RGB, "end its name"),
        ("a.png", RGB / 255, "float64"),
    ],
)
def test_a_write_that_would_lose_something_is_refused(tmp_path, name, array, message):
    with pytest.raises(InputError, match=message):
        write_image(tmp_path / name, array)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="Cannot write"):
        write_image(tmp_path / "file" / "a.png", RGB)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [str(root / name) for name in names]


def test_listing_order_and_litter(tmp_path, caplog):
    root = tmp_path / ".hidden parent" / "set [1]"
    images = touch(root, "1.tif", "10.JPEG", "2.tif", "sub/a.png")
    touch(root, "._1.tif", ".cache/a.png", "__MACOSX/a.png", "@eaDir/a.jpg", "Thumbs.db", "notes.txt", "phone.HEIC")
    touch(root / "runs" / "first", "train.log", "models/run.json", "options/opt.json", "images/a/a_5000.png")
    assert list_images(root) == images
    assert "phone.HEIC" in caplog.text
    assert list_images([root / "sub", images[0]]) == [images[3], images[0]]


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_linked_folders_are_followed_once(tmp_path):
    touch(tmp_path, "set/real/a.png", "elsewhere/b.png", "unrelated/c.png")
    for link, target in [("alias", "set/real"), ("linked", "elsewhere"), ("real/loop", "set"), ("up", ".")]:
        (tmp_path / "set" / link).symlink_to(tmp_path / target)
    assert list_images(tmp_path / "set") == [str(tmp_path / "set" / name) for name in ("linked/b.png", "real/a.png")]


def test_missing_and_empty_folders_are_explained(tmp_path):
    touch(tmp_path, "trainH/a.mat", "trainH/b.mat")
    with pytest.raises(InputError, match=r"trainh2.*Did you mean .*trainH"):
        list_images(tmp_path / "trainh2")
    with pytest.raises(InputError, match=r"trainH.*holds only: 2 \.mat"):
        list_images(tmp_path / "trainH")

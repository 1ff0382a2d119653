"""Round trips over generated types and layouts, and the files that cannot make one."""

import io
import os

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, features

from kairkit.core.errors import InputError
from kairkit.media.imageio import image_size, open_image, read_image, read_picture, write_image
from kairkit.media.listing import list_images, list_pages
from tests.support.science import TYPES, numbers, png_file

SEEDED = settings(max_examples=120, deadline=None, derandomize=True, database=None)
RGB = numbers((20, 24, 3), "uint8")


def pages_in(path, channels=None):
    with open_image(path, channels) as image:
        return np.stack([image.read(page).planes for page in range(image.n_pages)])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("formats"), iter(range(10**6))
    return lambda suffix: folder / f"{next(count)}{suffix}"


@SEEDED
@given(
    dtype=st.sampled_from(TYPES),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40), st.integers(1, 7)),
    planar=st.booleans(),
    layout=st.fixed_dictionaries(
        {
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "compression": st.sampled_from([None, "zlib", "lzma"]),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
    described=st.booleans(),
)
def test_any_tiff_gives_its_values(scratch, dtype, shape, planar, layout, described):
    pages, path = numbers(shape, dtype), scratch(".tif")
    stored = pages[..., 0] if shape[3] == 1 else np.moveaxis(pages, 3, 1) if planar else pages
    layout = layout | {"planarconfig": None if shape[3] == 1 else "separate" if planar else "contig"}
    axes = "ZYX" if shape[3] == 1 else "ZSYX" if planar else "ZYXS"
    with tifffile.TiffWriter(path, byteorder=layout.pop("byteorder"), bigtiff=layout.pop("bigtiff")) as writer:
        for part in [stored] if described else stored:
            writer.write(part, photometric="minisblack", metadata={"axes": axes} if described else None, **layout)
    found = pages_in(path)
    assert found.dtype == dtype and np.array_equal(found, pages) and image_size(path, None) == shape[1:3]


@SEEDED
@given(
    dtype=st.sampled_from(TYPES),
    order=st.sampled_from("CF"),
    swapped=st.booleans(),
    pages=st.sampled_from([(), (1,), (5,), (2, 5)]),
    bands=st.sampled_from([1, 2, 3, 4, 6, 31]),
    bands_first=st.booleans(),
)
def test_any_array_gives_its_values(scratch, dtype, order, swapped, pages, bands, bands_first):
    values, path = numbers((*pages, 20, 24, bands), dtype), scratch(".npy")
    stored = np.moveaxis(values, -1, -3) if bands_first else values
    np.save(path, stored.astype(stored.dtype.newbyteorder("S" if swapped else "="), order=order))
    found = pages_in(path, bands)
    assert found.dtype == dtype and np.array_equal(found, values.reshape(-1, 20, 24, bands))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_what_is_written_is_read_by_us_and_by_others(tmp_path, suffix, dtype, channels):
    planes, path = numbers((9, 11, channels), dtype), tmp_path / f"a{suffix}"
    write_image(path, planes)
    picture = read_picture(path)
    assert np.array_equal(picture.planes, planes) and (picture.alpha is not None) == (channels % 2 == 0)
    if suffix == ".tif":
        assert np.array_equal(np.atleast_3d(tifffile.imread(path)), planes)
    else:
        assert path.read_bytes()[24:26] == bytes([8 * planes.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[channels]])


@pytest.mark.parametrize(
    ("writing", "channels", "as_pages"),
    [
        ({"imagej": True, "metadata": {"axes": "TCYX"}}, 2, lambda a: np.moveaxis(a, 1, 3)),
        ({"imagej": True, "metadata": {"axes": "TCYX"}}, 1, lambda a: a.reshape(-1, 20, 24, 1)),
        ({"imagej": True, "truncate": True, "metadata": {"axes": "ZCYX"}}, 2, lambda a: np.moveaxis(a, 1, 3)),
        ({"ome": True, "metadata": {"axes": "CZYX"}}, 5, lambda a: np.moveaxis(a, 0, 3)),
        ({"ome": True, "compression": "zlib", "metadata": {"axes": "CZYX"}}, 5, lambda a: np.moveaxis(a, 0, 3)),
        ({"ome": True, "metadata": {"axes": "TZYX"}}, 2, lambda a: a.reshape(-1, 20, 24, 1)),
        ({"volumetric": True, "tile": (2, 16, 16)}, 1, lambda a: a.reshape(-1, 20, 24, 1)),
    ],
)
def test_axes_tell_channels_from_pages(tmp_path, writing, channels, as_pages):
    stack = numbers((5, 2, 20, 24), "uint16")
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack", **writing)
    assert np.array_equal(pages_in(tmp_path / "a.tif", channels), as_pages(stack))


def test_bands_that_were_saved_without_a_word_are_found(tmp_path):
    bands = numbers((20, 24, 6), "float32")
    tifffile.imwrite(tmp_path / "last.tif", bands)  # as 20 pages of 24 x 6
    tifffile.imwrite(tmp_path / "first.tif", np.moveaxis(bands, 2, 0))
    for name in ("last.tif", "first.tif"):
        assert np.array_equal(read_image(tmp_path / name, 6), bands)
        assert np.array_equal(np.dstack([read_image(page, 1) for page in list_pages(tmp_path / name, 1)]), bands)
    with pytest.raises(InputError, match=r"last\.tif has 6 bands, but n_channels is 3"):
        read_image(tmp_path / "last.tif")


def test_a_fourth_band_is_used_or_announced(tmp_path, caplog):
    bands = numbers((20, 24, 4), "uint16")
    for kind, words in [("unspecified", "after red, green and blue are left out"), ("unassalpha", "marked as alpha")]:
        tifffile.imwrite(path := tmp_path / f"{kind}.tif", bands, photometric="rgb", extrasamples=[kind])
        assert np.array_equal(read_image(list_pages(path, 4)[0], 4), bands) and words not in caplog.text
        assert np.array_equal(read_image(list_pages(path, 3)[0], 3), bands[..., :3]) and words in caplog.text


@pytest.mark.parametrize(
    ("shape", "writing", "words"),
    [
        ((3, 20, 24), {"photometric": "rgb", "planarconfig": "separate"}, "If they are pages"),
        ((40, 48, 31), {}, "40 pages of height 48 and width 31"),
        ((20, 20, 200), {}, "20 pages of height 20 and width 200"),
        ((40, 48, 31), {"metadata": {"axes": "YXC"}}, None),
        ((50, 20, 24), {}, None),
    ],
)
def test_a_reading_that_may_not_be_meant_is_announced(tmp_path, caplog, shape, writing, words):
    tifffile.imwrite(tmp_path / "a.tif", numbers(shape, "uint16"), **writing)
    list_pages(tmp_path, 1)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [words in warning for warning in warnings] == [True] * bool(words)


def test_pages_of_other_sizes_keep_their_order_and_previews_are_none(tmp_path):
    pages = [numbers(size, "uint8", seed) for seed, size in enumerate([(32, 32), (16, 16), (32, 32)])]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for page in pages:
            writer.write(page, metadata=None)
            writer.write(page[::4, ::4], metadata=None, subfiletype=1)
    listed = list_pages(tmp_path, 1)
    assert [os.path.basename(page) for page in listed] == ["a#1.tif", "a#2.tif", "a#3.tif"]
    assert all(np.array_equal(read_image(page, 1)[..., 0], wanted) for page, wanted in zip(listed, pages))


def test_an_ome_file_gives_its_own_pages_and_opens_no_other(tmp_path):
    ome = tifffile.OmeXml()
    ome.addimage("uint8", (4, 20, 24), (4, 1, 1, 20, 24, 1), axes="ZYX")
    parts = '<TiffData FirstZ="0" PlaneCount="2"/><TiffData FirstZ="2" PlaneCount="2"><UUID FileName="b.tif">b</UUID>'
    text = ome.tostring().replace('<TiffData IFD="0" PlaneCount="4"/>', f"{parts}</TiffData>")
    assert "b.tif" in text
    stack = numbers((2, 20, 24), "uint8")
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, stack, description=text, metadata=None)
    assert np.array_equal(pages_in(tmp_path / "a.tif")[..., 0], stack)


@pytest.mark.parametrize(("dtype", "channels"), [(t, c) for t in ("uint8", "uint16", "float32") for c in (1, 3)])
def test_lzw_needs_no_extra_for_grey_and_colour(tmp_path, dtype, channels):
    pages = numbers((3, 20, 24, channels), dtype)
    assert cv2.imwritemulti(str(tmp_path / "a.tif"), list(pages[..., ::-1]), [cv2.IMWRITE_TIFF_COMPRESSION, 5])
    if tifffile.TiffFile(tmp_path / "a.tif").pages[0].compression != tifffile.COMPRESSION.LZW:
        pytest.skip(f"this OpenCV does not compress {dtype}")
    assert np.array_equal(pages_in(tmp_path / "a.tif"), pages)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "jpeg", "tiff_adobe_deflate"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK"])
def test_pillows_compressions_are_read_as_pillow_reads_them(tmp_path, compression, mode):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", compression=compression, exif=exif)
    with Image.open(io.BytesIO((tmp_path / "a.tif").read_bytes())) as image:
        wanted = np.atleast_3d(np.asarray(image.convert(mode.replace("CMYK", "RGB"))))
    assert wanted.shape[:2] == (24, 20) and np.array_equal(read_picture(tmp_path / "a.tif").planes, wanted)


@pytest.mark.parametrize(("photometric", "samples"), [("minisblack", 2), ("rgb", 4)])
def test_compressed_planes_keep_their_alpha(tmp_path, photometric, samples):
    planes = numbers((samples, 20, 24), "uint8")
    packed = np.insert(planes, 0, 23, axis=2)  # in PackBits, each row is one run of 24 literal bytes
    layout = {"photometric": photometric, "planarconfig": "separate", "extrasamples": ["unassalpha"], "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", packed, **layout)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(24)
        tiff.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.PACKBITS)
    assert np.array_equal(read_picture(tmp_path / "a.tif").planes, planes.transpose(1, 2, 0))


@pytest.mark.parametrize("suffix", [".tga", ".jp2", ".j2k", ".dds", ".pnm", ".pcx", ".sgi", ".avif"])
def test_pillows_other_formats_are_listed_and_read(tmp_path, suffix):
    if suffix == ".avif" and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    Image.fromarray(RGB).save(path := tmp_path / f"a{suffix}")
    assert list_images(tmp_path) == [str(path)]
    assert np.array_equal(read_image(path), np.asarray(Image.open(path)) if suffix == ".avif" else RGB)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_2000_keeps_16_bits(tmp_path, channels):
    planes = numbers((64, 64, channels), "uint16")
    cv2.imwrite(str(tmp_path / "a.jp2"), planes[..., ::-1], [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])
    assert np.array_equal(read_image(tmp_path / "a.jp2", None), planes)


def test_avif_keeps_10_bits(tmp_path):
    if ".avif" not in Image.registered_extensions() or not features.check("avif") or not cv2.haveImageWriter(".avif"):
        pytest.skip("Pillow or OpenCV has no AVIF")
    ramp = np.linspace(0, 1023, 64 * 64).astype(np.uint16).reshape(64, 64, 1).repeat(3, axis=2)
    cv2.imwrite(str(tmp_path / "a.avif"), ramp, [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 100])
    assert np.abs(read_image(tmp_path / "a.avif") / 65535 - ramp / 1023).max() < 0.5 / 1023


@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_transparent_colour_becomes_alpha(tmp_path, depth, channels):
    white = 2**depth - 1
    levels = np.random.default_rng(0).integers(white - 1, white + 1, (8, 8, channels))
    bits = (levels[..., None] >> np.arange(depth)[::-1] & 1).reshape(8, -1)
    key = np.full(channels, white - 1, ">u2").tobytes()
    (tmp_path / "a.png").write_bytes(png_file(8, depth, channels - 1, np.packbits(bits, axis=1), tRNS=key))
    picture = read_picture(tmp_path / "a.png")
    assert np.array_equal(picture.pixels, levels * (max(white, 255) // white))
    assert np.array_equal(picture.alpha[..., 0], (levels == white).any(axis=2) * max(white, 255))


class TestRange:
    def test_floats_within_one_need_none(self, tmp_path):
        write_image(tmp_path / "a.tif", values := numbers((5, 6, 1), "float64"))
        assert np.array_equal(read_image(tmp_path / "a.tif", 1), values.astype(np.float32))

    @pytest.mark.parametrize("dtype", ["float32", "int16", "int32"])
    def test_others_are_told_their_span_and_the_key(self, tmp_path, dtype):
        write_image(tmp_path / "a.tif", np.array([[-1000, 0, 3000]], dtype))
        with pytest.raises(InputError, match=r"a\.tif holds .* from -1000 to 3000.*data_range"):
            read_image(tmp_path / "a.tif", 1)
        assert read_image(tmp_path / "a.tif", 1, [-1000, 3000]).ravel().tolist() == [0, 0.25, 1]

    def test_a_range_that_is_far_off_is_refused_and_8_bits_ignore_it(self, tmp_path):
        write_image(tmp_path / "a.png", np.array([[0, 60000]], np.uint16))
        with pytest.raises(InputError, match="0 to 60000, far beyond the data_range of 0 to 4095"):
            read_image(tmp_path / "a.png", 1, 4095)
        write_image(tmp_path / "a.png", RGB)
        assert np.array_equal(read_image(tmp_path / "a.png", 3, 4095), RGB)

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_nan_is_named_with_its_page(self, tmp_path, value):
        (stack := numbers((5, 20, 24), "float32"))[3, 2, 2] = value
        np.save(tmp_path / "a.npy", stack)
        with pytest.raises(InputError, match=r"page 4 of .*a\.npy holds NaN or infinity in 1 of"):
            pages_in(tmp_path / "a.npy")


class TestFaults:
    @pytest.mark.parametrize("share", [0.2, 0.6, 0.9])
    @pytest.mark.parametrize("kind", ["imagej", "ome", "shaped", "plain", "zlib", "opencv", "npy"])
    def test_a_cut_off_stack_is_not_taken_for_a_shorter_one(self, tmp_path, kind, share):
        stack, path = numbers((8, 40, 48), "uint16"), tmp_path / ("a.npy" if kind == "npy" else "a.tif")
        if kind == "npy":
            np.save(path, stack)
        elif kind == "opencv":
            cv2.imwritemulti(str(path), list(stack))
        elif kind in ("plain", "zlib"):
            for page in stack:
                tifffile.imwrite(path, page, append=True, metadata=None, compression=kind.replace("plain", "none"))
        else:
            tifffile.imwrite(path, stack, **{kind: True})
        os.truncate(path, int(path.stat().st_size * share))
        with pytest.raises(InputError, match="cut off or damaged"):
            pages_in(path)

    def test_a_single_page_with_a_wrong_pointer_is_read(self, tmp_path, caplog):
        tifffile.imwrite(path := tmp_path / "a.tif", RGB)
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.filehandle.seek(tiff.pages.next_page_offset)
            tiff.filehandle.write(b"\x77" * 4)
        assert np.array_equal(read_image(path), RGB) and "may be cut off" in caplog.text

    def test_sound_files_are_not_called_damaged(self, tmp_path):
        np.save(tmp_path / "pickle.npy", np.array([[{}, {}]]), allow_pickle=True)
        np.save(tmp_path / "complex.npy", np.ones((8, 8), complex))
        tifffile.imwrite(tmp_path / "complex.tif", np.ones((8, 8), np.complex64))
        tifffile.imwrite(
            tmp_path / "inks.tif", numbers((8, 8, 6), "uint16"), photometric="separated", extrasamples=[0, 0]
        )
        (tmp_path / "phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
        Image.fromarray(RGB).save(jpeg := io.BytesIO(), "JPEG")
        (tmp_path / "12 bits.jpg").write_bytes(jpeg.getvalue().replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"))
        for path in tmp_path.iterdir():
            with pytest.raises(InputError, match="looks sound") as refusal:
                read_image(path)
            assert path.name in str(refusal.value) and "damaged" not in str(refusal.value)

    def test_a_codec_that_is_lacking_names_the_extra(self, tmp_path):
        if tifffile.tifffile.imagecodecs.__name__ == "imagecodecs":
            pytest.skip("imagecodecs is installed")
        tifffile.imwrite(
            tmp_path / "a.tif", numbers((8, 8, 6), "uint16"), photometric="minisblack", planarconfig="contig"
        )
        with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
            tiff.pages[0].tags["Compression"].overwrite(5)
        with pytest.raises(InputError, match=r"a\.tif.*'codecs' extra"):
            read_image(tmp_path / "a.tif", 6)

    @pytest.mark.parametrize("shape", [(20_000, 20_000, 6), (3000, 1000, 1000), (2_000_000, 20, 20), (30_000, 30_000)])
    def test_the_limit_counts_bands_and_pages_from_the_header(self, tmp_path, shape):
        with open(tmp_path / "a.npy", "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        with pytest.raises(InputError, match=r"a\.npy is too large"):
            image_size(tmp_path / "a.npy")

    def test_the_limit_can_be_moved(self, tmp_path, monkeypatch):
        tifffile.imwrite(tmp_path / "a.tif", numbers((5, 10, 20, 3), "uint8"), compression="zlib")
        monkeypatch.setenv("KAIRKIT_MAX_VALUES", "2999")
        with pytest.raises(InputError, match="set KAIRKIT_MAX_VALUES to 3000"):
            image_size(tmp_path / "a.tif")
        monkeypatch.setenv("KAIRKIT_MAX_VALUES", "3000")
        assert image_size(tmp_path / "a.tif") == (10, 20)


class TestListing:
    def test_what_is_passed_over_is_counted_by_ending(self, tmp_path, caplog):
        for name in ("a.png", "b.exr", "c.EXR", "d.nii", "notes.txt"):
            (tmp_path / name).touch()
        assert len(list_images(tmp_path)) == 1
        assert "2 .exr (b.exr and 1 more), 1 .nii (d.nii), 1 .txt (notes.txt)" in caplog.text

    @pytest.mark.parametrize("others", [".png", ".npy"])
    @pytest.mark.parametrize(
        "labels", [np.arange(6), np.eye(6, 4, dtype=np.float32), np.array([{"a": 1}]), numbers((6, 20, 24), "int32")]
    )
    def test_a_stray_array_is_named(self, tmp_path, caplog, others, labels):
        np.save(tmp_path / "labels.npy", labels)
        np.save(tmp_path / "b.npy", RGB)
        np.save(tmp_path / "a.npy", RGB) if others == ".npy" else write_image(tmp_path / "a.png", RGB)
        assert [os.path.basename(path) for path in list_images(tmp_path)] == [f"a{others}", "b.npy"]
        assert "labels.npy" in caplog.text

    def test_a_kept_survey_follows_the_files(self, tmp_path, monkeypatch):
        monkeypatch.setattr("kairkit.media.listing._WORTH_CACHING_BYTES", 0)
        monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / ".cache"))
        for count in (5, 6):
            tifffile.imwrite(tmp_path / "a.tif", numbers((count, 20, 24), "uint8"))
            assert len(list_pages(tmp_path, 1)) == len(list_pages(tmp_path, 1)) == count

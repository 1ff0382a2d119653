"""A result has the depth, the pages, the axes and the metadata of its input."""

import os
import struct
import tracemalloc

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD, Base

from kairkit.inference.photo_files import restore_files
from kairkit.inference.pictures import in_memory
from kairkit.media.imageio import read_picture, write_image
from tests.support.science import numbers

DOUBLE = torch.nn.Upsample(scale_factor=2)
RGB = numbers((20, 24, 3), "uint8")


def restored(source, restore=torch.clone, channels=1, **options):
    out = source.parent / "out"
    assert restore_files(restore, source, out, channels=channels, **options) == 0
    (result,) = out.iterdir()
    return result


def doubled(array, axes):
    return array.repeat(2, axes.index("Y")).repeat(2, axes.index("X"))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    dtype=st.sampled_from(["uint8", "uint16", "int16", "float32"]),
    kind=st.sampled_from(
        [("imagej", axes) for axes in ("ZYX", "CYX", "TZCYX")]
        + [("ome", axes) for axes in ("TYX", "CZYX", "ZCTYX", "TYXS")]
        + [("shaped", axes) for axes in ("QYX", "ZSYX", "TYXS", "QCYX", "EYX")]
    ),
    bands=st.sampled_from([2, 3, 5]),
    is_grey_model=st.booleans(),
    compression=st.sampled_from([None, "zlib"]),
)
def test_a_stack_comes_back_with_its_axes(tmp_path_factory, dtype, kind, bands, is_grey_model, compression):
    (flavour, axes), path = kind, tmp_path_factory.mktemp("stack") / "a.tif"
    stack = numbers([{"Y": 9, "X": 11, "C": bands, "S": bands}.get(axis, 2) for axis in axes], dtype)
    planar = {"planarconfig": "contig" if axes[-1] == "S" else "separate"} if "S" in axes else {}
    layout = {flavour: True, "photometric": "minisblack", "compression": compression, **planar}
    tifffile.imwrite(path, stack, metadata={"axes": axes}, **layout)
    channels = 1 if is_grey_model or not {"C", "S"} & set(axes) else bands
    result = restored(path, DOUBLE, channels, data_range=[-32768, 32767] if dtype == "int16" else None)
    with tifffile.TiffFile(result) as tiff:
        (series,) = tiff.series
        assert (result.name, series.axes, series.dtype, series.kind) == ("a.tif", axes, dtype, flavour)
        assert np.array_equal(series.asarray(), doubled(stack, axes))


@pytest.mark.parametrize(
    ("shape", "dtype", "channels", "name"),
    [
        ((20, 24), "uint16", 1, "a.png"),
        ((20, 24, 3), "uint16", 3, "a.png"),
        ((20, 24), "float64", 3, "a.tif"),
        ((20, 24, 3), "float16", 1, "a.tif"),
        ((3, 20, 24), "float32", 3, "a.tif"),
        ((20, 24, 2), "uint8", 2, "a.tif"),
        ((20, 24, 4), "uint16", 4, "a.tif"),
        ((20, 24, 7), "uint16", 1, "a.tif"),
        ((7, 20, 24), "uint16", 7, "a.tif"),
        ((5, 20, 24, 3), "uint8", 3, "a.tif"),
        ((5, 1, 20, 24), "uint8", 1, "a.tif"),
        ((5, 20, 24, 1), "uint8", 1, "a.tif"),
    ],
)
def test_png_where_it_can_hold_an_array_and_otherwise_tiff(tmp_path, shape, dtype, channels, name):
    np.save(tmp_path / "a.npy", array := numbers(shape, dtype))
    result = restored(tmp_path / "a.npy", channels=channels)
    found = tifffile.imread(result) if name == "a.tif" else read_picture(result).planes.reshape(shape)
    assert (result.name, found.dtype, found.shape) == (name, dtype, shape)
    assert np.allclose(found, array, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("dtype", "data_range"), [("uint16", 4095), ("float32", [-50, 4000])])
def test_the_range_is_the_networks_0_to_1_and_clips_nothing_that_the_input_had(tmp_path, dtype, data_range):
    write_image(tmp_path / "a.tif", np.array([[0, 1000, 4000]], dtype))
    black, white = (0, 4095) if dtype == "uint16" else data_range
    brighter = read_picture(restored(tmp_path / "a.tif", lambda L: L + 0.2, data_range=data_range)).pixels
    assert brighter.dtype == dtype
    assert brighter.ravel() == pytest.approx(np.minimum(np.array([0, 1000, 4000]) + 0.2 * (white - black), white))
    write_image(tmp_path / "a.tif", hot := np.array([[0, 1000, 6000]], dtype))
    assert read_picture(restored(tmp_path / "a.tif", data_range=data_range)).pixels[..., 0] == pytest.approx(
        hot, abs=1e-3
    )


def test_several_series_and_sizes_stay_apart(tmp_path):
    parts = [numbers((2, 20, 24), "uint16"), numbers((12, 8), "uint8"), numbers((5, 9, 9), "float32")]
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        for number, part in enumerate(parts):
            writer.write(part, metadata={"axes": "ZYX"[-part.ndim :], "Name": f"well {number} µ"})
    with tifffile.TiffFile(restored(tmp_path / "a.tif")) as tiff:
        assert [series.name for series in tiff.series] == [f"well {number} µ" for number in range(3)]
        assert all(np.array_equal(series.asarray(), part) for series, part in zip(tiff.series, parts))
    assert all(map(np.array_equal, in_memory(torch.clone, 1)(tmp_path / "a.tif"), parts))


@pytest.mark.parametrize("writing", [{"imagej": True}, {"compression": "zlib"}])
def test_memory_holds_a_page(tmp_path, writing):
    tifffile.imwrite(tmp_path / "a.tif", stack := numbers((150, 128, 128), "uint16"), **writing)
    tracemalloc.start()
    try:
        result = restored(tmp_path / "a.tif")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < stack.nbytes / 3 and np.array_equal(tifffile.imread(result), stack)


def test_a_stack_with_a_bad_page_leaves_no_file(tmp_path, caplog):
    (stack := numbers((5, 20, 24), "float32"))[4] *= 7
    tifffile.imwrite(tmp_path / "a.tif", stack)
    assert restore_files(torch.clone, tmp_path / "a.tif", tmp_path / "out", channels=1) == 1
    assert not list((tmp_path / "out").iterdir()) and "page 5 of" in caplog.text


def test_a_tiff_of_the_users_is_not_replaced(tmp_path):
    for name in ("in/a.tif", "out/a.tif"):
        write_image(tmp_path / name, numbers((9, 9), "float32", seed=len(name)))
    before = (tmp_path / "out/a.tif").read_bytes()
    for _ in range(2):
        restore_files(torch.clone, tmp_path / "in", tmp_path / "out", channels=1)
    assert sorted(os.listdir(tmp_path / "out")) == ["a.tif", "a_restored.tif"]
    assert (tmp_path / "out/a.tif").read_bytes() == before


class TestMetadata:
    def photo(self, path):
        exif = Image.Exif()
        exif.update({Base.Orientation: 6, Base.DateTime: "2001:02:03 04:05:06", Base.Artist: "é".encode()})
        exif[IFD.Exif] = {Base.ISOSpeedRatings: 800, Base.ExifImageWidth: 24, Base.MakerNote: b"at byte 99"}
        exif[IFD.GPSInfo] = {1: "N"}
        Image.fromarray(RGB).save(path, dpi=(300, 150), exif=exif)
        return path

    @pytest.mark.parametrize("suffix", [".jpg", ".png"])
    def test_exif_that_is_still_true_and_a_scaled_resolution(self, tmp_path, suffix):
        result = Image.open(restored(self.photo(tmp_path / f"a{suffix}"), DOUBLE, 3))
        exif = result.getexif()
        assert result.size == (40, 48) and result.info["dpi"] == pytest.approx((300, 600), abs=0.1)
        assert exif[Base.DateTime] == "2001:02:03 04:05:06" and Base.Orientation not in exif
        assert "é".encode() in result.info["exif"]
        assert exif.get_ifd(IFD.Exif) == {Base.ISOSpeedRatings: 800} and exif.get_ifd(IFD.GPSInfo) == {1: "N"}

    def test_a_pil_image_keeps_them_too(self, tmp_path):
        result = in_memory(DOUBLE, 3)(Image.open(self.photo(tmp_path / "a.jpg")))
        assert result.info["dpi"] == (300, 600) and Base.DateTime in result.getexif()

    def test_none_is_made_up(self, tmp_path):
        (exif := Image.Exif())[Base.Orientation] = 1
        Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
        assert not {"dpi", "exif", "gamma"} & Image.open(restored(tmp_path / "a.jpg", channels=3)).info.keys()

    @pytest.mark.parametrize("strip", [False, True])
    def test_stripping_leaves_what_the_colours_need(self, tmp_path, strip):
        info, exif = PngImagePlugin.PngInfo(), Image.Exif()
        info.add(b"gAMA", struct.pack(">I", 100_000))
        info.add_text("Author", "照片")
        exif[Base.Make] = "camera"
        Image.fromarray(RGB).save(tmp_path / "a.png", pnginfo=info, dpi=(72, 72), exif=exif)
        found = Image.open(restored(tmp_path / "a.png", channels=3, strip_metadata=strip)).info
        assert found["gamma"] == 1 and [key in found for key in ("Author", "dpi", "exif")] == [not strip] * 3

    def test_imagej_keeps_its_scale_and_colours(self, tmp_path):
        kept = {"axes": "TYX", "unit": "\\u00B5m", "finterval": 0.5, "Labels": ["é", "b"]}
        colormap = np.outer([0, 257, 0], range(256)).astype(np.uint16)
        stack, writing = numbers((2, 9, 11), "uint8"), {"resolution": (4, 5), "colormap": colormap}
        tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata=dict(kept), **writing)
        with tifffile.TiffFile(restored(tmp_path / "a.tif", DOUBLE)) as tiff:
            assert {key: tiff.imagej_metadata.get(key, "TYX") for key in kept} == kept
            assert tiff.pages[0].resolution == (8, 10) and np.array_equal(tiff.pages[0].colormap, colormap)
            assert np.array_equal(tiff.asarray(), doubled(stack, "TYX"))

    def test_ome_keeps_its_sizes_and_channels(self, tmp_path):
        sizes = {"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2.0}
        metadata = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes}
        tifffile.imwrite(tmp_path / "a.tif", numbers((5, 2, 9, 11), "uint16"), ome=True, metadata=metadata)
        with tifffile.TiffFile(restored(tmp_path / "a.tif", DOUBLE)) as tiff:
            pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[key] for key in sizes] == [0.1, 0.2, 2.0]
        assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "GFP"]

    @pytest.mark.parametrize(("raster_type", "first_pixel"), [(1, 0), (2, 0.5)])
    def test_a_map_stays_in_its_place(self, tmp_path, raster_type, first_pixel):
        keys = (1, 1, 0, 1, 1025, 0, 1, raster_type)
        tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0)), (34735, "H", 8, keys)]
        scale = '<Item name="SCALE" sample="0">0.0001</Item>'
        tags.append((42112, "s", 0, f'<GDALMetadata>{scale}<Item name="STATISTICS_MEAN">5</Item></GDALMetadata>'))
        tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=tags, datetime="2001:02:03 04:05:06")
        with tifffile.TiffFile(restored(tmp_path / "a.tif", DOUBLE, 3)) as tiff:
            found = [tiff.pages[0].tags[code].value for code in (33550, 33922, 34735, 306)]
            assert tiff.pages[0].tags[42112].value == f"<GDALMetadata>{scale}</GDALMetadata>"
        assert found == [(5, 5, 0), (first_pixel, first_pixel, 0, 500, 900, 0), keys, "2001:02:03 04:05:06"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("scale", [1, 2])
def test_hidden_colours_leave_no_fringe(dtype, scale):
    white = 1 if dtype == "float32" else np.iinfo(dtype).max
    disc = cv2.circle(np.zeros((40, 40), np.uint8), (20, 20), 12, 1, -1)[..., None].repeat(4, axis=2).astype(dtype)

    def smear(L):
        smooth = torch.nn.functional.avg_pool2d(L, 5, 1, 2, count_include_pad=False)
        return torch.nn.functional.interpolate(smooth, scale_factor=scale)

    result = in_memory(smear, 3)(disc * white) / white
    assert result[result[..., 3] > 0, :3].min() > 0.999 and not result[0, 0].any()


def test_skipping_goes_on_where_results_are_missing_or_stale(tmp_path):
    source, out, seen = tmp_path / "in", tmp_path / "out", []

    def run():
        seen.clear()
        restore_files(lambda L: seen.append(L.shape[2]) or L, source, out, channels=1, skip_existing=True)
        return sorted(seen)

    for height, name in enumerate(["a.bmp", "b.png", "c.tif"], start=1):
        write_image(source / name, numbers((height, 9), "float32" if name == "c.tif" else "uint8"))
    assert run() == [1, 2, 3] and run() == []
    (out / "c.tif").unlink()
    os.utime(out / "b.png", (1, 1))
    assert run() == [2, 3]
    write_image(source / "a.png", numbers((4, 9), "uint8"))  # which takes the name of `a.bmp`'s result
    os.utime(source / "a.png", (1, 1))
    assert run() == [1, 4] and read_picture(out / "a.png").pixels.shape[0] == 4

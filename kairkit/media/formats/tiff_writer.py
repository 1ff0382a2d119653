"""Writing a TIFF page by page, with the axes and the metadata of the file that the pages come from."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL.ExifTags import IFD, Base

from kairkit.media.formats.series import Series
from kairkit.media.formats.tiff import QUIET
from kairkit.media.formats.tiff_tags import GEO_TYPES, UNITS
from kairkit.media.picture import Picture

_TEXT_TAGS = (Base.DocumentName, Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright)
_LARGEST_RATIONAL = 2**32 - 1


def write_tiff(file: BinaryIO, picture: Picture, software: str | None = None) -> None:
    """One page, whose three bands would be RGB."""
    like = Series(picture.pixels.shape, "YXS", picture.pixels.dtype, 2, is_colour=picture.pixels.shape[2] == 3)
    with writing_tiff(file, software=software, n_bytes=picture.planes.nbytes) as writer:
        writer.write(like, [picture])


class SeriesWriter:
    def __init__(self, file: BinaryIO, writer: Any, flavour: str | None, software: str | None) -> None:
        self._file, self._writer, self._flavour, self._software = file, writer, flavour, software

    def write(self, like: Series, pictures: Iterable[Picture]) -> None:
        """One picture for each page of `like`. The first gives the size, the bands and the metadata.

        The values are not compressed, so each has its place, whatever the order of the axes.
        """
        pages = iter(pictures)
        first = next(pages)
        series = _resized(like, first)
        with QUIET:
            start, _ = self._writer.write(
                shape=series.shape, dtype=series.dtype, returnoffset=True, **self._tags(series, first)
            )
        end = self._file.tell()
        for page, picture in enumerate(chain([first], pages)):
            planes, index = picture.planes, series.index(page)
            is_interleaved = series.band_axis in (None, len(series.shape) - 1)
            for band, run in enumerate([planes] if is_interleaved else np.moveaxis(planes, 2, 0)):
                place = [band if axis == series.band_axis else at for axis, at in enumerate(index)]
                first_value = np.ravel_multi_index([0 if isinstance(at, slice) else at for at in place], series.shape)
                self._file.seek(start + int(first_value) * series.dtype.itemsize)
                self._file.write(np.ascontiguousarray(run).data)
        self._file.seek(end)

    def _tags(self, series: Series, picture: Picture) -> dict[str, Any]:
        metadata = picture.metadata
        acquisition = dict(metadata.acquisition if self._flavour else {})
        samples = series.bands if "S" in series.axes else 1
        colours = 3 if series.is_colour else 1
        extra = ["unassalpha"] if series.has_alpha else ["unspecified"] * (samples - colours)
        tags: dict[str, Any] = {
            "photometric": "rgb" if series.is_colour else "minisblack",
            "planarconfig": None if samples == 1 else "separate" if series.is_planar else "contig",
            "extrasamples": extra or None,
            "software": self._software or False,
            "iccprofile": picture.icc_profile,
            "extratags": list(_extra_tags(picture)),
        }
        if (colormap := acquisition.pop("colormap", None)) is not None and samples == 1:
            tags |= {"photometric": "palette", "colormap": colormap}
        if metadata.resolution and max(metadata.resolution) <= _LARGEST_RATIONAL:
            unit = next((name for name, metres in UNITS.items() if metres == metadata.unit), None)
            is_known = unit or self._flavour == "imagej" or not metadata.dpi
            tags["resolution"] = metadata.resolution if is_known else metadata.dpi
            tags["resolutionunit"] = (unit or "none") if is_known else "inch"
        if self._flavour == "imagej":  # its description is ASCII
            acquisition = {k: _escaped(v) if isinstance(v, str) and k.islower() else v for k, v in acquisition.items()}
        elif self._flavour == "ome" and len(acquisition.get("Channel", ())) != _length(series, "C"):
            acquisition.pop("Channel", None)
        elif not self._flavour and (description := metadata.exif.get(Base.ImageDescription)) and not series.page_axes:
            return tags | {"description": description, "metadata": None}
        return tags | {"metadata": acquisition | {"axes": series.axes}}


@contextmanager
def writing_tiff(
    file: BinaryIO, flavour: str | None = None, software: str | None = None, n_bytes: float = 0
) -> Iterator[SeriesWriter]:
    """`n_bytes` is about what the pages will take. ImageJ reads no BigTIFF, and has its own way to pass 4 GB."""
    is_big = n_bytes > 0.9 * 2**32 and flavour != "imagej"
    writer = tifffile.TiffWriter(file, bigtiff=is_big, imagej=flavour == "imagej", ome=flavour == "ome")
    yield SeriesWriter(file, writer, flavour, software)
    with QUIET:
        writer.close()


def flavour_for(flavour: str | None, like: Series, first: Picture) -> str | None:
    """`flavour`, if it can hold such pages. Otherwise tifffile's own description keeps the axes."""
    series = _resized(like, first)
    if flavour == "imagej":
        types = ("uint8",) if "S" in series.axes else ("uint8", "uint16", "int16", "float32")
        fits = re.fullmatch("T?Z?C?YXS?", series.axes) and series.dtype.name in types
        return flavour if fits and ("S" in series.axes) == series.is_colour else None
    fits = re.fullmatch("[TZC]*S?YXS?", series.axes) and series.dtype.name not in ("float16", "int64", "uint64")
    return flavour if fits else None


def _resized(like: Series, picture: Picture) -> Series:
    """`like`'s pages, of the picture's size and bands. Y and X come after the axes that count pages."""
    height, width, bands = picture.pixels.shape
    has_alpha = picture.alpha is not None
    is_colour = bands == 3 if bands + has_alpha != like.bands else like.is_colour and bands >= 3
    bands += has_alpha
    outer = [(like.axes[axis], like.shape[axis]) for axis in like.page_axes]
    inner, band_axis = [("Y", height), ("X", width)], None
    bands_come_first = like.band_axis is not None and like.band_axis < like.axes.index("Y")
    if like.band_axis is not None and bands_come_first and not is_colour:
        band_axis = sum(axis < like.band_axis for axis in like.page_axes)
        outer.insert(band_axis, (like.axes[like.band_axis], bands))
    elif bands > 1 or (like.band_axis is not None and outer):
        place = 0 if bands > 1 and (like.is_planar or bands_come_first) else 2
        inner.insert(place, ("S", bands))
        band_axis = len(outer) + place
    letters, shape = zip(*outer, *inner)
    axes = "".join(letters)
    return Series(shape, axes, picture.pixels.dtype, band_axis, is_colour, has_alpha, is_planar=axes.endswith("SYX"))


def _length(series: Series, letter: str) -> int:
    return math.prod(length for axis, length in zip(series.axes, series.shape) if axis == letter)


def _escaped(text: str) -> str:
    return re.sub(r"[^\0-\x7f]", lambda found: f"\\u{ord(found[0]):04X}", text)


def _extra_tags(picture: Picture) -> Iterator[tuple[int, str, int, Any, bool]]:
    """tifffile writes no directories for the camera and for GPS."""
    exif = picture.metadata.exif
    texts = {tag: exif.get(tag) for tag in _TEXT_TAGS}
    texts[Base.DateTimeOriginal] = {**exif, **exif.get(IFD.Exif, {})}.get(Base.DateTimeOriginal)
    for tag, text in texts.items():
        if isinstance(text, str | bytes):
            yield int(tag), "s", 0, text, True
    for code, value in picture.metadata.georeference.items():
        values = value.encode() if isinstance(value, str) else np.ravel(value).tolist()
        yield code, GEO_TYPES[code], 0 if isinstance(value, str) else len(values), values, True

"""A TIFF's metadata: resolution, EXIF, georeference, and what ImageJ and OME say of an acquisition."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO
from xml.etree import ElementTree

from PIL import ExifTags, Image
from tifffile import PHOTOMETRIC, RESUNIT

from kairkit.media.formats.tiff_pages import Look
from kairkit.media.metadata import (
    CENTIMETRE,
    GEO_KEYS,
    INCH,
    PIXEL_SCALE,
    TIE_POINTS,
    TRANSFORMATION,
    Metadata,
    lasting_tags,
)
from kairkit.media.picture import UNTURNED

_GDAL = 42112  # names, scales and offsets of bands
UNITS = {RESUNIT.INCH: INCH, RESUNIT.CENTIMETER: CENTIMETRE}
GEO_TYPES = {PIXEL_SCALE: "d", TIE_POINTS: "d", TRANSFORMATION: "d", GEO_KEYS: "H", 34736: "d", 34737: "s", _GDAL: "s"}

_METRES = {"m": 1, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9, "inch": INCH}
_METRES |= dict.fromkeys(("um", "micron", "microns", "\u00b5m", "\u03bcm", "\\u00B5m"), 1e-6)
_FROM_IMAGEJ = (
    *("unit", "yunit", "zunit", "tunit", "spacing", "finterval", "fps", "loop", "xorigin", "yorigin", "zorigin"),
    *("mode", "min", "max", "Ranges", "LUTs", "Labels", "Info", "cf", "c0", "c1", "vunit"),
)
_SIZES_IN_OME = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
_OF_A_CHANNEL = ("Name", "Color", "Fluor", "EmissionWavelength", "ExcitationWavelength")


def describe_tiff(
    tiff: Any, file: BinaryIO, page: Any, look: Look, flavour: str | None, number: int
) -> tuple[bytes | None, Metadata]:
    """The colour profile and the metadata of the series of this `number`, which begins with `page`."""
    acquisition: dict[str, Any] = {}
    with suppress(Exception):  # a broken description does not spoil the pixels
        if flavour == "ome":
            acquisition = _from_ome(tiff.ome_metadata, number)
        elif flavour == "imagej":
            acquisition = {key: value for key, value in tiff.imagej_metadata.items() if key in _FROM_IMAGEJ}
    if page.photometric == PHOTOMETRIC.PALETTE and look.is_plain:
        acquisition["colormap"] = page.colormap
    exif: dict[int, Any] = {}
    with suppress(Exception):
        file.seek(0)
        (tags := Image.Exif()).load_from_fp(file)
        exif = lasting_tags(tags)
    if flavour or tiff.is_shaped:  # it describes the layout
        exif.pop(ExifTags.Base.ImageDescription, None)
    resolution, unit = _resolution(page, acquisition)
    grid = {tag: page.tags.valueof(tag) for tag in GEO_TYPES if tag in page.tags and look.turn == UNTURNED}
    if isinstance(grid.get(_GDAL), str):
        grid[_GDAL] = re.sub(r'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>', "", grid[_GDAL])
    metadata = Metadata(
        resolution=resolution[::-1] if resolution and look.turn[0] else resolution,
        unit=unit,
        exif=exif,
        georeference=grid,
        acquisition=acquisition,
    )
    has_own_colours = look.is_plain or page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR)
    profile = page.tags.valueof(ExifTags.Base.InterColorProfile) if has_own_colours else None
    return profile if isinstance(profile, bytes) else None, metadata


def _resolution(page: Any, acquisition: Mapping[str, Any]) -> tuple[tuple[float, float] | None, float | None]:
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        if "PhysicalSizeX" in acquisition:
            centimetres = _METRES[acquisition.get("PhysicalSizeXUnit", "um")] / CENTIMETRE
            across, down = (1 / (acquisition[f"PhysicalSize{axis}"] * centimetres) for axis in "XY")
            return (across, down), CENTIMETRE
        across, down = (pixels / length for pixels, length in map(page.tags.valueof, ("XResolution", "YResolution")))
        unit = UNITS.get(page.resolutionunit) or _METRES.get(acquisition.get("unit", ""))
        if 0 < across < math.inf and 0 < down < math.inf and (unit or (across, down) != (1, 1)):
            return (across, down), unit
    return None, None


def _from_ome(text: str, number: int) -> dict[str, Any]:
    image = ElementTree.fromstring(text).findall("{*}Image")[number]
    pixels = image.findall("{*}Pixels")[0]
    found: dict[str, Any] = {key: float(pixels.attrib[key]) for key in _SIZES_IN_OME if key in pixels.attrib}
    found |= {f"{key}Unit": pixels.get(f"{key}Unit") for key in _SIZES_IN_OME}
    found |= {"Name": image.get("Name"), "AcquisitionDate": image.findtext("{*}AcquisitionDate")}
    channels = [channel.attrib for channel in pixels.findall("{*}Channel")]
    found["Channel"] = [{key: channel[key] for key in _OF_A_CHANNEL if key in channel} for channel in channels]
    return {key: value for key, value in found.items() if value}

"""What a file says besides its pixels, as far as it stays true of a restored copy."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

INCH, CENTIMETRE = 0.0254, 0.01  # in metres
PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, GEO_KEYS = 33550, 33922, 34264, 34735  # GeoTIFF's tags

# The other tags of the first directory describe how the pixels were stored.
_ABOUT_THE_PHOTO = (
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright),
    *(Base.Rating, Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject, Base.DateTimeOriginal),
)
# These count pixels or bytes of the original, or identify it.
_ABOUT_THE_ORIGINAL = {
    *(Base.ExifImageWidth, Base.ExifImageHeight, Base.SubjectLocation, 0x9214, Base.ImageUniqueID, Base.CFAPattern),
    *(Base.FocalPlaneXResolution, Base.FocalPlaneYResolution, Base.FocalPlaneResolutionUnit),
    *(Base.ComponentsConfiguration, Base.CompressedBitsPerPixel, Base.MakerNote, IFD.Interop),
}
_PIXEL_IS_POINT = [1025, 0, 1, 2]  # among the GeoKeys: coordinates are those of pixels' centres

Chunk = tuple[bytes, bytes]
"""A PNG chunk's kind and content."""


@dataclass(frozen=True)
class Metadata:
    colour_chunks: tuple[Chunk, ...] = ()
    """Gamma and primaries."""
    text_chunks: tuple[Chunk, ...] = ()
    resolution: tuple[float, float] | None = None
    """Pixels in a `unit`, across and down the upright image."""
    unit: float | None = None
    """In metres. None if it is not known."""
    exif: Mapping[int, Any] = field(default_factory=dict)
    """Tags by number. Those of the camera and of GPS are dicts within."""
    georeference: Mapping[int, Any] = field(default_factory=dict)
    acquisition: Mapping[str, Any] = field(default_factory=dict)
    """ImageJ's or OME's, by tifffile's names: spacing, intervals, channels."""

    def enlarged(self, across: float, down: float) -> "Metadata":
        if across == down == 1:
            return self
        factors = {"PhysicalSizeX": 1 / across, "PhysicalSizeY": 1 / down, "xorigin": across, "yorigin": down}
        return replace(
            self,
            resolution=self.resolution and (self.resolution[0] * across, self.resolution[1] * down),
            georeference=_enlarged_grid(self.georeference, np.array([across, down])),
            acquisition={key: v * factors[key] if key in factors else v for key, v in self.acquisition.items()},
        )

    def stripped(self) -> "Metadata":
        """With only what the colours need."""
        return Metadata(self.colour_chunks)

    @property
    def dpi(self) -> tuple[float, float] | None:
        if not (self.resolution and self.unit):
            return None
        return self.resolution[0] * INCH / self.unit, self.resolution[1] * INCH / self.unit


def lasting_tags(exif: Image.Exif) -> dict[int, Any]:
    """For `Metadata.exif`."""
    tags: dict[int, Any] = {}
    with suppress(Exception):  # broken EXIF data does not spoil the pixels
        tags |= _writable({tag: exif[tag] for tag in _ABOUT_THE_PHOTO if tag in exif})
        for group, untrue in ((IFD.Exif, _ABOUT_THE_ORIGINAL), (IFD.GPSInfo, set())):
            if kept := _writable({tag: v for tag, v in exif.get_ifd(group).items() if tag not in untrue}, group):
                tags[group] = kept
    return tags


def exif_bytes(tags: Mapping[int, Any]) -> bytes:
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def _writable(tags: Mapping[int, Any], group: int | None = None) -> dict[int, Any]:
    """Cameras write values of types that a tag cannot have."""
    kept = {}
    for tag, value in tags.items():
        with suppress(Exception):
            # Pillow reads any text as Latin-1, and would write question marks for it.
            value = value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value
            exif_bytes({group: {tag: value}} if group else {tag: value})
            kept[int(tag)] = value
    return kept


def _enlarged_grid(tags: Mapping[int, Any], factors: np.ndarray) -> dict[int, Any]:
    """The same ground under more pixels."""
    keys = list(tags.get(GEO_KEYS, ()))
    origin = 0.5 * any(keys[at : at + 4] == _PIXEL_IS_POINT for at in range(4, len(keys), 4))
    shift = origin * (factors - 1)  # where the old coordinate 0 lies in the new grid
    grid = {tag: np.array(tags[tag], float) for tag in (PIXEL_SCALE, TIE_POINTS, TRANSFORMATION) if tag in tags}
    if PIXEL_SCALE in grid:
        grid[PIXEL_SCALE][:2] /= factors
    if TIE_POINTS in grid:
        places = grid[TIE_POINTS].reshape(-1, 6)[:, :2]
        places[:] = places * factors + shift
    if TRANSFORMATION in grid:
        matrix = grid[TRANSFORMATION].reshape(4, 4)
        matrix[:, :2] /= factors
        matrix[:, 3] -= matrix[:, :2] @ shift
    return {**tags, **{tag: tuple(values.tolist()) for tag, values in grid.items()}}

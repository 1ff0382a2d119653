"""One page of a TIFF as grey, RGB or bands.

tifffile decodes the stored values. Pillow converts palettes, CMYK and the like. Without the package imagecodecs, which
tifffile needs for LZW, Pillow and OpenCV decode the layouts that they get right.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from kairkit.core.errors import raise_if_out_of_memory
from kairkit.media.formats import pillow
from kairkit.media.formats.series import Series, unusable
from kairkit.media.picture import TURNS, UNTURNED, Turn, turned_back

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.CFA)
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.LINEAR_RAW)
# JPEG's and fax's pixels would depend on whether imagecodecs is there, and without it PackBits is slow.
_BETTER_IN_PILLOW = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.PACKBITS)
_IN_OPENCV = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
_ORIENTATION = 274


@dataclass(frozen=True)
class Look:
    """What a page becomes."""

    height: int
    width: int
    samples: int
    layers: int
    """A page may be a volume."""
    dtype: np.dtype
    bits: int
    is_plain: bool
    """Whether the stored values are grey, RGB or bands as they are. Otherwise Pillow converts them."""
    is_colour: bool
    has_alpha: bool
    is_premultiplied: bool
    is_negative: bool
    is_planar: bool
    turn: Turn

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, self.width, self.samples)[: 2 + (self.samples > 1)]

    def series(self, shape: tuple[int, ...], axes: str) -> Series:
        ends_in_bands = self.samples > 1 or axes[-1] in "SC" or (axes[-1] == "Q" and shape[-1] == 1)
        band_axis = len(shape) - 1 if ends_in_bands else None
        return Series(shape, axes, self.dtype, band_axis, self.is_colour, self.has_alpha, self.turn, 0, self.is_planar)

    def planes(self, stored: np.ndarray, layer: int) -> np.ndarray:
        """From tifffile's separate samples x layers x h x w x interleaved samples."""
        planes = np.moveaxis(stored[:, layer], 0, -1).reshape(self.height, self.width, self.samples)
        if self.dtype.kind == "u" and self.bits < 8:
            planes = (planes * (255 / (2**self.bits - 1))).round().astype(np.uint8)
        elif self.dtype == np.uint16 and self.bits < 16:
            planes = planes << np.uint16(16 - self.bits)
        return self.finished(planes)

    def finished(self, planes: np.ndarray) -> np.ndarray:
        if self.is_negative and self.dtype.kind == "u":
            planes = np.dstack([~planes[..., :1], planes[..., 1:]])
        if not self.is_premultiplied:
            return planes
        colours, alpha = planes[..., :-1], planes[..., -1:]
        white = 1 if self.dtype.kind == "f" else np.iinfo(self.dtype).max
        if self.dtype == np.uint8:  # as Pillow rounds
            straight = np.minimum(colours.astype(np.uint16) * 255 // np.maximum(alpha, 1), 255) * (alpha > 0)
        else:
            straight = colours / np.where(alpha > 0, alpha, 1).astype(np.float64) * white
            straight = straight if self.dtype.kind == "f" else np.minimum(straight.round(), white)
        return np.dstack([straight.astype(self.dtype), alpha])


def look_of(page: Any, is_imagej_stack: bool = False) -> Look:
    """In a stack of ImageJ's, a palette only colours the display."""
    kind, extra, samples = page.photometric, tuple(page.extrasamples), page.samplesperpixel
    is_grey = kind in _GREY or (kind == PHOTOMETRIC.PALETTE and is_imagej_stack)
    is_plain = (is_grey or kind in _COLOUR) and page.dtype is not None and isinstance(page.bitspersample, int)
    has_grey_palette = kind == PHOTOMETRIC.PALETTE and page.colormap is not None and not np.ptp(page.colormap, 0).any()
    is_colour = samples >= 3 if kind in _COLOUR else not (is_grey or has_grey_palette)
    dtype = np.dtype(page.dtype if is_plain and page.dtype.kind != "b" else np.uint8)
    if is_plain and is_colour:
        has_alpha = samples == 4 and extra[:1] != (EXTRASAMPLE.UNSPECIFIED,)
    else:
        has_alpha = extra in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)) and samples == 2
    orientation = page.tags.valueof(_ORIENTATION)
    return Look(
        height=page.imagelength,
        width=page.imagewidth,
        samples=samples if is_plain else (3 if is_colour else 1) + has_alpha,
        layers=page.imagedepth,
        dtype=dtype,
        bits=page.bitspersample if is_plain else 8,
        is_plain=is_plain,
        is_colour=is_colour,
        has_alpha=has_alpha,
        is_premultiplied=has_alpha and extra == (EXTRASAMPLE.ASSOCALPHA,),
        is_negative=kind == PHOTOMETRIC.MINISWHITE and 262 in page.tags,
        is_planar=is_plain and page.shaped[0] > 1,
        turn=TURNS.get(orientation, UNTURNED) if isinstance(orientation, int) else UNTURNED,
    )


class PageDecoder:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._in_pillow: Any = None  # kept, since it finds a page by going through those before it

    def decode(self, page: Any, look: Look, layer: int, samples: int) -> np.ndarray:
        """h x w x the first `samples`, not yet upright."""
        key = page.keyframe
        if not look.is_plain:
            return self._converted(page, look)
        prefers_others = key.compression in _BETTER_IN_PILLOW or look.bits == 1
        if prefers_others and (planes := self._by_others(page, look, samples)) is not None:
            return planes
        try:
            return look.planes(page.asarray(maxworkers=1).reshape(key.shaped), layer)[..., :samples]
        except Exception as error:
            raise_if_out_of_memory(error)
            if (planes := self._by_others(page, look, samples)) is not None:
                return planes
            lacks_codec = "imagecodecs" in str(error) or isinstance(error, ImportError)
            if not (lacks_codec or pillow.UNSUPPORTED.search(str(error))):
                raise
            self._require_whole(page)
            if not lacks_codec:
                raise unusable(self._path, f"this kind of TIFF is not read ({error})") from error
            remedy = "Install the 'codecs' extra: pip install \".[codecs]\" in the kairkit folder."
            if self._suits_opencv(look) or self._suits_pillow(look):
                remedy += " If that does not help, the file is damaged."
            raise unusable(self._path, "decoding it needs imagecodecs", remedy) from error

    def _converted(self, page: Any, look: Look) -> np.ndarray:
        key, may_be_damaged = page.keyframe, False
        try:
            self._open_in_pillow(page)
            may_be_damaged = key.compression != COMPRESSION.NONE
            planes = self._by_pillow(page, look)
        except Exception as error:
            raise_if_out_of_memory(error)
            self._require_whole(page)
            if may_be_damaged:
                raise
            kind = f"{getattr(key.photometric, 'name', key.photometric)} with {key.samplesperpixel} samples"
            raise unusable(self._path, f"this TIFF in {kind} of {key.bitspersample} bits is not read") from error
        if planes.shape[2] == 1:  # Pillow finds no colour in a single sample
            return planes.repeat(look.samples, axis=2)
        return planes[..., : look.samples] if look.is_colour else planes[..., 2 : 2 + look.samples]

    def _by_others(self, page: Any, look: Look, samples: int) -> np.ndarray | None:
        ways = [(self._by_pillow, self._suits_pillow(look)), (self._by_opencv, self._suits_opencv(look))]
        for decode, suits in ways if look.layers == 1 else ():
            with suppress(OSError, ValueError, EOFError, SyntaxError, TypeError, KeyError, cv2.error):
                planes = decode(page, look) if suits else np.empty(0)
                if planes.dtype == look.dtype and planes[..., :samples].shape == (look.height, look.width, samples):
                    return planes[..., :samples]
        return None

    @staticmethod
    def _suits_pillow(look: Look) -> bool:
        """It loses the alpha of planar grey without an error."""
        is_grey = look.samples == 1 + look.has_alpha and not look.is_planar
        return look.dtype == np.uint8 and (look.is_colour or is_grey)

    @staticmethod
    def _suits_opencv(look: Look) -> bool:
        """It misreads planar files without an error. At 8 bits it multiplies by alpha."""
        has_layout = look.samples in ((3, 4) if look.is_colour else (1,)) and not look.is_planar
        return has_layout and (
            look.bits in (12, 16, 32, 64) or (look.bits, look.samples, look.has_alpha) == (8, 4, False)
        )

    def _open_in_pillow(self, page: Any) -> Any:
        with pillow.ROOM:
            self._in_pillow = self._in_pillow or Image.open(self._file, formats=["TIFF"])
            self._in_pillow.seek(page.index)
        return self._in_pillow

    def _by_pillow(self, page: Any, look: Look) -> np.ndarray:
        with pillow.ROOM:
            return turned_back(pillow.planes_of(self._open_in_pillow(page), may_be_grey=False), look.turn)

    def _by_opencv(self, page: Any, look: Look) -> np.ndarray:
        if page.keyframe.compression not in _IN_OPENCV:  # it would print its own complaints
            raise ValueError
        self._require_whole(page)
        data = np.memmap(self._path, np.uint8, "r")
        _, found = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(page.index, page.index + 1))
        return look.finished(turned_back(pillow.in_rgb_order(found[0] if found else None), look.turn))

    @staticmethod
    def _require_whole(page: Any) -> None:
        ends = (offset + length for offset, length in zip(page.dataoffsets, page.databytecounts))
        if max(ends, default=0) > page.parent.filehandle.size:
            raise ValueError("its pixels reach beyond its end")

"""The formats that Pillow knows.

Pillow reads headers, notices damage, and decodes the odd kinds: palettes, CMYK, 8-bit alpha.
OpenCV decodes plain PNG and JPEG, at which it is faster, and more than 8 bits, which Pillow would cut.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from kairkit.core.errors import InputError
from kairkit.core.overlap import WhileAnyInside
from kairkit.media.formats import png
from kairkit.media.formats.series import MAX_PIXELS, ImageFile, Index, Series, naming_faults, too_large, unusable
from kairkit.media.formats.unknown import UNSUPPORTED, why_unknown
from kairkit.media.metadata import INCH, Metadata, lasting_tags
from kairkit.media.picture import TURNS, UNTURNED, Picture, Turn, split_alpha, turned

# Not those that Pillow hands to another program or to a stub, nor FITS, whose values it garbles. TGA has no
# signature, so it comes last.
_FORMATS = (
    *("PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "DDS", "QOI", "PSD", "SGI", "SUN"),
    *("PCX", "DCX", "DIB", "BLP", "ICNS", "ICO", "CUR", "MSP", "PIXAR", "XBM", "XPM", "IM", "TGA"),
)
_GREY_MODES = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L")
_HEAD_BYTES = 1 << 20  # within which AVIF and JPEG 2000 state their depth


@contextmanager
def _raised_limit() -> Iterator[None]:
    """Pillow's own limit would refuse the 200-megapixel photos of phones. It is the program's, so it is put back."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = before and max(before, MAX_PIXELS)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


ROOM = WhileAnyInside(_raised_limit)


class PillowFile(ImageFile):
    """Of an animation, only the first frame."""

    def __init__(self, path: str, file: BinaryIO, channels: int | None) -> None:
        super().__init__(path, channels)
        self._file, self._image = file, _open(path, file)
        image, self._data_start = self._image, file.tell()
        self._white = _white_level(image, file)
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            self.notices.append(f"{path} holds several frames. Only the first is read.")
        is_grey = image.mode in _GREY_MODES or (image.format == "PNG" and _raw_mode(image).startswith("LA"))
        has_alpha = image.has_transparency_data
        shape = (image.height, image.width, (1 if is_grey else 3) + has_alpha)
        dtype = np.float32 if image.mode == "F" else np.uint16 if self._white > 255 else np.uint8
        self.series = [Series(shape, "YXS", np.dtype(dtype), 2, not is_grey, has_alpha, _turn(image))]

    def cut(self, number: int, index: Index) -> np.ndarray:
        image, file = self._image, self._file
        with ROOM:
            self._require_whole()
            try:
                planes = self._decode()
            except (OSError, NotImplementedError, ValueError) as error:
                if UNSUPPORTED.search(str(error)) and not isinstance(error, InputError):
                    raise unusable(self.path, f"this kind of {image.format} is not read ({error})") from error
                raise
        if image.format == "PNG" and image.mode != "P" and "transparency" in image.info:
            return png.with_transparent_colour(planes[..., : 3 if self.series[0].is_colour else 1], file)
        return planes

    def _picture(self, number: int, page: int) -> Picture:
        """Only the pixels show whether a palette is grey."""
        return split_alpha(turned(self.cut(number, ()), self.series[0].turn))

    def indices(self) -> np.ndarray | None:
        """h x w x 1, upright: a palette's places and not its colours, or 0 and 1 for one bit. Else None."""
        if self._image.mode not in ("P", "1"):
            return None
        with naming_faults(self.path), ROOM:
            self._require_whole()
            _load(self._image)
        return turned(np.asarray(self._image).astype(np.uint8)[..., None], self.series[0].turn)

    def describe(self, number: int) -> tuple[bytes | None, Metadata]:
        metadata = _metadata(self._image, self.series[0].turn)
        if self._image.format == "PNG":
            chunks = list(png.read_chunks(self._file))
            metadata = replace(
                metadata,
                colour_chunks=tuple(chunk for chunk in chunks if chunk[0] in png.COLOUR_CHUNKS),
                text_chunks=tuple(chunk for chunk in chunks if png.is_lasting_text(*chunk)),
            )
            if late := not metadata.exif and dict(chunks).get(b"eXIf"):  # after the pixels
                with suppress(Exception):
                    (exif := Image.Exif()).load(late)
                    metadata = replace(metadata, exif=lasting_tags(exif))
        return _profile(self._image), metadata

    def _decode(self) -> np.ndarray:
        """Grey or RGB planes, then alpha if there is any."""
        image = self._image
        if self._white > 255 and image.mode != "CMYK":
            return self._decode_deep()
        # libpng prints complaints about many colour profiles.
        is_plain_png = image.format == "PNG" and not {"transparency", "icc_profile"} & set(image.info)
        if (image.format == "JPEG" or is_plain_png) and image.mode in ("L", "RGB"):
            return self._decode_with_opencv()
        return planes_of(image)

    def _decode_deep(self) -> np.ndarray:
        image, white, series = self._image, self._white, self.series[0]
        if image.format == "JPEG2000" and image.mode.startswith("I"):
            return planes_of(image).astype(np.uint16)
        if image.format == "TIFF":
            raise ValueError("it does not begin as a TIFF should")
        try:
            planes = self._decode_with_opencv()
        except (ValueError, cv2.error):
            if image.format in ("PNG", "PPM"):
                raise
            planes = planes_of(image)  # which shows damage
        if planes.dtype != np.uint16:
            raise unusable(self.path, f"this kind of {image.format} can be read at only 8 of its bits")
        if not series.is_colour and planes.shape[2] > 2:
            planes = planes[..., 2:]
        if white == 65535:
            return planes
        if image.format == "JPEG2000":  # as Pillow has it for grey
            return planes << np.uint16(16 - white.bit_length())
        return stretched(planes, white)

    def _decode_with_opencv(self) -> np.ndarray:
        self._file.seek(0)
        return in_rgb_order(cv2.imdecode(np.frombuffer(self._file.read(), np.uint8), cv2.IMREAD_UNCHANGED))

    def _require_whole(self) -> None:
        """Catch the damage that a decoder would paint over."""
        self._file.seek(self._data_start)
        if self._image.format == "PNG":
            Image.open(self._file, formats=["PNG"]).verify()
        elif self._image.format in ("JPEG", "MPO") and b"\xff\xd9" not in self._file.read():
            raise ValueError("the JPEG has no end marker")


def picture_of(image: Image.Image) -> Picture:
    """An image that Pillow holds, as `read_picture` gives its file."""
    try:
        _load(image)
        planes = planes_of(image)
    except (OSError, ValueError, AssertionError) as error:
        raise InputError(f"Cannot read this PIL image: {str(error) or 'its file is closed'}.") from error
    if image.mode.startswith("I;16") and "transparency" in image.info:
        planes = np.dstack([planes, (planes != image.info["transparency"]) * np.uint16(65535)])
    turn = _turn(image)
    return replace(split_alpha(turned(planes, turn), _profile(image)), metadata=_metadata(image, turn))


def planes_of(image: Any, *, may_be_grey: bool = True) -> np.ndarray:
    """h x w x C, as Pillow decodes it. With `may_be_grey`, a palette of greys gives one plane."""
    if image.mode.startswith(("I", "F")):
        return np.atleast_3d(np.asarray(image))
    mode = ("L" if image.mode in _GREY_MODES else "RGB") + ("A" if image.has_transparency_data else "")
    planes = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    if may_be_grey and image.mode in ("P", "PA") and (planes[..., :3] == planes[..., :1]).all():
        return planes[..., 2:]
    return planes


def in_rgb_order(planes: np.ndarray | None) -> np.ndarray:
    """What OpenCV has decoded, as h x w x C."""
    if planes is None:
        raise ValueError("its pixels do not decode")
    if planes.ndim == 2 or planes.shape[2] < 3:
        return np.atleast_3d(planes)
    if planes.dtype not in (np.uint8, np.uint16):
        return planes[..., [2, 1, 0, 3][: planes.shape[2]]]
    return cv2.cvtColor(planes, cv2.COLOR_BGR2RGB if planes.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=planes)


def stretched(planes: np.ndarray, white: int | np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(planes / white, 1) * 65535).astype(np.uint16)


def _open(path: str, file: BinaryIO) -> Any:
    try:
        with ROOM:
            return Image.open(file, formats=_available_formats())
    except Image.DecompressionBombError:
        raise too_large(path, f"{MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise why_unknown(path, file, _available_formats()) from None
    except (OSError, NotImplementedError) as error:
        if UNSUPPORTED.search(str(error)):
            raise unusable(path, f"this variant of its format is not read ({error})") from error
        raise


@functools.cache
def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _load(image: Any) -> None:
    """This turns a TIFF upright. Pillow garbles a turned one if it maps the file, which it does if it has the name."""
    name, image.filename = getattr(image, "filename", ""), ""
    try:
        image.load()
    finally:
        image.filename = name


def _exif(image: Any) -> Image.Exif:
    with suppress(Exception):  # broken EXIF data does not spoil the pixels
        return Image.Image.getexif(image)  # a PNG's own `getexif` decodes the whole image
    return Image.Exif()


def _turn(image: Any) -> Turn:
    with suppress(Exception):
        if image.format != "TIFF":  # which Pillow turns as it loads it
            return TURNS[_exif(image)[ExifTags.Base.Orientation]]
    return UNTURNED


def _profile(image: Any) -> bytes | None:
    return image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None


def _metadata(image: Any, turn: Turn) -> Metadata:
    exif, info = _exif(image), image.info
    metadata = Metadata(exif=lasting_tags(exif))
    # Pillow makes up 72 for a JPEG that states none, and 1 for a TIFF.
    is_stated = image.format not in ("JPEG", "MPO", "TIFF") or info.get("jfif_unit") in (1, 2)
    dpi = info.get("dpi") if is_stated else None
    with suppress(KeyError, TypeError, ValueError):
        per_unit = {2: 1, 3: 2.54}[exif.get(ExifTags.Base.ResolutionUnit, 2)]
        dpi = dpi or [float(exif[tag]) * per_unit for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution)]
    across, down = map(float, dpi or info.get("aspect") or (0, 0))
    if not (0 < across < np.inf and 0 < down < np.inf):
        return metadata
    return replace(metadata, resolution=(down, across) if turn[0] else (across, down), unit=INCH if dpi else None)


def _raw_mode(image: Any) -> Any:
    return image.tile[0][3]


def _white_level(image: Any, file: BinaryIO) -> int:
    """The largest value that the file can store. Pillow's `mode` hides it for colour images."""
    if image.mode == "F":
        return 1
    if image.format in ("PNG", "PPM"):
        layout = _raw_mode(image)
        if not isinstance(layout, str) and isinstance(layout[-1], int):
            return layout[-1]
        return 65535 if ";16" in layout else 255
    if image.format == "TIFF":
        return 2 ** int(np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1))) - 1
    if image.format not in ("JPEG2000", "AVIF", "SGI"):
        return 65535 if image.mode.startswith("I") else 255
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if image.format == "SGI":
        return 256 ** head[3] - 1
    if image.format == "AVIF":
        flags = re.search(rb"av1C..(.)", head, re.DOTALL)
        return {0x40: 1023, 0x60: 4095}.get(flags[1][0] & 0x60, 255) if flags else 255
    precision = re.search(rb"\xff\x4f\xff\x51.{38}(.)", head, re.DOTALL)  # in the marker SIZ
    return 2 ** ((precision[1][0] & 0x7F) + 1) - 1 if precision else 255

"""The one image reader and writer. Arrays are h x w x C, in RGB order, uint8 or uint16.

Pillow reads headers, notices damage, and decodes the odd kinds: palettes, CMYK, 8-bit alpha.
OpenCV decodes plain PNG and JPEG, at which it is faster, and 16 bits, which Pillow would cut to 8.
"""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from kairkit.core.errors import InputError, raise_if_out_of_memory
from kairkit.core.files import StrPath, atomic_write, open_to_read
from kairkit.core.folders import IMAGE_SUFFIXES, suffix_of
from kairkit.core.overlap import WhileAnyInside

logger = logging.getLogger("train")

MAX_PIXELS = 500_000_000


_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_HOLD_16_BITS = (".png", ".tif", ".tiff", ".ppm", ".pgm")
_HOLD_ALPHA = (".png", ".tif", ".tiff", ".webp")
_TO_OPENCV = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}

# EXIF orientation -> (transpose, then step along rows, step along columns)
_UPRIGHT = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Picture:
    """All of a file that a faithful copy needs."""

    pixels: np.ndarray
    """h x w x 1 or h x w x 3, as stored."""
    alpha: np.ndarray | None = None
    """h x w x 1, of the same type as the pixels."""
    icc_profile: bytes | None = None

    @property
    def planes(self) -> np.ndarray:
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    @property
    def rgb(self) -> np.ndarray:
        return self.pixels if self.pixels.shape[2] == 3 else self.pixels.repeat(3, axis=2)


@contextmanager
def _raised_limit() -> Iterator[None]:
    """Pillow's own limit would refuse the 200-megapixel photos of phones. It is the program's, so it is put back."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = before and max(before, MAX_PIXELS)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


_ROOM = WhileAnyInside(_raised_limit)


def read_image(path: StrPath, n_channels: int | None = 3) -> np.ndarray:
    """The upright image without alpha, as 1 or 3 channels, or for None as grey or colour was stored."""
    if n_channels not in (None, 1, 3):
        raise InputError(f"Cannot read {path} with n_channels {n_channels}: use 1 for grey or 3 for colour.")
    pixels = read_picture(path).pixels
    if n_channels in (None, pixels.shape[2]):
        return pixels
    converted = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if n_channels == 1 else cv2.COLOR_GRAY2RGB)
    return np.atleast_3d(converted)


def read_picture(path: StrPath) -> Picture:
    with _open(path) as (image, file):
        # Both decoders turn a TIFF upright by themselves.
        turn = _UPRIGHT[1 if image.format == "TIFF" else _orientation(image)]
        if image.format != "MPO" and getattr(image, "is_animated", False):
            logger.warning(f"{path} holds several pages or frames. Only the first is read.")
        planes = np.atleast_3d(_decode(image, file))
        icc_profile = _profile(image)
    return _upright_picture(planes, turn, icc_profile)


def picture_of(image: Image.Image) -> Picture:
    """An image that Pillow holds, as `read_picture` gives its file. 32-bit and floating-point modes keep their type."""
    try:
        _load(image)
        planes = np.asarray(image) if image.mode.startswith(("I", "F")) else _planes_of(image)
    except (OSError, ValueError, AssertionError) as error:
        raise InputError(f"Cannot read this PIL image: {str(error) or 'its file is closed'}.") from error
    return _upright_picture(np.atleast_3d(planes), _UPRIGHT[_orientation(image)], _profile(image))


def split_alpha(planes: np.ndarray, icc_profile: bytes | None = None) -> Picture:
    """From h x w x C, where a second or a fourth channel is alpha."""
    colours = 1 if planes.shape[2] < 3 else 3
    alpha = planes[..., colours:].copy() if planes.shape[2] > colours else None
    return Picture(np.require(planes[..., :colours], requirements=("C", "W")), alpha, icc_profile)


def _load(image: Any) -> None:
    """This turns a TIFF upright. Pillow garbles a turned one if it maps the file, which it does if it has the name."""
    name, image.filename = getattr(image, "filename", ""), ""
    try:
        image.load()
    finally:
        image.filename = name


def _upright_picture(planes: np.ndarray, turn: tuple[bool, int, int], icc_profile: bytes | None) -> Picture:
    transpose, row_step, column_step = turn
    return split_alpha((planes.swapaxes(0, 1) if transpose else planes)[::row_step, ::column_step], icc_profile)


def _profile(image: Any) -> bytes | None:
    return image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None


def image_size(path: StrPath) -> tuple[int, int]:
    """The height and width that `read_image` would give, from the header alone."""
    with _open(path) as (image, _):
        width, height = image.size
        if image.format == "TIFF":  # whether `size` is upright depends on Pillow's version
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        transpose, _, _ = _UPRIGHT[_orientation(image)]
    return (width, height) if transpose else (height, width)


def upright_turn(path: StrPath) -> tuple[bool, int, int]:
    """What `read_image` does to the stored pixels: whether it transposes, then its steps along rows and columns."""
    with _open(path) as (image, _):
        return _UPRIGHT[_orientation(image)]


def write_image(path: StrPath, array: np.ndarray) -> None:
    """Write grey or RGB, with alpha as a further channel if there is any. The ending sets the format."""
    data = encode_image(path, array)
    with atomic_write(path, durable=False) as file:
        file.write(data)


def encode_image(path: StrPath, array: np.ndarray) -> bytes:
    """The bytes that `write_image` would write. A format that would drop bits or alpha is refused."""
    suffix, planes = suffix_of(path), np.atleast_3d(array)
    if suffix not in IMAGE_SUFFIXES:
        raise InputError(f"Cannot write {path}: end its name in one of {', '.join(IMAGE_SUFFIXES)}.")
    if array.dtype not in (np.uint8, np.uint16) or array.ndim not in (2, 3) or planes.shape[2] > 4 or not array.size:
        raise InputError(
            f"Cannot write {path}: an image is uint8 or uint16 with 1 to 4 channels last, "
            f"but this is {array.dtype} of shape {array.shape}."
        )
    channels = planes.shape[2]
    if array.dtype == np.uint16 and suffix not in _HOLD_16_BITS:
        raise InputError(f"Cannot write {path}: {suffix} does not hold 16 bits. Use .png or .tif.")
    if channels in (2, 4) and suffix not in _HOLD_ALPHA:
        raise InputError(f"Cannot write {path}: {suffix} does not hold alpha. Use .png or .tif.")

    if channels == 2 and array.dtype == np.uint8 and suffix == ".png":  # OpenCV would make it RGBA
        buffer = io.BytesIO()
        Image.fromarray(planes).save(buffer, "PNG")
        return buffer.getvalue()
    with suppress(cv2.error):
        encoded, data = cv2.imencode(suffix.replace(".jfif", ".jpg"), planes.take(_TO_OPENCV[channels], axis=2))
        if encoded:
            return data.tobytes()
    raise InputError(f"Cannot write {path}: {suffix} does not hold an image of shape {array.shape}. Use .png.")


@contextmanager
def _open(path: StrPath) -> Iterator[tuple[Any, BinaryIO]]:
    """Parse the header, apply the limit, and name the file in whatever goes wrong until the block ends."""
    try:
        with open_to_read(path) as file, _ROOM, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise InputError(
                    f"{path} holds floating-point, signed or 32-bit pixels, whose range is anyone's guess. "
                    "Save it with 8 or 16 unsigned bits."
                )
            yield image, file
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} is too large: its header states more than the limit of {MAX_PIXELS:,} pixels. "
            "If the file is not damaged, cut it into parts."
        ) from None
    except UnidentifiedImageError:
        cause = "it is damaged, or not a PNG, JPEG, WebP, TIFF, BMP or PPM image of 8 or 16 bits"
        cause = cause if os.path.getsize(path) else "the file is empty"
        raise InputError(f"Cannot read {path}: {cause}. Replace or remove it.") from None
    except Exception as error:  # on damaged data the decoders raise errors of many types
        raise_if_out_of_memory(error)
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise InputError(f"Cannot read {path}: it is cut off or damaged ({error}). Replace or remove it.") from error


def _orientation(image: Any) -> int:
    with suppress(Exception):  # broken EXIF data does not spoil the pixels
        # A PNG's own `getexif` decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _UPRIGHT:
            return int(orientation)
    return 1


def _decode(image: Any, file: BinaryIO) -> np.ndarray:
    """Grey or RGB planes, then alpha if there is any."""
    _check_whole(image, file)
    white = _white_level(image)
    if white > 255 and image.mode != "CMYK":
        return _decode_deep(image, file, white)
    # libpng prints complaints about many colour profiles.
    plain = image.format == "JPEG" or (image.format == "PNG" and not {"transparency", "icc_profile"} & set(image.info))
    if plain and image.mode in ("L", "RGB"):
        return _decode_with_opencv(file)
    return _planes_of(image)


def _planes_of(image: Any) -> np.ndarray:
    grey = image.mode in _GREY_MODES
    mode = ("L" if grey else "RGB") + ("A" if image.has_transparency_data else "")
    planes = np.asarray(image if image.mode == mode else image.convert(mode))
    if image.mode in ("P", "PA") and (planes[..., :3] == planes[..., :1]).all():  # a palette of greys
        return planes[..., 2:]
    return planes


def _decode_with_opencv(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    planes = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if planes is None:
        raise ValueError("its pixels do not decode")
    if planes.ndim == 2:
        return planes[..., None]
    return cv2.cvtColor(planes, cv2.COLOR_BGR2RGB if planes.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=planes)


def _decode_deep(image: Any, file: BinaryIO, white: int) -> np.ndarray:
    """OpenCV hands over the stored samples, so what the header says about them is applied here."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PlanarConfiguration) == 2 and image.mode not in _GREY_MODES:
        raise InputError(f"{file.name} stores 16-bit channels one after another. Save it interleaved, or as PNG.")
    planes = _decode_with_opencv(file)
    if planes.dtype != np.uint16:
        raise ValueError("its 16-bit pixels do not decode")
    if image.format == "PPM" and white != 65535:
        return _stretch(planes, white)
    if image.format == "PNG" and image.tile[0][3].startswith("LA"):
        return planes[..., 2:]
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        return ~planes
    if tags.get(ExifTags.Base.ExtraSamples) == (1,):  # colour is multiplied by alpha
        planes[..., :3] = _stretch(planes[..., :3], np.maximum(planes[..., 3:], 1))
    return planes[..., :3] if image.mode in ("RGB", "RGBX") and "transparency" not in image.info else planes


def _stretch(planes: np.ndarray, white: int | np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(planes / white, 1) * 65535).astype(np.uint16)


def _white_level(image: Any) -> int:
    """The largest value that the file can store. Pillow's `mode` hides it for colour images."""
    if image.format == "TIFF":
        return 2 ** int(np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1))) - 1
    if image.format not in ("PNG", "PPM"):
        return 255
    layout = image.tile[0][3]
    if not isinstance(layout, str) and isinstance(layout[-1], int):
        return layout[-1]
    return 65535 if ";16" in layout else 255


def _check_whole(image: Any, file: BinaryIO) -> None:
    """Catch the damage that a decoder would paint over."""
    if image.format == "PNG":
        file.seek(0)
        Image.open(file, formats=["PNG"]).verify()
    elif image.format in ("JPEG", "MPO") and b"\xff\xd9" not in file.read():  # from the start of the pixel data
        raise ValueError("the JPEG has no end marker")

"""The one image reader and writer. Arrays are h x w x C, with colours in RGB order."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

import cv2
import numpy as np

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, atomic_write
from kairkit.core.folders import IMAGE_SUFFIXES, suffix_of
from kairkit.media.depth import DataRange, Unsuited, in_usual_range
from kairkit.media.formats import npy, png, tiff
from kairkit.media.formats.pillow import PillowFile
from kairkit.media.formats.series import MAX_PIXELS as MAX_PIXELS
from kairkit.media.formats.series import ImageFile, doubts_about, naming_faults
from kairkit.media.formats.tiff_writer import write_tiff
from kairkit.media.lmdb import open_stored
from kairkit.media.picture import Picture as Picture
from kairkit.media.picture import Turn, split_alpha

logger = logging.getLogger("train")

_TIFF = (".tif", ".tiff")
_HOLD_16_BITS = (".png", ".ppm", ".pgm")
_HOLD_ALPHA = (".png", ".webp")
_TO_OPENCV = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}


class Page(str):
    """One page of a file, for the readers here. As text it is the page's name, such as `stack#007.tif`.

    Args:
        number: From 0. None is the first as it is stored, whatever the file says of axes.
        count: The file's pages.
    """

    file: str
    number: int | None

    def __new__(cls, file: str, number: int | None = None, count: int = 1) -> "Page":
        stem, suffix = os.path.splitext(file)
        mark = "" if number is None or count == 1 else f"#{number + 1:0{len(str(count))}}"
        page = super().__new__(cls, stem + mark + suffix)
        page.file, page.number = file, number
        return page


def file_of(path: StrPath) -> str:
    return path.file if isinstance(path, Page) else os.fspath(path)


@contextmanager
def open_image(path: StrPath, channels: int | None = None, *, grey_pages: bool = False) -> Iterator[ImageFile]:
    """The file with its header read and its size checked. The content decides the format.

    Args:
        channels: Those of the network, which tell bands from pages where a file leaves that open.
        grey_pages: For one channel, each band that is no colour is a page.
    """
    name, first_only = file_of(path), isinstance(path, Page) and path.number is None
    with ExitStack() as stack:
        with naming_faults(name):
            image = _by_content(name, stack.enter_context(open_stored(name)), channels, grey_pages, first_only)
        image.require_usable()
        if not isinstance(image, PillowFile):
            doubts = (doubt for series in image.series for doubt in doubts_about(series, channels))
            image.notices += [f"{name} {doubt}" for doubt in dict.fromkeys(doubts)]
        yield image


def _by_content(name: str, file: BinaryIO, channels: int | None, grey_pages: bool, first_only: bool) -> ImageFile:
    start = file.read(len(npy.MAGIC))
    file.seek(0)
    if start == npy.MAGIC:
        return npy.NpyFile(name, file, channels, grey_pages)
    if not start.startswith(tiff.MAGICS):
        return PillowFile(name, file, channels)
    return tiff.TiffFile(name, file, channels, grey_pages, first_only)


def read_image(path: StrPath, n_channels: int | None = 3, data_range: DataRange = None) -> np.ndarray:
    """The upright image without alpha, with so many channels, or for None with those of the file.

    It is uint8 or uint16 if the file is and no `data_range` applies, and otherwise float32 in [0, 1].
    """
    if n_channels is not None and n_channels < 1:
        raise InputError(f"Cannot read {path} with n_channels {n_channels}: use 1 for grey or 3 for colour.")
    with _one_page(path, n_channels) as (image, page):
        name = image.name_of(page)
        return with_channels(in_usual_range(image.read(page).pixels, data_range, name), n_channels, name)


def with_channels(pixels: np.ndarray, n_channels: int | None, name: object) -> np.ndarray:
    if (bands := pixels.shape[2]) == n_channels or n_channels is None:
        return pixels
    require_bands(name, bands, n_channels)
    return np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if n_channels == 1 else cv2.COLOR_GRAY2RGB))


def require_bands(name: object, bands: int, channels: int) -> None:
    """Grey and colour turn into each other, and nothing else does."""
    if bands != channels and {bands, channels} != {1, 3}:
        raise Unsuited(
            f"{name} has {bands} band{'s' * (bands > 1)}, but n_channels is {channels}. "
            f"It needs a network with n_channels {bands}{', or 1 for each band alone' * (bands > 1)}."
        )


def read_picture(path: StrPath, channels: int | None = None) -> Picture:
    """The upright image with the values, the alpha and the metadata that its file has."""
    with _one_page(path, channels) as (image, page):
        return image.read(page, described=True)


@contextmanager
def _one_page(path: StrPath, channels: int | None) -> Iterator[tuple[ImageFile, int]]:
    with open_image(path, channels, grey_pages=True) as image:
        if not isinstance(path, Page):  # whoever listed the pages has said it, once
            image.announce()
            if image.n_pages > 1:
                logger.warning(f"{path} holds {image.n_pages:,} pages. Only the first is read.")
        yield image, getattr(path, "number", 0) or 0


def image_size(path: StrPath, n_channels: int | None = 3) -> tuple[int, int]:
    """The height and width that `read_image` would give, from the header alone."""
    with open_image(path, n_channels, grey_pages=True) as image:
        return image.series_of(getattr(path, "number", 0) or 0).size


def stored_type(path: StrPath, n_channels: int | None = 3) -> np.dtype:
    """That of the file's values, from the header alone."""
    with open_image(path, n_channels, grey_pages=True) as image:
        return image.series_of(getattr(path, "number", 0) or 0).dtype


def upright_turn(path: StrPath) -> Turn:
    """What `read_image` does to the stored pixels: whether it transposes, then its steps along rows and columns."""
    with open_image(path) as image:
        return image.series[0].turn


def suffix_for(dtype: np.dtype, bands: int) -> str:
    """PNG wherever it can hold an image of so many bands, with or without alpha."""
    return ".png" if dtype in (np.uint8, np.uint16) and bands in (1, 3) else ".tif"


def write_image(path: StrPath, array: np.ndarray) -> None:
    """Write grey or RGB, with alpha as a second or fourth channel. The ending sets the format.

    A TIFF takes numbers of any type, and more than four bands.
    """
    data = encode_image(path, array)
    with atomic_write(path, durable=False) as file:
        file.write(data)


def write_bands(path: StrPath, pixels: np.ndarray) -> None:
    """`write_image` for h x w x bands without alpha."""
    if suffix_of(path) not in _TIFF:
        return write_image(path, pixels)
    with atomic_write(path, durable=False) as file:
        write_tiff(file, Picture(pixels))


def encode_image(path: StrPath, array: np.ndarray) -> bytes:
    """The bytes that `write_image` would write. A format that would drop bits or alpha is refused."""
    suffix, planes = suffix_of(path), np.atleast_3d(array)
    if suffix not in IMAGE_SUFFIXES:
        raise InputError(f"Cannot write {path}: end its name in one of {', '.join(IMAGE_SUFFIXES)}.")
    channels, is_image = planes.shape[2], array.ndim in (2, 3) and array.size
    if suffix in _TIFF and is_image and array.dtype.kind in "uif":
        write_tiff(buffer := io.BytesIO(), split_alpha(planes))
        return buffer.getvalue()
    if array.dtype not in (np.uint8, np.uint16) or not is_image or channels > 4:
        raise InputError(
            f"Cannot write {path}: an image is uint8 or uint16 with 1 to 4 channels last, unless it is a .tif, "
            f"but this is {array.dtype} of shape {array.shape}."
        )
    if array.dtype == np.uint16 and suffix not in _HOLD_16_BITS:
        raise InputError(f"Cannot write {path}: {suffix} does not hold 16 bits. Use .png or .tif.")
    if channels in (2, 4) and suffix not in _HOLD_ALPHA:
        raise InputError(f"Cannot write {path}: {suffix} does not hold alpha. Use .png or .tif.")

    if channels == 2 and suffix == ".png":
        return png.encode_grey_with_alpha(planes)
    with suppress(cv2.error):
        encoded, data = cv2.imencode(suffix.replace(".jfif", ".jpg"), planes.take(_TO_OPENCV[channels], axis=2))
        if encoded:
            return data.tobytes()
    raise InputError(f"Cannot write {path}: {suffix} does not hold an image of shape {array.shape}. Use .png.")

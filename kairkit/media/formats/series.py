"""What the readers of all formats share: which axes of an array are pages and which bands, and the limit on size."""

import logging
import math
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from kairkit.core.errors import InputError, raise_if_out_of_memory
from kairkit.media.metadata import Metadata
from kairkit.media.picture import UNTURNED, Picture, Turn, own, split_alpha, turned

MAX_PIXELS = 500_000_000
MAX_VALUES = 2_000_000_000
MAX_PAGES = 1_000_000

_MOST_UNNAMED_BANDS = 16

logger = logging.getLogger("train")

Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class Series:
    """Pages of one size and type: an array whose axes are Y, X, at most one of bands, and any that count pages."""

    shape: tuple[int, ...]
    axes: str
    """By tifffile's letters. Q is an axis without a name."""
    dtype: np.dtype
    band_axis: int | None = None
    is_colour: bool = False
    """Whether the first three bands are red, green and blue."""
    has_alpha: bool = False
    """Whether the last band is alpha."""
    turn: Turn = UNTURNED
    left_out: int = 0
    """Bands after blue that are not read, and that `shape` does not count."""
    is_planar: bool = False
    """Whether the file has the bands, here the last axis, one after another."""

    @property
    def bands(self) -> int:
        """With alpha."""
        return 1 if self.band_axis is None else self.shape[self.band_axis]

    @property
    def size(self) -> tuple[int, int]:
        """The upright height and width."""
        height, width = (self.shape[self.axes.index(letter)] for letter in "YX")
        return (width, height) if self.turn[0] else (height, width)

    @property
    def page_axes(self) -> list[int]:
        return [axis for axis, letter in enumerate(self.axes) if letter not in "YX" and axis != self.band_axis]

    @property
    def page_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.page_axes)

    def index(self, page: int) -> Index:
        chosen: dict[int | None, int | slice] = {self.band_axis: slice(self.bands)}
        chosen.update(zip(self.page_axes, map(int, np.unravel_index(page, self.page_shape))))
        return tuple(chosen.get(axis, slice(None)) for axis in range(len(self.shape)))

    def planes(self, part: np.ndarray) -> np.ndarray:
        """What `index` cuts out, as h x w x bands and upright."""
        order = [self.axes.index("Y"), self.axes.index("X"), *([] if self.band_axis is None else [self.band_axis])]
        return turned(np.atleast_3d(part.transpose([sorted(order).index(axis) for axis in order])), self.turn)

    def for_channels(self, channels: int | None, grey_pages: bool) -> "Series":
        """As a network of so many channels takes it. With `grey_pages`, a grey one gets each band as a page."""
        series = self if self.band_axis is not None else self._with_bands(channels)
        if series.is_colour and channels in (1, 3) and series.bands - series.has_alpha > 3:
            shape = tuple(3 if axis == series.band_axis else length for axis, length in enumerate(series.shape))
            return replace(series, shape=shape, left_out=series.bands - 3)
        if channels == 1 and grey_pages and not (series.is_colour or series.has_alpha):
            return replace(series, band_axis=None)
        return series

    def _with_bands(self, channels: int | None) -> "Series":
        if self.axes.endswith("QYX") and _could_be_bands(self.shape[-3:], channels):
            is_colour = self.shape[-1] == 3 or (self.shape[-1], self.dtype) == (4, np.uint8)
            return replace(
                self,
                axes=f"{self.axes[:-3]}YXS",
                band_axis=len(self.shape) - 1,
                is_colour=is_colour,
                has_alpha=is_colour and self.shape[-1] == 4,
            )
        if "C" in self.axes:
            axis = self.axes.index("C")
        elif self.axes[-3:] in ("QYX", "IYX") and channels != 3:  # three plain pages are a stack, and no colour photo
            axis = len(self.axes) - 3
        else:
            return self
        return replace(self, band_axis=axis) if self.shape[axis] == channels != 1 else self


def doubts_about(series: Series, channels: int | None) -> Iterator[str]:
    """Where a TIFF or an array may not be read as its owner means it. Each text follows the file's name."""
    if series.left_out:
        yield (
            f"has {series.left_out + 3} bands, and those after red, green and blue are left out. "
            f"A network with n_channels {series.left_out + 3} takes them all."
        )
    if series.is_planar and series.is_colour and channels == 1:
        yield (
            f"is marked as one colour image in {series.bands} planes, as tifffile marks any array of 3 or 4 pages. "
            'If they are pages, save it with photometric="minisblack".'
        )
    if series.has_alpha and channels in (1, 3):
        yield (
            "has its last band marked as alpha, so the network does not get that. If it is data, set n_channels to "
            f"{series.bands}, or save it without that mark."
        )
    if series.axes == "QYX" and series.band_axis is None:
        pages, height, width = series.shape
        if width < min(pages, height) or pages == height != width:
            yield (
                f"is read as {pages:,} pages of height {height:,} and width {width:,}. If its last axis counts bands "
                "or pages, save it with that axis first."
            )


def _could_be_bands(shape: Sequence[int], channels: int | None) -> bool:
    """Whether the last of three unnamed axes is more likely bands than a width."""
    *others, last = shape
    return last == channels or last <= 4 or (last <= _MOST_UNNAMED_BANDS and 2 * last < min(others))


class ImageFile(ABC):
    """An open file whose header is read. Pages are numbered from 0, through all its series."""

    series: Sequence[Series]
    flavour: str | None = None
    """`imagej` or `ome`."""

    def __init__(self, path: str, channels: int | None) -> None:
        self.path, self.channels = path, channels
        self.notices: list[str] = []
        """What the user should hear of."""

    @abstractmethod
    def cut(self, number: int, index: Index) -> np.ndarray:
        """A part of the series of this number."""

    def describe(self, number: int) -> tuple[bytes | None, Metadata]:
        """The colour profile and the metadata of the series of this number."""
        return None, Metadata()

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(math.prod(series.page_shape) for series in self.series)]

    @property
    def n_pages(self) -> int:
        return self._starts[-1]

    def pages_of(self, number: int) -> range:
        return range(self._starts[number], self._starts[number + 1])

    @property
    def is_georeferenced(self) -> bool:
        return False

    def announce(self) -> None:
        for notice in self.notices:
            logger.warning(notice)

    def series_of(self, page: int) -> Series:
        return self.series[self._number_of(page)]

    def name_of(self, page: int) -> str:
        return f"page {page + 1:,} of {self.path}" if self.n_pages > 1 else self.path

    def read(self, page: int = 0, *, described: bool = False) -> Picture:
        number = self._number_of(page)
        with naming_faults(self.name_of(page)):
            picture = self._picture(number, page - self._starts[number]).for_channels(self.channels)
            if described:
                icc_profile, metadata = self.describe(number)
                picture = replace(picture, icc_profile=icc_profile, metadata=metadata)
        for plane in (picture.pixels, picture.alpha):
            if plane is not None and plane.dtype.kind == "f" and not (finite := np.isfinite(plane)).all():
                raise InputError(
                    f"{self.name_of(page)} holds NaN or infinity in {finite.size - finite.sum():,} of its "
                    f"{finite.size:,} values. Fill them in, or cut them off."
                )
        return picture

    def _picture(self, number: int, page: int) -> Picture:
        series = self.series[number]
        planes = series.planes(self.cut(number, series.index(page)))
        return split_alpha(planes) if series.has_alpha else Picture(own(planes))

    def _number_of(self, page: int) -> int:
        if page >= self.n_pages:
            raise InputError(f"{self.path} has changed: it no longer has a page {page + 1:,}.")
        return bisect_right(self._starts, page) - 1

    def require_usable(self) -> None:
        """From the header alone."""
        values = sum(math.prod(series.shape) for series in self.series)
        most = os.environ.get("KAIRKIT_MAX_VALUES") or str(MAX_VALUES)
        if not most.isdecimal():
            raise InputError(f'KAIRKIT_MAX_VALUES is "{most}". It should be a whole number, such as 8000000000.')
        if max(math.prod(series.size) for series in self.series) > MAX_PIXELS:
            raise too_large(self.path, f"{MAX_PIXELS:,} pixels")
        if self.n_pages > MAX_PAGES:
            raise too_large(self.path, f"{MAX_PAGES:,} pages")
        if values > int(most):
            limit = f"{int(most):,} values, over all bands and pages"
            raise too_large(self.path, limit, f", or set KAIRKIT_MAX_VALUES to {values} or more")
        for series in self.series:
            if series.dtype.kind not in "uif":
                raise unusable(self.path, f"its values are {series.dtype}, and no plain numbers")
            if not math.prod(series.shape):
                raise unusable(self.path, "it has no pixels")


class Unusable(InputError):
    """A file that shows no damage, and that kairkit cannot use."""


def unusable(path: str, cause: str, remedy: str = "Save it as PNG or as a plain TIFF.") -> Unusable:
    return Unusable(f"Cannot use {path}, though it looks sound: {cause}. {remedy}")


def too_large(path: str, limit: str, otherwise: str = "") -> InputError:
    return InputError(
        f"{path} is too large: its header states more than the limit of {limit}. Cut it into parts{otherwise}."
    )


@contextmanager
def naming_faults(name: Any) -> Iterator[None]:
    """Around a decoder, which raises errors of many types on damaged data."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from error
        raise InputError(f"Cannot read {name}: it is cut off or damaged ({error}). Replace or remove it.") from error

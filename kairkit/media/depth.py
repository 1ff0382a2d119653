"""Between a file's values and the scale of [0, 1] that networks see."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kairkit.core.errors import InputError

DataRange = float | Sequence[float] | None
"""The option `data_range`: white, or black and white."""

SAMPLE_KEY = "stored_depth"
"""A test sample whose target has more than 8 bits holds `Depth.text` under this key."""

_ROUNDING = 1e-4  # by which floats may pass 0 and 1


class Unsuited(InputError):
    """A sound image whose values or bands need other options."""


@dataclass(frozen=True)
class Depth:
    dtype: np.dtype
    black: float
    white: float
    is_given: bool = False
    """Whether `data_range` says so, and not the type."""

    @classmethod
    def of(cls, dtype: np.dtype, data_range: DataRange = None) -> "Depth":
        """8 bits always go from 0 to 255, so that ordinary photos mix with the data that the range is for."""
        if data_range is None or dtype == np.uint8:
            return cls(dtype, 0, 1 if dtype.kind == "f" else np.iinfo(dtype).max)
        black, white = data_range if isinstance(data_range, Sequence) else (0, data_range)
        return cls(dtype, black, white, is_given=True)

    @classmethod
    def checked(cls, pixels: np.ndarray, data_range: DataRange, name: object) -> "Depth":
        """`of` these pixels, unless they need a `data_range`, or another."""
        depth = cls.of(pixels.dtype, data_range)
        if depth.is_plain:
            return depth
        least, greatest = float(pixels.min()), float(pixels.max())
        if depth.is_given:  # noise may pass the range, but not by as much again
            fits = depth.black - depth.span <= least and greatest <= depth.white + depth.span
            fault = f"far beyond the data_range of {depth.black:g} to {depth.white:g}"
            if not fits and pixels.dtype == np.uint16 and not (pixels & 3).any():
                fault += " (files that pack fewer bits are scaled up to 16, for a range of 65535)"
        else:
            fits = pixels.dtype.kind == "f" and least >= -_ROUNDING and greatest <= 1 + _ROUNDING
            fault = "and only floats within [0, 1] and 8 or 16 unsigned bits need no range"
        if fits:
            return depth
        raise Unsuited(
            f"{name} holds {pixels.dtype} values from {least:g} to {greatest:g}, {fault}. "
            "Set data_range to [black, white], the span of all your data."
        )

    @classmethod
    def from_text(cls, text: str) -> "Depth":
        dtype, *ends = text.split()
        return cls.of(np.dtype(dtype), [float(end) for end in ends] or None)

    @property
    def text(self) -> str:
        return f"{self.dtype} {self.black} {self.white}" if self.is_given else str(self.dtype)

    @property
    def span(self) -> float:
        return self.white - self.black

    @property
    def is_plain(self) -> bool:
        """Whether the type alone tells the range of any values."""
        return not self.is_given and self.dtype in (np.uint8, np.uint16)

    def describe(self) -> str:
        kind = "float" if self.dtype.kind == "f" else f"{8 * self.dtype.itemsize} bit"
        return f"{kind}, from {self.black:g} to {self.white:g}" if self.is_given else kind

    def to_unit(self, pixels: np.ndarray) -> np.ndarray:
        """A new array in float32, unclipped."""
        values = pixels.astype(np.promote_types(pixels.dtype, np.float32), order="C")
        values -= self.black
        values /= self.span
        return values.astype(np.float32, copy=False)

    def limits(self, values: np.ndarray) -> tuple[float, float]:
        """What a result is clipped to: [0, 1], and under a given range also all that these `values` reach."""
        return (min(float(values.min()), 0), max(float(values.max()), 1)) if self.is_given else (0, 1)

    def from_unit(self, values: np.ndarray, limits: tuple[float, float] = (0, 1)) -> np.ndarray:
        levels: np.ndarray = values.astype(np.float32 if self.is_plain else np.float64, order="C")
        levels.clip(*limits, out=levels)
        levels *= self.span
        levels += self.black
        ends = np.finfo(self.dtype) if self.dtype.kind == "f" else np.iinfo(self.dtype)
        return (levels if self.dtype.kind == "f" else levels.round()).clip(ends.min, ends.max).astype(self.dtype)


EIGHT_BITS = Depth.of(np.dtype(np.uint8))


def in_usual_range(pixels: np.ndarray, data_range: DataRange, name: object) -> np.ndarray:
    """uint8 or uint16 that fill their type, as they are. Anything else as float32 in [0, 1]."""
    depth = Depth.checked(pixels, data_range, name)
    return pixels if depth.is_plain else depth.to_unit(pixels)

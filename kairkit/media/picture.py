"""One image in memory, with all of its file that a faithful copy needs."""

from dataclasses import dataclass, field, replace

import numpy as np

from kairkit.media.metadata import Metadata

Turn = tuple[bool, int, int]
"""Whether to transpose, then the step along rows and the step along columns."""

# By EXIF orientation.
TURNS: dict[int, Turn] = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
UNTURNED = TURNS[1]


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    """h x w x bands, with the values as stored."""
    alpha: np.ndarray | None = None
    """h x w x 1, of the same type as the pixels."""
    icc_profile: bytes | None = None
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def planes(self) -> np.ndarray:
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    @property
    def rgb(self) -> np.ndarray:
        return self.pixels.repeat(3, axis=2) if self.pixels.shape[2] == 1 else self.pixels

    def stripped(self) -> "Picture":
        return replace(self, metadata=self.metadata.stripped())

    def for_channels(self, channels: int | None) -> "Picture":
        """Alpha is a band like the others to a network that takes it, as many programs mark any fourth band so."""
        if self.alpha is None or channels != self.pixels.shape[2] + 1:
            return self
        return replace(self, pixels=self.planes, alpha=None)


def split_alpha(planes: np.ndarray, icc_profile: bytes | None = None) -> Picture:
    """From h x w x C, where the last of two or four channels is alpha."""
    if planes.shape[2] not in (2, 4):
        return Picture(own(planes), None, icc_profile)
    return Picture(own(planes[..., :-1]), planes[..., -1:].copy(), icc_profile)


def own(array: np.ndarray) -> np.ndarray:
    """Contiguous, writable and in this machine's byte order, copied only if it is not."""
    return np.require(array, array.dtype.newbyteorder("="), ("C", "W", "E"))


def turned(planes: np.ndarray, turn: Turn) -> np.ndarray:
    transpose, row_step, column_step = turn
    return (planes.swapaxes(0, 1) if transpose else planes)[::row_step, ::column_step]


def turned_back(planes: np.ndarray, turn: Turn) -> np.ndarray:
    transpose, row_step, column_step = turn
    return turned(planes[::row_step, ::column_step], (transpose, 1, 1))

"""A model as a function of a clip's frames, which come and go one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ClipRestorer:
    restore: Callable[[Iterator[Tensor]], Iterator[Tensor]]
    """From one clip's frames, C x h x w in [0, 1] and of one size, to the results. It reads a chunk ahead."""
    interpolates: bool = False
    """It also gives a frame between each two, so that n frames become 2n - 1."""

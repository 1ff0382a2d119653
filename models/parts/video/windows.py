"""Cutting a clip, N x T x h x w x C, into shifted windows in time and space (Liu et al., 2022)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Window = tuple[int, int, int]
"""Frames, rows and columns."""

_AXES = (1, 2, 3)


def token_positions(window: Sequence[int], device: torch.device | None = None) -> Tensor:
    """tokens x 3."""
    return torch.cartesian_prod(*(torch.arange(side, device=device) for side in window))


class Windows:
    """The windows of clips of one size. Along an axis that one window covers, it shrinks to fit and does not shift."""

    def __init__(self, size: Sequence[int], window: Window, shifted: bool) -> None:
        self.size = size
        self.window = [min(side, length) for side, length in zip(window, size)]
        self.shift = [side // 2 if shifted and length > side else 0 for side, length in zip(window, size)]
        self.counts = [-(-length // side) for side, length in zip(self.window, size)]

    def cut(self, clip: Tensor) -> Tensor:
        """To N x (three axes of windows) x tokens x C, padded with zeros."""
        frames, rows, columns = (-length % side for side, length in zip(self.window, self.size))
        if frames or rows or columns:
            clip = F.pad(clip, (0, 0, 0, columns, 0, rows, 0, frames))
        if any(self.shift):
            clip = clip.roll([-shift for shift in self.shift], _AXES)
        split = (number for axis in zip(self.counts, self.window) for number in axis)
        return clip.reshape(len(clip), *split, -1).permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)

    def join(self, windows: Tensor) -> Tensor:
        padded = (count * side for count, side in zip(self.counts, self.window))
        clip = windows.unflatten(4, self.window).permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(len(windows), *padded, -1)
        if any(self.shift):
            clip = clip.roll(self.shift, _AXES)
        return clip[:, : self.size[0], : self.size[1], : self.size[2]]

    def with_masks(self, attention: Callable[[Tensor, Tensor], Tensor], windows: Tensor) -> Tensor:
        """Run `attention` on count x tokens x C, with the mask, tokens x tokens, that these windows share.

        A mask parts the tokens that only the shift brought together, and those lie in the last window of an axis. So
        there are at most eight masks. One for each window would take gigabytes on a long clip.
        """
        positions = token_positions(self.window, windows.device)

        def run(part: Tensor, zones: Tensor, axes: list[int]) -> Tensor:
            if not axes:
                mask = torch.where(zones[:, None] == zones, 0.0, -100.0)
                return attention(part.flatten(0, 3), mask).unflatten(0, part.shape[:4])
            axis, *rest = axes
            inner, last = part.split([self.counts[axis] - 1, 1], dim=axis + 1)
            wrapped = positions[:, axis] >= self.window[axis] - self.shift[axis]
            return torch.cat([run(inner, zones, rest), run(last, 2 * zones + wrapped, rest)], dim=axis + 1)

        return run(windows, torch.zeros_like(positions[:, 0]), [axis for axis in range(3) if self.shift[axis]])

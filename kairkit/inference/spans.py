"""How an axis, in space or in time, is cut into pieces, and how their results add up to the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kairkit.nn.limits import Limits


class Span(Protocol):
    """A piece. Of its result, the part `in_tile` is multiplied by `weights` and added at `in_output`."""

    @property
    def seen(self) -> slice: ...
    def weights(self, scale: int, like: Tensor) -> Tensor: ...
    def in_output(self, scale: int) -> slice: ...
    def in_tile(self, scale: int) -> slice: ...


@dataclass(frozen=True)
class FadingSpan:
    """In input pixels or frames. It fades in over `fade_in` of them and out over `fade_out`."""

    seen: slice
    kept: slice
    fade_in: int
    fade_out: int

    def weights(self, scale: int, like: Tensor) -> Tensor:
        length = self.kept.stop - self.kept.start
        centres = (torch.arange(length * scale, device=like.device) + 0.5) / scale
        # Without a fade the quotient is infinite, and the weight 1.
        return torch.minimum(centres / self.fade_in, (length - centres) / self.fade_out).clamp(max=1)

    def in_output(self, scale: int) -> slice:
        return slice(self.kept.start * scale, self.kept.stop * scale)

    def in_tile(self, scale: int) -> slice:
        return slice((self.kept.start - self.seen.start) * scale, (self.kept.stop - self.seen.start) * scale)


class Cutting:
    """Tiles that see `overlap` beyond their sides. If that covers the reach they abut; if not, they cross-fade."""

    def __init__(self, tile: int, overlap: int, limits: Limits) -> None:
        exact = limits.reach is not None and overlap >= limits.reach
        period = math.lcm(limits.grid, limits.multiple)
        self.tile, self.overlap = round_up(max(tile, limits.minimum), period), round_up(overlap, period)
        self._fade = 0 if exact else min(self.overlap, self.tile) // 2
        # No cut so near the end that the tile before it sees the rest anyway, or the last is too small for the network.
        self.uncut_end = max(self.overlap, limits.minimum - 1)

    def spans(self, length: int) -> list[FadingSpan]:
        return [self.span(start, length) for start in range(0, max(length - self.uncut_end, 1), self.tile)]

    def span(self, start: int, length: int) -> FadingSpan:
        stop = start + self.tile if start + self.tile < length - self.uncut_end else length
        before, after = (self._fade if start > 0 else 0), (self._fade if stop < length else 0)
        seen = slice(max(0, start - self.overlap), min(length, stop + self.overlap))
        return FadingSpan(seen, slice(start - before, stop + after), 2 * before, 2 * after)


@dataclass(frozen=True)
class _AveragedSpan:
    seen: slice
    among: Sequence[slice]
    trim: int

    def weights(self, scale: int, like: Tensor) -> Tensor:
        own = self.in_output(scale)
        places = torch.arange(own.start, own.stop, device=like.device)
        kept = (self._kept(seen, scale) for seen in self.among)
        return 1 / torch.stack([(places >= other.start) & (places < other.stop) for other in kept]).sum(0)

    def in_output(self, scale: int) -> slice:
        return self._kept(self.seen, scale)

    def in_tile(self, scale: int) -> slice:
        own, start = self.in_output(scale), self.seen.start * scale
        return slice(own.start - start, own.stop - start)

    def _kept(self, seen: slice, scale: int) -> slice:
        before, after = self.trim // 2 * (seen != self.among[0]), -(-self.trim // 2) * (seen != self.among[-1])
        return slice(seen.start * scale + before, seen.stop * scale - after)


def averaged_spans(length: int, piece: int, overlap: int, trim: int = 0) -> list[Span]:
    """As the video papers cut: equal pieces, the last flush with the end, and a plain mean where they overlap.

    At each seam the two pieces together lose `trim` pixels of their results, whatever the scale.
    """
    starts = [*range(0, length - piece, piece - overlap), max(0, length - piece)] if piece < length else [0]
    pieces = [slice(start, min(start + piece, length)) for start in starts]
    return [_AveragedSpan(seen, pieces, trim) for seen in pieces]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

"""Running a video network on a clip of any length and size: by the papers' protocol, or as a stream of frames."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from kairkit.config.schema import Options
from kairkit.core.errors import InputError
from kairkit.inference.frames import ClipRestorer
from kairkit.inference.spans import Cutting, Span, averaged_spans, round_up
from kairkit.inference.tiling import Forward, run_network, run_tiles, scale_of, self_ensemble
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.limits import ClipLimits, Limits

Stacked = Callable[[list[Tensor]], Tensor]
"""From frames to their results, T x C x h x w."""

_OVERLAP_FOR_UNKNOWN_REACH = 4  # frames


class ChunkOptions(Options):
    chunk: PositiveInt = 16
    """Frames that each pass over a video gives. Memory grows with it, and not with the video's length."""
    chunk_overlap: NonNegativeInt | None = None
    """Frames that a chunk sees beyond each of its ends. By default the network's reach in time, or 4."""


class SequenceOptions(Options):
    pad_seq: bool = False
    """Repeat a test clip's last frame, and drop its result."""
    flip_seq: bool = False
    """Append the reversed clip, and average the two results for each frame."""
    center_frame_only: bool = False
    """Score and save the middle frame alone."""


class ProtocolOptions(SequenceOptions):
    num_frame_testing: NonNegativeInt | None = None
    """Score clips in chunks of so many frames; 0: whole. By default whole, unless chunks give the same result."""
    num_frame_overlapping: NonNegativeInt = 2
    """Frames that two such chunks share."""
    size_patch_testing: NonNegativeInt | None = None
    """Score clips in tiles of this side; 0: whole. By default, or with `test.tile`, they are tiled as photos are."""
    size_patch_overlapping: NonNegativeInt = 20
    """Pixels that two such tiles share."""
    save_img: bool = False
    """Save every frame at each validation."""

    @classmethod
    def of(cls, opt: Mapping[str, Any]) -> "ProtocolOptions":
        """KAIR reads the three flags from `train`, though its files have them in `val`."""
        flags = SequenceOptions.read(opt.get("train"), where="train").model_dump()
        return cls.read(flags | {k: v for k, v in (opt.get("val") or {}).items() if v is not None}, where="val")

    def describe(self, test: TestOptions) -> list[str]:
        frames, side = self.num_frame_testing, self.size_patch_testing if test.tile is None else None
        parts = [f"chunks of {frames} frames that share {self.num_frame_overlapping}"] * bool(frames)
        parts += [f"tiles of {side} that share {self.size_patch_overlapping}"] * bool(side)
        return parts + [flag for flag in SequenceOptions.model_fields if getattr(self, flag)]

    @model_validator(mode="after")
    def _pieces_advance(self) -> "ProtocolOptions":
        for kind in ("num_frame", "size_patch"):
            piece, overlap = getattr(self, f"{kind}_testing"), getattr(self, f"{kind}_overlapping")
            if piece and piece <= overlap:
                raise ValueError(f"{kind}_testing: should be more than {kind}_overlapping, which is {overlap}")
        return self


class ClipRunner:
    """`forward` maps N x T x C x h x w to its result. Gradient tracking is left to the caller."""

    def __init__(self, forward: Forward, limits: Limits, test: TestOptions, chunks: ChunkOptions) -> None:
        self._forward, self._test, self._chunks = forward, test, chunks
        self.limits = limits if isinstance(limits, ClipLimits) else ClipLimits(**vars(limits))

    def by_protocol(self, L: Tensor, protocol: ProtocolOptions) -> Tensor:
        """The result for a test clip, as the papers take it."""
        length = L.shape[1]
        forward = partial(self._in_tiles, protocol=protocol)
        if needed := self.limits.interpolates_from:
            if length != needed:
                raise InputError(f"netG interpolates from {needed} frames, but the test set gives {length}.")
            return forward(L)
        L = _mirrored(L, 1, length + protocol.pad_seq)
        if protocol.flip_seq:
            there, back = self._in_chunks(forward, _mirrored(L, 1, 2 * L.shape[1]), protocol).chunk(2, 1)
            return ((there + back.flip(1)) / 2)[:, :length]
        return self._in_chunks(forward, L, protocol)[:, :length]

    def restorer(self, feed: Forward) -> ClipRestorer:
        """For clips of any length, held one chunk at a time. `feed` makes a chunk into `forward`'s input."""

        def forward(held: list[Tensor]) -> Tensor:
            return self._in_tiles(feed(torch.stack(held)[None]), ProtocolOptions())[0]

        if count := self.limits.interpolates_from:
            if count % 2:
                raise InputError(f"netG gives the middle one of {count} frames, which lies between no two of a video.")
            return ClipRestorer(partial(_interpolated, forward, count=count), interpolates=True)
        return ClipRestorer(partial(_in_fading_chunks, forward, cutting=self._cutting()))

    def _cutting(self) -> Cutting:
        overlap, reach = self._chunks.chunk_overlap, self.limits.frames.reach
        if overlap is None:
            overlap = _OVERLAP_FOR_UNKNOWN_REACH if reach is None else reach
        return Cutting(self._chunks.chunk, overlap, self.limits.frames)

    def _in_chunks(self, forward: Forward, L: Tensor, protocol: ProtocolOptions) -> Tensor:
        length, piece = L.shape[1], protocol.num_frame_testing
        spans: Sequence[Span]
        if piece:
            spans = averaged_spans(length, piece, protocol.num_frame_overlapping)
        elif piece is None and self.limits.frames.reach is not None:
            spans = self._cutting().spans(length)
        else:
            return forward(_mirrored(L, 1, round_up(length, self.limits.window[0])))[:, :length]
        E = L.new_empty(0)
        for span in spans:
            part = forward(L[:, span.seen])[:, span.in_tile(1)]
            E = E if E.numel() else part.new_zeros(len(L), length, *part.shape[2:])
            E[:, span.in_output(1)] += span.weights(1, E)[:, None, None, None] * part
        return E

    def _in_tiles(self, L: Tensor, protocol: ProtocolOptions) -> Tensor:
        test, side, overlap = self._test, protocol.size_patch_testing, protocol.size_patch_overlapping

        def averaged(clip: Tensor) -> Tensor:
            rows, columns = (averaged_spans(length, side or 0, overlap, trim=overlap) for length in clip.shape[-2:])
            return run_tiles(self._run_padded, clip, Limits(), rows, columns)

        if side and test.tile is None:
            return self_ensemble(averaged, L) if test.x8 else averaged(L)
        grid = math.lcm(self.limits.grid, self.limits.multiple, test.pad_to)
        return run_network(
            partial(self._run_padded, window=self.limits.window[1:]),
            L,
            replace(self.limits, multiple=1, minimum=1, grid=grid),
            tile=side if test.tile is None else test.tile,
            overlap=test.tile_overlap,
            x8=test.x8,
        )

    def _run_padded(self, L: Tensor, window: tuple[int, ...] = (1, 1)) -> Tensor:
        """Mirror a piece up to what the network accepts, and crop its result."""
        limits, (length, _, height, width) = self.limits, L.shape[1:]
        if not limits.interpolates_from:
            L = _mirrored(L, 1, round_up(max(length, limits.frames.minimum), limits.frames.multiple))
        for axis, side in zip((3, 4), window):
            multiple = math.lcm(limits.multiple, side, self._test.pad_to)
            L = _mirrored(L, axis, round_up(max(L.shape[axis], limits.minimum), multiple))
        E = self._forward(L)
        if E.ndim != 5 or E.shape[1] != (1 if limits.interpolates_from else L.shape[1]):
            raise InputError(
                f"netG turned a clip of {list(L.shape)} into {list(E.shape)}. It should give a frame for each, as "
                "N x T x C x h x w, or else state `interpolates_from` in its `limits`."
            )
        scale = scale_of(E, *L.shape[-2:])
        return E[:, :length, :, : height * scale, : width * scale]


def _mirrored(x: Tensor, axis: int, length: int) -> Tensor:
    """Extended to `length` as in a b c c b a a b, however short it is."""
    if length == (own := x.shape[axis]):
        return x
    places = torch.arange(length, device=x.device) % (2 * own)
    return x.index_select(axis, torch.minimum(places, 2 * own - 1 - places))


def _in_fading_chunks(forward: Stacked, frames: Iterator[Tensor], cutting: Cutting) -> Iterator[Tensor]:
    held: list[Tensor] = []
    first = start = 0  # the numbers of `held[0]` and of the chunk's first frame
    fading: Tensor | float = 0
    while True:
        # One frame beyond what the chunk could take in tells whether it is the last.
        held += islice(frames, start + cutting.tile + cutting.uncut_end + 1 - first - len(held))
        if not held:
            return
        span = cutting.span(start, first + len(held))
        E = forward(held[: span.seen.stop - first])[span.in_tile(1)]
        E = span.weights(1, E)[:, None, None, None] * E
        E[: span.fade_in] += fading
        done = len(E) - span.fade_out
        fading = E[done:].clone()
        yield from E[:done]
        if span.seen.stop == first + len(held):
            return
        start += cutting.tile
        passed = max(start - cutting.overlap, 0) - first
        held, first = held[passed:], first + passed


def _interpolated(forward: Stacked, frames: Iterator[Tensor], count: int) -> Iterator[Tensor]:
    """Each frame, and one between each two. At the clip's ends, the first or last frame stands in for those beyond."""
    if (first := next(frames, None)) is None:
        return
    yield first
    held = deque([first] * (count // 2), count)
    for frame in chain(frames, [None] * (count - count // 2 - 1)):
        held.append(held[-1] if frame is None else frame)
        if len(held) == count:
            yield forward(list(held))[0]
            yield held[count // 2]

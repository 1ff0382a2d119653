"""The one routine that runs an image-to-image network on any size: padding, tiles and self-ensemble."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch
import torch.nn.functional as F

from kairkit.core.backends import backend_of
from kairkit.core.errors import InputError, RunError
from kairkit.inference.spans import Cutting, Span, round_up
from kairkit.media.arrays import INVERSE_MODE, augment_img_tensor
from kairkit.nn.limits import Limits

logger = logging.getLogger("train")

Forward = Callable[[torch.Tensor], torch.Tensor]

_ALWAYS_WHOLE = 256**2  # pixels
_LARGEST_WHOLE_ON_CPU = 2048**2  # pixels; covers the benchmarks, whose published scores are of whole images
_TILE_BYTES_ON_CPU = 256 << 20
_SMALLEST_WINDOW = 256
_SMALLEST_TILE = 32
_OVERLAP_FOR_UNKNOWN_REACH = 32

# Rough peak memory: four live maps of 64 floats at the output's size, and more for attention at the input's.
_BYTES_PER_OUTPUT_PIXEL = 1024
_BYTES_PER_ATTENDING_PIXEL = 6144


def run_network(
    forward: Forward,
    L: torch.Tensor,
    limits: Limits,
    *,
    tile: int | None = None,
    overlap: int | None = None,
    x8: bool = False,
    mirror_to: int = 1,
) -> torch.Tensor:
    """`forward(L)` for N x C x h x w of any height and width. Gradient tracking is left to the caller.

    Each tile gives `tile` x `tile` input pixels of the result, and sees `overlap` more on each side: by default the
    network's reach, so that tiles give the result of the whole. `tile=None` tiles only an image that would not fit
    in memory, and 0 never tiles. `x8` averages over the eight flips and quarter turns. With `mirror_to`, whatever the
    network gets is first mirrored to a multiple of that.
    """
    if mirror_to > 1:
        forward = partial(run_padded, forward, limits=Limits(multiple=mirror_to), mirror=True)
        limits = replace(limits, grid=math.lcm(limits.grid, mirror_to))
    if min(tile or 0, overlap or 0) < 0:
        raise InputError(f"The tile ({tile}) and its overlap ({overlap}) cannot be negative. A tile of 0 means none.")
    if x8:
        return self_ensemble(partial(run_network, forward, limits=limits, tile=tile, overlap=overlap), L)
    if tile == 0:
        return run_padded(forward, L, limits)

    if overlap is None:
        overlap = _OVERLAP_FOR_UNKNOWN_REACH if limits.reach is None else limits.reach
    if tile is None and L.shape[-2:].numel() > _ALWAYS_WHOLE:
        if limits.scale is None:
            corner = L[:1, ..., :_SMALLEST_TILE, :_SMALLEST_TILE]
            limits = replace(limits, scale=run_padded(forward, corner, limits).shape[-1] // corner.shape[-1])
        tile, overlap = _choose_tiles(L, limits, overlap)
    longest = max(L.shape[-2:])
    tile = min(tile or longest, longest)

    while True:
        with suppress(torch.OutOfMemoryError):  # leaving the handler frees the failed attempt's tensors
            return run_tiles(forward, L, limits, *map(Cutting(tile, overlap, limits).spans, L.shape[-2:]))
        if tile <= _SMALLEST_TILE:
            raise RunError(f"The GPU is out of memory even for tiles of {tile} pixels. Free it, or use the CPU.")
        tile = max(_SMALLEST_TILE, tile // 2)
        overlap = min(overlap, tile)
        logger.warning(f"The GPU is out of memory. Trying tiles of {tile} pixels.")


def run_padded(forward: Forward, L: torch.Tensor, limits: Limits, mirror: bool = False) -> torch.Tensor:
    """Repeat the last row and column, or `mirror`, up to a size that the network accepts. Its output is cropped."""
    h, w = L.shape[-2:]
    padded_h, padded_w = (round_up(max(side, limits.minimum), limits.multiple) for side in (h, w))
    if (padded_h, padded_w) == (h, w):
        return forward(L)
    mode = "reflect" if mirror and padded_h < 2 * h and padded_w < 2 * w else "replicate"
    E = forward(F.pad(L, (0, padded_w - w, 0, padded_h - h), mode=mode))
    scale = scale_of(E, padded_h, padded_w)
    return E[..., : h * scale, : w * scale]


def self_ensemble(forward: Forward, L: torch.Tensor) -> torch.Tensor:
    total = forward(L).to(torch.promote_types(L.dtype, torch.float32), copy=True)
    for mode in range(1, 8):
        total += augment_img_tensor(forward(augment_img_tensor(L, mode)), INVERSE_MODE[mode])
    return total.div_(8)


def run_tiles(
    forward: Forward, L: torch.Tensor, limits: Limits, rows: Sequence[Span], columns: Sequence[Span]
) -> torch.Tensor:
    if len(rows) == len(columns) == 1:
        return run_padded(forward, L, limits)
    E = L.new_empty(0)
    for row, column in product(rows, columns):
        window = L[..., row.seen, column.seen]
        part = run_padded(forward, window, limits)
        scale = scale_of(part, *window.shape[-2:])
        if not E.numel():
            dtype = torch.promote_types(part.dtype, torch.float32)
            E = L.new_zeros(*part.shape[:-2], L.shape[-2] * scale, L.shape[-1] * scale, dtype=dtype)
        part = part[..., row.in_tile(scale), column.in_tile(scale)].to(E.device)
        weights = row.weights(scale, E)[:, None] * column.weights(scale, E)
        E[..., row.in_output(scale), column.in_output(scale)] += weights * part
    return E


def _choose_tiles(L: torch.Tensor, limits: Limits, overlap: int) -> tuple[int | None, int]:
    """The tile, or None if the whole image fits in half of the device's memory, and the overlap."""
    attends = limits.reach is None
    images = L.shape[:-3].numel()
    cost = images * (_BYTES_PER_OUTPUT_PIXEL * (limits.scale or 1) ** 2 + _BYTES_PER_ATTENDING_PIXEL * attends)
    backend = backend_of(L.device)
    affordable = backend.memory(L.device) // 2 // cost  # pixels
    pixels = L.shape[-2] * L.shape[-1]
    if pixels <= (affordable if backend.is_gpu else min(affordable, _LARGEST_WHOLE_ON_CPU)):
        return None, overlap

    window = math.isqrt(affordable)
    if not backend.is_gpu:  # a CPU gains nothing from large windows, as long as the overlap is a small part of them
        window = min(window, max(math.isqrt(_TILE_BYTES_ON_CPU // cost), 4 * overlap))
    window = max(window, _SMALLEST_WINDOW)
    overlap = min(overlap, window // 4)
    if limits.reach is None or overlap < limits.reach:
        _announce_blending(window - 2 * overlap)
    return window - 2 * overlap, overlap


@cache
def _announce_blending(tile: int) -> None:
    logger.info(f"Images too large to run whole are blended from tiles of {tile} pixels, which changes them slightly.")


def scale_of(E: torch.Tensor, h: int, w: int) -> int:
    scale = E.shape[-1] // w
    if E.shape[-2:] != (h * scale, w * scale):
        raise InputError(
            f"The network turned {h} x {w} pixels into {E.shape[-2]} x {E.shape[-1]}, which is no whole multiple, "
            "so it cannot be padded or tiled. If it needs certain sizes, state them in its `limits`."
        )
    return scale

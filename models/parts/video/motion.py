"""Optical flow without weights (Lucas and Kanade, 1981), from coarse to fine."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .flow import warp

LEVELS = 3
_ITERATIONS = 2
_WINDOW = 5


def local_mean(x: Tensor, side: int) -> Tensor:
    """Over `side` x `side` pixels, with the edges repeated."""
    height, width = x.shape[-2:]
    x = F.pad(x, [side // 2] * 4, "replicate")
    x = sum((x[..., row : row + height, :] for row in range(1, side)), x[..., :height, :])
    return sum((x[..., column : column + width] for column in range(1, side)), x[..., :width]) / side**2


def estimate_flow(first: Tensor, second: Tensor, variance: Tensor) -> Tensor:
    """The flow that warps `second` onto `first`. Both are grey, N x 1 x h x w, with noise of this `variance`.

    Height and width are multiples of 2 ** (LEVELS - 1).
    """
    pyramid = [torch.cat([first, second, variance], 1)]
    while len(pyramid) < LEVELS:
        pyramid.append(F.avg_pool2d(pyramid[-1], 2))
    flow = torch.zeros_like(pyramid[-1][:, :2])
    for level in reversed(range(LEVELS)):
        first, second, variance = pyramid[level].split(1, 1)
        for _ in range(_ITERATIONS):
            flow = flow + _correction(first, warp(second, flow, padding="border"), variance / 4**level)
            flow = local_mean(flow, 3)
        if level:
            flow = 2 * F.interpolate(flow, scale_factor=2, mode="bilinear")
    return flow


def _correction(first: Tensor, second: Tensor, variance: Tensor) -> Tensor:
    """The shift that best explains the difference within a window. Where slopes are mere noise it tends to zero."""
    middle, change = F.pad((first + second) / 2, [1] * 4, "replicate"), first - second
    across = (middle[..., 1:-1, 2:] - middle[..., 1:-1, :-2]) / 2
    down = (middle[..., 2:, 1:-1] - middle[..., :-2, 1:-1]) / 2
    products = torch.cat([across * across, across * down, down * down, across * change, down * change], 1)
    xx, xy, yy, xt, yt = local_mean(products, _WINDOW).split(1, 1)
    xx, yy = xx + variance, yy + variance
    return (torch.cat([yy * xt - xy * yt, xx * yt - xy * xt], 1) / (xx * yy - xy * xy)).clamp(-1, 1)

"""Convolution and attention over samples at learned places.

Offsets are ... x groups x taps x 2 x h x w, in pixels, and vertical before horizontal, unlike a flow. The taps of a
window are in row-major order. Samples are taken one tap at a time, and again in the backward pass: together they are
many times as large as the features.
"""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import recomputed
from .flow import warp


def deformable_conv(x: Tensor, offsets: Tensor, modulation: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As torchvision's `deform_conv2d` with padding, which has no bf16 on a CPU and no gradient on Apple's GPU.

    `x` is N x C x h x w, and `modulation` N x groups x taps x h x w.
    """
    return recomputed(_convolve, x, offsets, modulation, weight, bias)


def deformable_attention(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, window: tuple[int, int], heads: int
) -> Tensor:
    """Each pixel of `queries`, N x C x h x w, attends to its samples from all sources (Liang et al., 2022).

    `keys` and `values` are N x sources x C x h x w. The first half of the groups of `offsets` moves the keys and the
    second half the values, so a key and its value come from different places. The published weights expect that.
    """
    if offsets.shape[2] % 2:  # the middle group then has both keys and values
        offsets = offsets.repeat_interleave(2, dim=2)
    return recomputed(_attend, queries, keys, values, offsets, window, heads)


def _convolve(x: Tensor, offsets: Tensor, modulation: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    total = bias[:, None, None]
    taps = _samples(x, offsets, (weight.shape[2], weight.shape[3]))
    for sample, gain, matrix in zip(taps, modulation.unbind(2), weight.flatten(2).unbind(2)):
        sample = (sample.unflatten(1, (gain.shape[1], -1)) * gain[:, :, None]).flatten(1, 2)
        total = total + F.conv2d(sample, matrix[:, :, None, None], groups=x.shape[1] // weight.shape[1])
    return total


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, window: tuple[int, int], heads: int
) -> Tensor:
    def by_head(x: Tensor, offsets: Tensor) -> Iterator[Tensor]:
        """N x sources x heads x width x h x w, for each tap."""
        return (sample.unflatten(2, (heads, -1)) for sample in _samples(x, offsets, window))

    of_keys, of_values = offsets.chunk(2, dim=2)
    queries = queries.to(offsets.dtype).unflatten(1, (heads, -1))[:, None].contiguous()
    queries = queries * queries.shape[3] ** -0.5
    logits = torch.stack([(queries * key).sum(3, keepdim=True) for key in by_head(keys, of_keys)], dim=1)
    weights = logits.flatten(1, 2).softmax(1).view_as(logits).unbind(1)
    total = queries.new_zeros(())
    for weight, value in zip(weights, by_head(values, of_values)):
        total = total.addcmul(weight, value)
    return total.sum(1).flatten(1, 2)


def _samples(x: Tensor, offsets: Tensor, window: tuple[int, int]) -> Iterator[Tensor]:
    """`x`, ... x C x h x w, as each tap sees it. The window's height centres its columns too, as in RVRT."""
    flows = offsets.flatten(0, -5).unbind(1)
    groups = x.to(offsets.dtype).contiguous().view(len(flows[0]), -1, *x.shape[-2:])
    centre = window[0] // 2
    for (row, column), offset in zip(product(*map(range, window)), flows):
        down, across = offset.unbind(1)
        yield warp(groups, torch.stack([across + (column - centre), down + (row - centre)], dim=1)).view(x.shape)

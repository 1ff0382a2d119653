"""A video denoiser for small budgets of compute."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import ClipLimits, Limits

from .parts.layers import ResBlock, conv
from .parts.video.checks import require_clip
from .parts.video.flow import followed_by, warp
from .parts.video.motion import LEVELS, estimate_flow, local_mean

_MEANS = 2
_GAIN = 4  # brings what is of the size of noise to that of an image
_LEAST_SIGMA = 1 / 255


class AlignMerge(nn.Module):
    """Aligns each frame's neighbours to it, averages them where they match, and removes the rest of the noise.

    It takes RGB and a plane with the noise level. Alignment has no weights, so all that is learnt is how close a
    match must be, and a denoiser at half the resolution. That needs few clips and few steps.

    Args:
        radius: Neighbours on each side of a frame.
        nc: Width.
        nb: Number of residual blocks.
    """

    def __init__(self, radius: PositiveInt = 5, nc: PositiveInt = 48, nb: PositiveInt = 4) -> None:
        super().__init__()
        self.radius = radius
        # A strict and a lenient mean. Each weighs a neighbour by a sigmoid of its four mismatches.
        self.strictness = nn.Parameter(torch.tensor([[1.0] * 4, [0.4] * 4]))
        self.trust = nn.Parameter(torch.full((_MEANS,), 1.5))
        self.head = conv(12 + 13 * _MEANS + 1, nc)
        self.body = nn.Sequential(*(ResBlock(nc, "R") for _ in range(nb)))
        self.tail = conv(nc, 12)
        for parameter in self.tail.parameters():  # start near the mean
            parameter.detach().mul_(0.1)
        self.limits = ClipLimits(4, 3, 1, multiple=2**LEVELS, minimum=2**LEVELS, frames=Limits(reach=radius))

    def forward(self, x: Tensor) -> Tensor:
        require_clip(x, self.limits, "align_merge")
        n, length = x.shape[:2]
        x = x.transpose(0, 1).flatten(0, 1)  # time first, so that a shift in time is a slice
        with torch.autocast(x.device.type, enabled=False):
            frames, sigma = x[:, :3].contiguous(), F.avg_pool2d(x[:, 3:], 2).clamp(min=_LEAST_SIGMA)
            cells = F.pixel_unshuffle(frames, 2)
            shifts, counts = self._merge(frames, cells, sigma, n)
        merged = cells + shifts[:, 0]
        features = [merged - 0.5, _GAIN * shifts.flatten(1, 2), counts.rsqrt().flatten(1, 2), _GAIN * sigma]
        cells = merged + self.tail(self.body(self.head(torch.cat(features, 1)))) / _GAIN
        return F.pixel_shuffle(cells, 2).unflatten(0, (length, n)).transpose(0, 1)

    def _merge(self, frames: Tensor, cells: Tensor, sigma: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """For each mean, what it adds to a frame and how many frames it holds: TN x means x (12, 1) x h/2 x w/2."""
        total = cells.new_zeros(len(cells), _MEANS, *cells.shape[1:])
        counts = torch.ones_like(total[:, :, :1])
        for own, aligned in self._neighbours(frames, sigma, n):
            difference = F.pixel_unshuffle(aligned, 2) - cells[own]
            excess = _mismatches(difference / sigma[own]) - 1
            logits = self.trust[:, None, None] - torch.einsum("mk,nkhw->nmhw", self.strictness, excess)
            weights = logits.sigmoid()[:, :, None]
            total[own] += weights * difference[:, None]
            counts[own] += weights
        return total / counts, counts

    def _neighbours(self, frames: Tensor, sigma: Tensor, n: int) -> Iterator[tuple[slice, Tensor]]:
        """For each distance and direction, the frames that have such a neighbour, and it as warped onto them."""
        grey, variance = F.avg_pool2d(frames.mean(1, keepdim=True), 2), sigma**2 / 12
        for direction in (1, -1):
            own, other = (slice(-n), slice(n, None))[::direction]
            for gap in range(n, min((self.radius + 1) * n, len(frames)), n):
                near, far = (slice(-gap), slice(gap, None))[::direction]
                if gap == n:
                    flow = step = estimate_flow(grey[own], grey[other], variance[own])
                else:  # to the frame before the neighbour, and one step on
                    flow = followed_by(flow[own], step[gap - n :] if direction > 0 else step[: n - gap], "border")
                enlarged = 2 * F.interpolate(flow, scale_factor=2, mode="bilinear")
                yield near, warp(frames[far], enlarged, padding="border")


def _mismatches(difference: Tensor) -> Tensor:
    """Local energies of a difference in units of sigma, N x 12 x h x w. Noise alone makes each about 1."""
    colours = difference.unflatten(1, (3, 4)).mean(2)
    grey = colours.mean(1, keepdim=True)
    coarse = local_mean(colours, 3)
    energies = [
        difference.square().mean(1, keepdim=True) / 2,
        2 * colours.square().mean(1, keepdim=True),
        6 * grey.square(),
        18 * coarse.square().mean(1, keepdim=True),
    ]
    return local_mean(torch.cat(energies, 1), 3)

"""Denoising from noisy images alone, after Neighbor2Neighbor (Huang et al., 2021).

The paper draws an input and a target from each 2 x 2 cell, and a second pass corrects for their offset. Here the input
is a regular grid, and its target is interpolated from all sides, which has no offset and less noise.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kairkit.config.schema import Block, Options

from .model_plain import ModelPlain


class NeighborOptions(Options):
    neighbor_sharpness: float = Field(0.25, ge=0, le=1)
    """At 0 a pixel's target is the mean of its four neighbours. At 1 it follows curves too, and is noisier."""


class ModelNeighbors(ModelPlain):
    """G sees every second row and column, and learns what the others say of its pixels."""

    declarations = (*ModelPlain.declarations, Block(("train",), NeighborOptions))

    def compute_losses(self) -> dict[str, Tensor]:
        self.H = from_neighbors(self.L, NeighborOptions.read(self.opt_train).neighbor_sharpness)
        self.L = self.L[..., ::2, ::2].contiguous()
        return super().compute_losses()


def from_neighbors(images: Tensor, sharpness: float) -> Tensor:
    """An estimate of `images[..., ::2, ::2]` that uses none of those pixels, and so shares none of their noise."""
    height, width = images.shape[-2:]
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")

    def mean_at(*places: tuple[int, int]) -> Tensor:
        return torch.stack([padded[..., y : y + height : 2, x : x + width : 2] for y, x in places]).mean(0)

    sides, corners = mean_at((0, 1), (1, 0), (1, 2), (2, 1)), mean_at((0, 0), (0, 2), (2, 0), (2, 2))
    return sides + sharpness * (sides - corners)

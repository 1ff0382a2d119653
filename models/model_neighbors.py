"""Denoising from noisy images alone (Huang et al., Neighbor2Neighbor, 2021)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError

from .model_plain import ModelPlain


class NeighborOptions(Options):
    neighbor_weight: NonNegativeFloat = 2
    """Weight of the term that keeps detail. It rises to this from 0 over the run. Higher is sharper and noisier."""


class ModelNeighbors(ModelPlain):
    """G learns to turn one pixel of each 2 x 2 cell into its neighbour, whose noise it cannot foresee."""

    declarations = (*ModelPlain.declarations, Block(("train",), NeighborOptions))

    def compute_losses(self) -> dict[str, Tensor]:
        places = _neighbouring_places(self.L)
        source, target = _pixels_at(self.L, places)
        with torch.no_grad():  # what the two would differ by without noise
            gap = torch.sub(*_pixels_at(self.input_to_result(self.L), places))
        self.E = self.input_to_result(source)
        progress = min(self.state.step / (self.opt_train.get("total_iter") or 10_000), 1)
        weight = NeighborOptions.read(self.opt_train).neighbor_weight * progress
        return {"G_loss": F.mse_loss(self.E, target), "detail_loss": weight * F.mse_loss(self.E - gap, target)}


def _neighbouring_places(L: Tensor) -> Tensor:
    """N x 1 x 2 x h/2 x w/2: for each cell, two of its four places that share a side."""
    n, _, height, width = L.shape
    if height % 2 or width % 2:
        raise InputError(f"Patches are split into cells of 2 x 2 pixels, so H_size must be even, and not {width}.")
    first = torch.randint(4, (n, 1, 1, height // 2, width // 2), device=L.device)
    return torch.cat([first, first ^ torch.randint_like(first, 1, 3)], 2)  # bit 0 is the column, and bit 1 the row


def _pixels_at(images: Tensor, places: Tensor) -> tuple[Tensor, ...]:
    cells = F.pixel_unshuffle(images, 2).unflatten(1, (-1, 4))  # N x C x 4 x h/2 x w/2
    return cells.gather(2, places.expand(-1, cells.shape[1], -1, -1, -1)).unbind(2)

"""Losses on one aspect of an image: its edges, its colour or its lightness."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError

STUDIO_LUMA = 219 / 255
"""The span of Y in YCbCr."""

_GREY = (0.299, 0.587, 0.114)
_CHROMAS = ((-37.797, -74.203, 112.0), (112.0, -93.786, -18.214))  # Cb and Cr, on the 0-255 scale
_LUMINANCE = (0.212671, 0.715160, 0.072169)  # of linear sRGB
_DARK = (6 / 29) ** 3  # below this luminance, CIE lightness is linear


def grey_of(images: Tensor, weights: Sequence[float] = _GREY) -> Tensor:
    """N x 1 x h x w from RGB. Any other bands stay as they are."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return weights[0] * red + weights[1] * green + weights[2] * blue


class SobelLoss(nn.Module):
    """The mean squared difference of the grey images' slopes, down and across."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        padded = F.pad(grey_of(x - y), (1, 1, 1, 1))
        steps = (plane[..., 2:] - plane[..., :-2] for plane in (padded, padded.mT))
        down, across = ((step[..., :-2, :] + 2 * step[..., 1:-1, :] + step[..., 2:, :]) / 4 for step in steps)
        return (down.square().mean() + across.square().mean()) / 2


class ColourLoss(nn.Module):
    """The mean absolute difference in Cb and Cr, over blocks of 4 x 4. It does not see brightness."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        _require_rgb(x, "colour")
        blocks = F.avg_pool2d(x - y, 4)
        return torch.cat([grey_of(blocks, weights) for weights in _CHROMAS]).abs().mean() / 255


class LumaLoss(nn.Module):
    """The mean absolute difference in CIE lightness, from 0 to 1. It does not see colour."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (_lightness(x.to(y.dtype)) - _lightness(y)).abs().mean()


class CosineLoss(nn.Module):
    """5 times (1 - the mean cosine between the pixels' vectors of bands)."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[1] == 1:
            raise InputError("The cosine loss compares colours, and these images are grey. Take it out.")
        return 5 * (1 - F.cosine_similarity(x.to(y.dtype).clamp(1e-12, 1), y.clamp(1e-12, 1), eps=1e-20).mean())


def _require_rgb(images: Tensor, loss: str) -> None:
    if images.shape[1] != 3:
        raise InputError(f"The {loss} loss is for RGB, and n_channels is {images.shape[1]}. Take it out.")


def _lightness(images: Tensor) -> Tensor:
    images = images.clamp(0, 1)
    linear = torch.where(images > 0.04045, ((images + 0.055) / 1.055) ** 2.4, images / 12.92)
    luminance = grey_of(linear, _LUMINANCE)
    # Without the clamp, the root's infinite slope at 0 would spoil the gradient of the other branch.
    return torch.where(
        luminance > _DARK, 1.16 * luminance.clamp(min=_DARK) ** (1 / 3) - 0.16, (29 / 3) ** 3 / 100 * luminance
    )

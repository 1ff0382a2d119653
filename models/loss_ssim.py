"""Structural similarity as differentiable losses. `ssim` pads with zeros, so it is not the SSIM that papers report."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Annotated

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError

_SIGMA, _WINDOW = 1.5, 11
_C1, _C2 = 0.01**2, 0.03**2
_LEVEL_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WIDENING_SIGMAS, _WIDE_WINDOW = (0.5, 1, 2, 4, 8), 33


def ssim(img1: Tensor, img2: Tensor, window_size: int = 11, size_average: bool = True) -> Tensor:
    """The mean similarity of two N x C x H x W batches in [0, 1], or one mean for each sample."""
    luminance, structure = _similarities(img1, img2, partial(_local_mean, size=window_size))
    similarity = luminance * structure
    return similarity.mean() if size_average else similarity.mean(dim=(1, 2, 3))


class SSIMLoss(nn.Module):
    """The similarity itself, which is 1 for equal images. `DissimilarityLoss` is the one to minimise."""

    def __init__(self, window_size: int = 11, size_average: bool = True) -> None:
        super().__init__()
        self.window_size = window_size
        self.size_average = size_average

    def forward(self, img1: Tensor, img2: Tensor) -> Tensor:
        return ssim(img1, img2, self.window_size, self.size_average)


class DissimilarityLoss(SSIMLoss):
    """1 - SSIM."""

    def forward(self, img1: Tensor, img2: Tensor) -> Tensor:
        return 1 - super().forward(img1, img2)


class MultiScaleSSIMLoss(nn.Module):
    """1 - MS-SSIM (Wang et al., 2003). Below 176 pixels it takes those of the five levels that fit."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        weights = _LEVEL_WEIGHTS[: (min(x.shape[-2:]) // _WINDOW).bit_length()]
        if not weights:
            raise InputError(f"The ms_ssim loss needs patches of at least {_WINDOW} pixels. Raise H_size.")
        x, factors = x.to(y.dtype), []
        for level, weight in enumerate(weights, 1):
            luminance, structure = _similarities(x, y, partial(_blurred, size=_WINDOW, sigma=_SIGMA, padding=0))
            mean = (luminance * structure if level == len(weights) else structure).mean((-2, -1))
            # A root has no finite gradient at 0.
            factors.append(mean.clamp(min=1e-12) ** (weight * sum(_LEVEL_WEIGHTS) / sum(weights)))
            x, y = F.avg_pool2d(x, 2), F.avg_pool2d(y, 2)
        return 1 - _product(factors).mean()


class MultiScaleSSIML1Loss(nn.Module):
    """MS-SSIM with widening windows in place of a pyramid, mixed with a blurred L1 (Zhao et al., 2017).

    Args:
        alpha: The share of MS-SSIM.
    """

    def __init__(self, alpha: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.1) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = x.to(y.dtype)
        blurs = [partial(_blurred, size=_WIDE_WINDOW, sigma=s, padding=_WIDE_WINDOW // 2) for s in _WIDENING_SIGMAS]
        luminances, structures = zip(*(_similarities(x, y, blur) for blur in blurs))
        similarity = _product([luminances[-1], *structures]).mean()
        with _without_autocast(x):
            return self.alpha * (1 - similarity) + (1 - self.alpha) * blurs[-1]((x - y).abs()).mean()


def _product(factors: list[Tensor]) -> Tensor:
    """The backward pass of torch's `prod` looks for zeros, and so waits for a GPU."""
    return reduce(torch.mul, factors)


def _similarities(img1: Tensor, img2: Tensor, local_mean: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The maps of luminance, and of contrast with structure."""
    # Variances are small differences of large terms, which half precision would lose.
    exact = torch.promote_types(img1.dtype, torch.float32)
    x, y = img1.to(exact), img2.to(exact)
    with _without_autocast(x):
        mean_x, mean_y, squares, product = (local_mean(z) for z in (x, y, x * x + y * y, x * y))
    mean_squares, mean_product = mean_x.square() + mean_y.square(), mean_x * mean_y
    luminance = (2 * mean_product + _C1) / (mean_squares + _C1)
    return luminance, (2 * (product - mean_product) + _C2) / (squares - mean_squares + _C2)


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _bell(size: int, sigma: float, like: Tensor) -> Tensor:
    offsets = torch.arange(size, dtype=like.dtype, device=like.device) - size // 2
    return (-offsets.square() / (2 * sigma**2)).softmax(dim=0)


def _blurred(x: Tensor, size: int, sigma: float, padding: int) -> Tensor:
    channels, bell = x.shape[1], _bell(size, sigma, x)
    across = torch.where(bell > 1e-12, bell, 0).expand(channels, 1, 1, size)  # subnormal numbers slow a CPU down
    x = F.conv2d(x, across, padding=(0, padding), groups=channels)
    return F.conv2d(x, across.mT, padding=(padding, 0), groups=channels)


def _local_mean(x: Tensor, size: int) -> Tensor:
    channels, bell = x.shape[1], _bell(size, _SIGMA, x)
    window = torch.outer(bell, bell).expand(channels, 1, size, size)
    return F.conv2d(x, window, padding=size // 2, groups=channels)

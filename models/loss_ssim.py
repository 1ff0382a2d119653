"""Structural similarity as a differentiable loss. It pads with zeros, so it is not the SSIM that papers report."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIGMA = 1.5
_C1, _C2 = 0.01**2, 0.03**2


def ssim(img1: Tensor, img2: Tensor, window_size: int = 11, size_average: bool = True) -> Tensor:
    """The mean similarity of two N x C x H x W batches in [0, 1], or one mean for each sample."""
    # Variances are small differences of large terms, which half precision would lose.
    exact = torch.promote_types(img1.dtype, torch.float32)
    x, y = img1.to(exact), img2.to(exact)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        mean_x, mean_y, squares, product = (_local_mean(z, window_size) for z in (x, y, x * x + y * y, x * y))
    mean_squares, mean_product = mean_x.square() + mean_y.square(), mean_x * mean_y
    luminance = (2 * mean_product + _C1) / (mean_squares + _C1)
    structure = (2 * (product - mean_product) + _C2) / (squares - mean_squares + _C2)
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


def _local_mean(x: Tensor, size: int) -> Tensor:
    channels = x.shape[1]
    offsets = torch.arange(size, dtype=x.dtype, device=x.device) - size // 2
    bell = (-offsets.square() / (2 * _SIGMA**2)).softmax(dim=0)
    window = torch.outer(bell, bell).expand(channels, 1, size, size)
    return F.conv2d(x, window, padding=size // 2, groups=channels)

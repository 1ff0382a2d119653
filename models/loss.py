"""Pixel losses, and every other loss under the name by which KAIR's scripts import it from here."""

from typing import Literal

from torch import Tensor, nn

from .loss_colour import STUDIO_LUMA, grey_of
from .loss_gan import GANLoss
from .loss_penalties import TVLoss, g_path_regularize, gradient_penalty_loss, r1_penalty
from .loss_perceptual import PerceptualLoss, VGGFeatureExtractor

__all__ = [
    "CharbonnierLoss",
    "GANLoss",
    "PSNRLoss",
    "PerceptualLoss",
    "SummedSquaresLoss",
    "TVLoss",
    "VGGFeatureExtractor",
    "g_path_regularize",
    "gradient_penalty_loss",
    "r1_penalty",
]


class CharbonnierLoss(nn.Module):
    """A smooth L1: the mean of sqrt(difference^2 + eps). `eps` is not squared.

    Args:
        eps: What is added under the root.
        reduction: `sum` adds up over the whole batch instead.
    """

    def __init__(self, eps: float = 1e-9, reduction: Literal["mean", "sum"] = "mean") -> None:
        super().__init__()
        self.eps, self.reduction = eps, reduction

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        roots = ((x - y).square() + self.eps).sqrt()
        return roots.sum() if self.reduction == "sum" else roots.mean()


class PSNRLoss(nn.Module):
    """Minus the mean of each sample's PSNR (Chen et al., HINet, 2021).

    Args:
        to_y: Take it on the Y of YCbCr.
    """

    def __init__(self, to_y: bool = False) -> None:
        super().__init__()
        self.to_y = to_y

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        difference = STUDIO_LUMA * grey_of(x - y) if self.to_y else x - y
        return 10 * (difference.square().flatten(1).mean(1) + 1e-8).log10().mean()


class SummedSquaresLoss(nn.MSELoss):
    """The squared differences, summed over the whole batch."""

    def __init__(self) -> None:
        super().__init__(reduction="sum")

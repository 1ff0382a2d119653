"""Pixel losses, and every other loss under the name by which KAIR's scripts import it from here."""

from torch import Tensor, nn

from .loss_gan import GANLoss
from .loss_penalties import TVLoss, g_path_regularize, gradient_penalty_loss, r1_penalty
from .loss_perceptual import PerceptualLoss, VGGFeatureExtractor

__all__ = [
    "CharbonnierLoss",
    "GANLoss",
    "PerceptualLoss",
    "SummedSquaresLoss",
    "TVLoss",
    "VGGFeatureExtractor",
    "g_path_regularize",
    "gradient_penalty_loss",
    "r1_penalty",
]


class CharbonnierLoss(nn.Module):
    """A smooth L1: the mean of sqrt(difference^2 + eps). `eps` is not squared."""

    def __init__(self, eps: float = 1e-9) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ((x - y).square() + self.eps).sqrt().mean()


class SummedSquaresLoss(nn.MSELoss):
    """The squared differences, summed over the whole batch."""

    def __init__(self) -> None:
        super().__init__(reduction="sum")

"""Losses on the spectrum of the difference between two images."""

import torch
from torch import Tensor, nn


class FFTLoss(nn.Module):
    """L1 of the real and imaginary parts (Cho et al., MIMO-UNet, 2021). It grows with the side of the patch."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft2(x - y)).abs().mean()


class FocalFrequencyLoss(nn.Module):
    """The squared error at each frequency, weighted by how large it is (Jiang et al., 2021).

    Args:
        ave_spectrum: Average the difference over the batch first. That is one rank's part of one micro-batch.
    """

    def __init__(self, ave_spectrum: bool = False) -> None:
        super().__init__()
        self.ave_spectrum = ave_spectrum

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        difference = (x - y).mean(0) if self.ave_spectrum else x - y
        power = torch.view_as_real(torch.fft.fft2(difference, norm="ortho")).square().sum(-1)
        size = power.detach().sqrt()
        return (size / size.amax((-2, -1), keepdim=True).clamp(min=1e-30) * power).mean()

"""A super-resolver for small budgets of compute."""

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

from .parts.layers import ResBlock, conv


class CompactSR(nn.Module):
    """Predicts what a bilinear enlargement lacks, with every convolution at the input's resolution.

    Args:
        in_nc: Channels of the input, and so of the output.
        nc: Width.
        nb: Number of residual blocks.
        upscale: Enlargement.
    """

    option_names = {"upscale": "scale"}

    def __init__(
        self, in_nc: PositiveInt = 3, nc: PositiveInt = 32, nb: PositiveInt = 6, upscale: PositiveInt = 2
    ) -> None:
        super().__init__()
        self.upscale = upscale
        self.head = conv(in_nc, nc)
        self.body = nn.Sequential(*(ResBlock(nc, "R") for _ in range(nb)))
        self.tail = conv(nc, in_nc * upscale**2)
        for parameter in self.tail.parameters():  # start near the enlargement
            parameter.detach().mul_(0.1)
        self.limits = Limits(in_nc, in_nc, upscale, reach=nb * ResBlock.reach + 2)

    def forward(self, x: Tensor) -> Tensor:
        detail = F.pixel_shuffle(self.tail(self.body(self.head(x - 0.5))), self.upscale)
        return detail + F.interpolate(x, scale_factor=self.upscale, mode="bilinear")

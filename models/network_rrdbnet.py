"""ESRGAN's generator in the key layout of BSRGAN (Zhang et al., 2021)."""

import logging

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

from .parts.layers import ResidualInResidual, conv, start_small

logger = logging.getLogger("train")


class RRDBNet(nn.Module):
    """Residual-in-residual dense blocks inside one long skip, then nearest-neighbour upsampling.

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nf: Width.
        nb: Number of blocks.
        gc: Channels that each convolution of a dense block adds.
        sf: Enlargement: 2 or 4. Any other value enlarges by 2, as in KAIR.
    """

    option_names = {"sf": "scale"}

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nf: PositiveInt = 64,
        nb: PositiveInt = 23,
        gc: PositiveInt = 32,
        sf: PositiveInt = 4,
    ) -> None:
        super().__init__()
        if sf not in (2, 4):
            logger.warning('"rrdbnet" enlarges by 2 or 4 only. With scale %s it enlarges by 2.', sf)
        self.conv_first = conv(in_nc, nf)
        self.RRDB_trunk = nn.Sequential(*(ResidualInResidual(nf, gc) for _ in range(nb)))
        self.trunk_conv = conv(nf, nf)
        self.upconv1 = conv(nf, nf)
        self.upconv2 = conv(nf, nf) if sf == 4 else None
        self.HRconv = conv(nf, nf)
        self.conv_last = conv(nf, out_nc)
        self.act = nn.LeakyReLU(0.2, inplace=True)
        start_small(self.RRDB_trunk)
        self.limits = Limits(in_nc, out_nc, scale=4 if sf == 4 else 2, reach=nb * ResidualInResidual.reach + 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_first(x)
        x = x + self.trunk_conv(self.RRDB_trunk(x))
        x = self.act(self.upconv1(F.interpolate(x, scale_factor=2)))
        if self.upconv2 is not None:
            x = self.act(self.upconv2(F.interpolate(x, scale_factor=2)))
        return self.conv_last(self.act(self.HRconv(x)))

"""ESRGAN's generator in the key layouts of BSRGAN (Zhang et al., 2021) and Real-ESRGAN (Wang et al., 2021)."""

import logging

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.weights.layouts import Layout, rrdb_layouts

from .parts.layers import ResidualInResidual, conv, pad_to_multiple, start_small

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

    def key_layouts(self) -> list[Layout]:
        return rrdb_layouts(len(self.RRDB_trunk), 1 + (self.upconv2 is not None))


class BasicSRRRDBNet(nn.Module):
    """BasicSR's `RRDBNet`. It always doubles twice, and for a smaller scale first folds pixels into channels.

    Args:
        num_in_ch: Channels of the input.
        num_out_ch: Channels of the output.
        scale: Enlargement: 1, 2 or 4.
        num_feat: Width.
        num_block: Number of blocks.
        num_grow_ch: Channels that each convolution of a dense block adds.
    """

    has_basicsr_options = True
    usual_wrapper = "params_ema"

    def __init__(
        self,
        num_in_ch: PositiveInt = 3,
        num_out_ch: PositiveInt = 3,
        scale: PositiveInt = 4,
        num_feat: PositiveInt = 64,
        num_block: PositiveInt = 23,
        num_grow_ch: PositiveInt = 32,
    ) -> None:
        super().__init__()
        if scale not in (1, 2, 4):
            raise ValueError(f"scale must be 1, 2 or 4, not {scale}")
        self.scale, self.fold = scale, 4 // scale
        self.conv_first = conv(num_in_ch * self.fold**2, num_feat)
        self.body = nn.Sequential(*(ResidualInResidual(num_feat, num_grow_ch, name="rdb") for _ in range(num_block)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (conv(num_feat, num_feat) for _ in range(4))
        self.conv_last = conv(num_feat, num_out_ch)
        self.act = nn.LeakyReLU(0.2, inplace=True)
        start_small(self.body)
        reach = self.fold * (num_block * ResidualInResidual.reach + 5)
        self.limits = Limits(num_in_ch, num_out_ch, scale, grid=self.fold, reach=reach)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        x = self.conv_first(F.pixel_unshuffle(pad_to_multiple(x, self.fold), self.fold) if self.fold > 1 else x)
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2):
            x = self.act(layer(F.interpolate(x, scale_factor=2)))
        return self.conv_last(self.act(self.conv_hr(x)))[..., : height * self.scale, : width * self.scale]

    def key_layouts(self) -> list[Layout]:
        return rrdb_layouts(len(self.body), 2)

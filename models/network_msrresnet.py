"""The two modified SRResNets (Wang et al., ESRGAN, 2018)."""

from typing import Any

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.weights.layouts import Layout

from .parts.layers import (
    ActMode,
    ResBlock,
    ScaledResBlock,
    UpsampleMode,
    chain,
    conv,
    enlarging_tail,
    local_reach,
    residual_trunk,
    start_small,
    upsampling_factors,
)

_NAMES = {"kair": ("recon_trunk", "HRconv"), "basicsr": ("body", "conv_hr")}  # of the two parts whose keys differ


class MSRResNet0(nn.Module):
    """Residual blocks inside one long skip, then upsampling.

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of residual blocks.
        upscale: Enlargement: 3 or a power of two.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        upsample_mode: How each step enlarges.
    """

    option_names = {"upscale": "scale"}

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 64,
        nb: PositiveInt = 16,
        upscale: PositiveInt = 4,
        act_mode: ActMode = "R",
        upsample_mode: UpsampleMode = "upconv",
    ) -> None:
        super().__init__()
        self.model = chain(
            residual_trunk(in_nc, nc, [ResBlock(nc, act_mode) for _ in range(nb)]),
            enlarging_tail(nc, out_nc, upscale, act_mode, upsample_mode, bias=False),
        )
        self.limits = Limits(in_nc, out_nc, upscale, reach=local_reach(nb * ResBlock.reach + 4, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class MSRResNet1(nn.Module):
    """Predicts what a bilinear enlargement lacks. The published MSRResNet weights are for this one.

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of residual blocks.
        upscale: Enlargement: 2, 3 or 4.
        act_mode: Has no effect.
        upsample_mode: Has no effect.
    """

    option_names = {"upscale": "scale"}
    _layout = "kair"

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 64,
        nb: PositiveInt = 16,
        upscale: PositiveInt = 4,
        act_mode: Any = "R",
        upsample_mode: Any = "upconv",
    ) -> None:
        super().__init__()
        if upscale not in (2, 3, 4):
            raise ValueError(f"scale must be 2, 3 or 4, not {upscale}")
        if in_nc not in (1, out_nc):
            raise ValueError(f"the input is added to the output, so in_nc ({in_nc}) must equal out_nc ({out_nc})")
        self.upscale = upscale
        self.step = upsampling_factors(upscale)[0]
        self.conv_first = conv(in_nc, nc)
        trunk, full_size = _NAMES[self._layout]
        self.add_module(trunk, nn.Sequential(*(ScaledResBlock(nc) for _ in range(nb))))
        self.upconv1 = conv(nc, nc * self.step**2)
        self.upconv2 = conv(nc, nc * 4) if upscale == 4 else None
        self.add_module(full_size, conv(nc, nc))
        self.conv_last = conv(nc, out_nc)
        self.act = nn.LeakyReLU(0.1, inplace=True)
        start_small(self)
        self.limits = Limits(in_nc, out_nc, upscale, reach=2 * nb + 3)

    def forward(self, x: Tensor) -> Tensor:
        trunk, full_size = (getattr(self, name) for name in _NAMES[self._layout])
        features = trunk(self.act(self.conv_first(x)))
        features = self.act(F.pixel_shuffle(self.upconv1(features), self.step))
        if self.upconv2 is not None:
            features = self.act(F.pixel_shuffle(self.upconv2(features), 2))
        detail = self.conv_last(self.act(full_size(features)))
        return detail + F.interpolate(x, scale_factor=self.upscale, mode="bilinear")

    def key_layouts(self) -> list[Layout]:
        blocks = range(len(getattr(self, _NAMES[self._layout][0])))
        inner = [f"{block}.conv{layer}" for block in blocks for layer in (1, 2)]
        steps = ["upconv1"] + ["upconv2"] * (self.upconv2 is not None)
        return [
            Layout(name, ["conv_first", *(f"{trunk}.{layer}" for layer in inner), *steps, full_size, "conv_last"])
            for name, (trunk, full_size) in _NAMES.items()
        ]


class MSRResNet(MSRResNet1):
    """`msrresnet1` with BasicSR's arguments and keys.

    Args:
        num_in_ch: Channels of the input.
        num_out_ch: Channels of the output.
        num_feat: Width.
        num_block: Number of residual blocks.
        upscale: Enlargement: 2, 3 or 4. By default `scale`.
    """

    option_names = {}
    has_basicsr_options = True
    usual_wrapper = "params"
    _layout = "basicsr"

    def __init__(
        self,
        num_in_ch: PositiveInt = 3,
        num_out_ch: PositiveInt = 3,
        num_feat: PositiveInt = 64,
        num_block: PositiveInt = 16,
        upscale: PositiveInt = 4,
    ) -> None:
        super().__init__(num_in_ch, num_out_ch, num_feat, num_block, upscale)

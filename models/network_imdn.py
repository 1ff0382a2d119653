"""IMDN (Hui et al., 2019), without the paper's channel attention."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

from .parts.layers import ActMode, chain, conv, conv_act, local_reach, residual_trunk, upsample


class IMDN(nn.Module):
    """A light super-resolver built from information multi-distillation blocks.

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nc: Width, at least 4.
        nb: Number of blocks.
        upscale: Enlargement: 2, 3 or 4.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        upsample_mode: How the last layer enlarges.
        negative_slope: Slope of the leaky ReLU.
    """

    option_names = {"upscale": "scale"}

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 64,
        nb: PositiveInt = 8,
        upscale: PositiveInt = 4,
        act_mode: ActMode = "L",
        upsample_mode: Literal["pixelshuffle", "upconv"] = "pixelshuffle",
        negative_slope: float = 0.05,
    ) -> None:
        super().__init__()
        if nc < 4:
            raise ValueError(f"each step sets a quarter of the channels aside, so nc must be at least 4, not {nc}")
        self.model = chain(
            residual_trunk(in_nc, nc, [_DistillationBlock(nc, act_mode, negative_slope) for _ in range(nb)]),
            upsample(nc, out_nc, upsample_mode, upscale),
        )
        self.limits = Limits(in_nc, out_nc, upscale, reach=local_reach(4 * nb + 3, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class _DistillationBlock(nn.Module):
    """Each convolution sets a quarter of its channels aside and hands on the rest."""

    def __init__(self, nc: int, act_mode: str, slope: float) -> None:
        super().__init__()
        kept, passed = nc // 4, nc - nc // 4
        self.shares = [kept, passed]
        self.conv1 = conv_act(nc, nc, act_mode, slope=slope)
        self.conv2 = conv_act(passed, nc, act_mode, slope=slope)
        self.conv3 = conv_act(passed, nc, act_mode, slope=slope)
        self.conv4 = conv(passed, kept)
        self.conv1x1 = conv(4 * kept, nc, 1)

    def forward(self, x: Tensor) -> Tensor:
        distilled, rest = [], x
        for layer in (self.conv1, self.conv2, self.conv3):
            kept, rest = layer(rest).split(self.shares, dim=1)
            distilled.append(kept)
        return x + self.conv1x1(torch.cat([*distilled, self.conv4(rest)], dim=1))

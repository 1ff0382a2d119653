"""DRUNet (Zhang et al., Plug-and-Play Image Restoration with Deep Denoiser Prior, 2022)."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.nn.limits import Limits

from .parts.layers import (
    ActMode,
    DownsampleMode,
    ResBlock,
    UpsampleMode,
    chain,
    conv,
    downsample,
    local_reach,
    upsample,
)


class UNetRes(nn.Module):
    """A U-Net of residual blocks on four levels. Height and width must be multiples of 8.

    Args:
        in_nc: Channels of the input, a noise-level map included if there is one.
        out_nc: Channels of the output.
        nc: The widths of the four levels.
        nb: Residual blocks on each level, on the way down and again on the way up.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        downsample_mode: How a level halves the size. `maxpool` builds but cannot run, as in KAIR.
        upsample_mode: How a level doubles the size.
        bias: Whether the convolutions have biases.
    """

    option_defaults = {"bias": False}

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nc: Sequence[PositiveInt] = (64, 128, 256, 512),
        nb: PositiveInt = 4,
        act_mode: ActMode = "R",
        downsample_mode: DownsampleMode = "strideconv",
        upsample_mode: UpsampleMode = "convtranspose",
        bias: bool = True,
    ) -> None:
        super().__init__()
        if len(nc) != 4:
            raise ValueError(f"nc must list the widths of four levels, not {len(nc)}")

        def blocks(width: int) -> nn.Module:
            return chain(*(ResBlock(width, act_mode, bias=bias) for _ in range(nb)))

        self.m_head = conv(in_nc, nc[0], bias=bias)
        self.m_down1, self.m_down2, self.m_down3 = (
            chain(blocks(upper), downsample(upper, lower, downsample_mode, bias=bias)) for upper, lower in pairwise(nc)
        )
        self.m_body = blocks(nc[3])
        self.m_up3, self.m_up2, self.m_up1 = (
            chain(upsample(lower, upper, upsample_mode, bias=bias), blocks(upper))
            for lower, upper in pairwise(reversed(nc))
        )
        self.m_tail = conv(nc[0], out_nc, bias=bias)
        self.downsample_mode = downsample_mode

        # A pixel of the four levels spans 1, 2, 4 and 8 input pixels.
        in_blocks = nb * ResBlock.reach * (1 + 2 + 4 + 8 + 4 + 2 + 1)
        in_resampling = 7 + (2 + 4 + 8) * ((downsample_mode != "strideconv") + (upsample_mode != "convtranspose"))
        reach = local_reach(2 + in_blocks + in_resampling, act_mode)
        self.limits = Limits(in_nc, out_nc, scale=1, multiple=8, minimum=8, grid=8, reach=reach)

    def forward(self, x: Tensor) -> Tensor:
        if self.downsample_mode == "maxpool":
            raise InputError(
                'downsample_mode "maxpool" loses two pixels on each level, so the skips do not line up. '
                'Use "strideconv" or "avgpool".'
            )
        height, width = x.shape[-2:]
        if height % 8 or width % 8:
            raise InputError(f"DRUNet needs a height and width that are multiples of 8, not {height} x {width}.")
        level1 = self.m_head(x)
        level2 = self.m_down1(level1)
        level3 = self.m_down2(level2)
        level4 = self.m_down3(level3)
        x = self.m_up3(self.m_body(level4) + level4)
        x = self.m_up2(x + level3)
        x = self.m_up1(x + level2)
        return self.m_tail(x + level1)

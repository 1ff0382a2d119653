"""Blocks that set `d_nc` channels aside after each of four steps, refine `r_nc` further, and fuse the four parts."""

import torch
from torch import Tensor, nn

from .attention import ESA
from .letters import Padding, Size, conv


class IMDBlock(nn.Module):
    """Each step's output is split in two (Hui et al., Information Multi-distillation Network, 2019)."""

    def __init__(
        self,
        in_channels: int = 64,
        out_channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CL",
        d_rate: float = 0.25,
        negative_slope: float = 0.05,
    ) -> None:
        super().__init__()
        _check_convolution_first(mode)
        self.d_nc = int(in_channels * d_rate)
        self.r_nc = in_channels - self.d_nc
        self.conv1, self.conv2, self.conv3 = (
            conv(width, in_channels, kernel_size, stride, padding, bias, mode, negative_slope)
            for width in (in_channels, self.r_nc, self.r_nc)
        )
        self.conv4 = conv(self.r_nc, self.d_nc, kernel_size, stride, padding, bias, "C")
        self.conv1x1 = nn.Conv2d(4 * self.d_nc, out_channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        parts, rest = [], x
        for step in (self.conv1, self.conv2, self.conv3):
            part, rest = step(rest).split([self.d_nc, self.r_nc], dim=1)
            parts.append(part)
        parts.append(self.conv4(rest))
        return x + self.conv1x1(torch.cat(parts, dim=1))


class CFRB(nn.Module):
    """Each step is residual, a 1 x 1 convolution takes its part, and spatial attention follows the fusion.

    Of `mode`, only the last letter counts: it is the activation.
    """

    def __init__(
        self,
        in_channels: int = 50,
        out_channels: int = 50,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CL",
        d_rate: float = 0.5,
        negative_slope: float = 0.05,
    ) -> None:
        super().__init__()
        _check_convolution_first(mode)
        self.d_nc, self.r_nc = int(in_channels * d_rate), in_channels

        def step() -> tuple[nn.Module, nn.Module]:
            distil = nn.Conv2d(in_channels, self.d_nc, 1, bias=bias)
            return distil, conv(in_channels, in_channels, kernel_size, stride, padding, bias, "C")

        self.conv1_d, self.conv1_r = step()
        self.conv2_d, self.conv2_r = step()
        self.conv3_d, self.conv3_r = step()
        self.conv4_d = conv(in_channels, self.d_nc, kernel_size, stride, padding, bias, "C")
        self.conv1x1 = nn.Conv2d(4 * self.d_nc, out_channels, 1, bias=bias)
        self.act = conv(mode=mode[-1], negative_slope=negative_slope)
        self.esa = ESA(in_channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for distil, refine in (
            (self.conv1_d, self.conv1_r),
            (self.conv2_d, self.conv2_r),
            (self.conv3_d, self.conv3_r),
        ):
            parts.append(distil(x))
            x = self.act(x + refine(x))
        parts.append(self.conv4_d(x))
        return self.esa(self.conv1x1(self.act(torch.cat(parts, dim=1))))


def _check_convolution_first(mode: str) -> None:
    if not mode.startswith("C"):
        raise ValueError(f'mode must begin with the convolution, "C", not "{mode}"')

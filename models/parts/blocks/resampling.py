"""Changing the resolution. A `mode` here is the factor, then at most two letters of `conv`, as in "2" or "3BR"."""

import torch.nn.functional as F
from torch import Tensor, nn

from .letters import Padding, Size, conv, sequential


def pixel_unshuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(N, C, rH, rW) to (N, C r r, H, W). Contiguous whatever the input's layout, so that a caller can `view` it."""
    return F.pixel_unshuffle(input, upscale_factor).contiguous()


class PixelUnShuffle(nn.Module):
    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.upscale_factor)

    def extra_repr(self) -> str:
        return f"upscale_factor={self.upscale_factor}"


def upsample_pixelshuffle(
    in_channels: int = 64,
    out_channels: int = 3,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Padding = 1,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """A convolution, then a pixel shuffle."""
    before_shuffle = out_channels * _factor(mode, "234") ** 2
    if "B" in mode or "I" in mode:  # it would be built for the channels before the shuffle, and could never run
        raise ValueError(f'mode "{mode}" normalises, which needs upsample_upconv or upsample_convtranspose')
    return conv(in_channels, before_shuffle, kernel_size, stride, padding, bias, "C" + mode, negative_slope)


def upsample_upconv(
    in_channels: int = 64,
    out_channels: int = 3,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Padding = 1,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """Nearest-neighbour enlargement, then a convolution."""
    letters = mode.replace(mode[:1], {2: "UC", 3: "uC", 4: "vC"}[_factor(mode, "234")])
    return conv(in_channels, out_channels, kernel_size, stride, padding, bias, letters, negative_slope)


def upsample_convtranspose(
    in_channels: int = 64,
    out_channels: int = 3,
    kernel_size: Size = 2,
    stride: Size = 2,
    padding: Padding = 0,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """A transposed convolution. The factor is its kernel and its stride, whatever those two arguments say."""
    factor = _factor(mode, "234")
    return conv(in_channels, out_channels, factor, factor, padding, bias, mode.replace(mode[0], "T"), negative_slope)


def downsample_strideconv(
    in_channels: int = 64,
    out_channels: int = 64,
    kernel_size: Size = 2,
    stride: Size = 2,
    padding: Padding = 0,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """A strided convolution. The factor is its kernel and its stride, whatever those two arguments say."""
    factor = _factor(mode, "234")
    return conv(in_channels, out_channels, factor, factor, padding, bias, mode.replace(mode[0], "C"), negative_slope)


def downsample_maxpool(
    in_channels: int = 64,
    out_channels: int = 64,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Padding = 0,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """The maximum of each cell, then a convolution. By default that is unpadded, and takes two more pixels off."""
    pool = nn.MaxPool2d(_factor(mode, "23"))
    letters = "C" + mode[1:].replace(mode[0], "MC")
    return sequential(
        pool, conv(in_channels, out_channels, kernel_size, stride, padding, bias, letters, negative_slope)
    )


def downsample_avgpool(
    in_channels: int = 64,
    out_channels: int = 64,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Padding = 1,
    bias: bool = True,
    mode: str = "2R",
    negative_slope: float = 0.2,
) -> nn.Module:
    """The mean of each cell, then a convolution."""
    pool = nn.AvgPool2d(_factor(mode, "23"))
    letters = "C" + mode[1:].replace(mode[0], "AC")
    return sequential(
        pool, conv(in_channels, out_channels, kernel_size, stride, padding, bias, letters, negative_slope)
    )


def _factor(mode: str, digits: str) -> int:
    if not 1 <= len(mode) <= 3 or mode[0] not in digits:
        raise ValueError(f'mode must be a factor ({", ".join(digits)}) and at most two letters, not "{mode}"')
    return int(mode[0])

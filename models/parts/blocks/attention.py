"""Blocks that weigh channels or positions by what the whole image holds."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from .letters import Padding, Size, conv
from .resampling import downsample_avgpool, downsample_maxpool, downsample_strideconv
from .residual import branch_letters, last_norm_of

_DOWNSAMPLERS = {"avgpool": downsample_avgpool, "maxpool": downsample_maxpool, "strideconv": downsample_strideconv}


class CALayer(nn.Module):
    """Channel attention: a gate on each channel, from the means of all (Zhang et al., RCAN, 2018)."""

    def __init__(self, channel: int = 64, reduction: int = 16) -> None:
        super().__init__()
        narrow = channel // reduction
        self.avg_pool = nn.AdaptiveAvgPool2d(1)
        self.conv_fc = nn.Sequential(
            nn.Conv2d(channel, narrow, 1), nn.ReLU(inplace=True), nn.Conv2d(narrow, channel, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv_fc(self.avg_pool(x))


class RCABlock(nn.Module):
    """A residual block whose branch ends in channel attention."""

    def __init__(
        self,
        in_channels: int = 64,
        out_channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CRC",
        reduction: int = 16,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        letters = branch_letters(in_channels, out_channels, mode)
        self.res = conv(in_channels, out_channels, kernel_size, stride, padding, bias, letters, negative_slope)
        self.ca = CALayer(out_channels, reduction)
        self.last_norm = last_norm_of("res", letters)

    def forward(self, x: Tensor) -> Tensor:
        return self.ca(self.res(x)) + x


class RCAGroup(nn.Module):
    """One skip around `nb` of `RCABlock` and a convolution, which is always 3 x 3 and has a bias."""

    def __init__(
        self,
        in_channels: int = 64,
        out_channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CRC",
        reduction: int = 16,
        nb: int = 12,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        letters = branch_letters(in_channels, out_channels, mode)
        blocks = [
            RCABlock(in_channels, out_channels, kernel_size, stride, padding, bias, letters, reduction, negative_slope)
            for _ in range(nb)
        ]
        self.rg = nn.Sequential(*blocks, conv(out_channels, out_channels, mode="C"))

    def forward(self, x: Tensor) -> Tensor:
        return self.rg(x) + x


class ESA(nn.Module):
    """Enhanced spatial attention: a gate on each value, found at a sixth of the resolution (Liu et al., RFANet, 2020).

    Height and width must be at least 15. `bias` has no effect: saved files hold the biases either way.
    """

    def __init__(self, channel: int = 64, reduction: int = 4, bias: bool = True) -> None:
        super().__init__()
        self.r_nc = narrow = channel // reduction
        self.conv1 = nn.Conv2d(channel, narrow, 1)
        self.conv21 = nn.Conv2d(narrow, narrow, 1)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, stride=2)
        self.conv3, self.conv4, self.conv5 = (nn.Conv2d(narrow, narrow, 3, padding=1) for _ in range(3))
        self.conv6 = nn.Conv2d(narrow, channel, 1)
        self.sigmoid = nn.Sigmoid()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.conv1(x)
        coarse = F.max_pool2d(self.conv2(fine), 7, stride=3)
        coarse = self.conv5(self.relu(self.conv4(self.relu(self.conv3(coarse)))))
        context = F.interpolate(coarse, x.shape[-2:], mode="bilinear")
        return x * self.sigmoid(self.conv6(context + self.conv21(fine)))


class NonLocalBlock2D(nn.Module):
    """Each pixel attends to all, or with `downsample` to a halved image (Wang et al., Non-local Networks, 2018).

    `negative_slope` has no effect: an L in `act_mode` has the slope 0.2, with which saved files were trained.
    """

    def __init__(
        self,
        nc: int = 64,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Padding = 0,
        bias: bool = True,
        act_mode: str = "B",
        downsample: bool = False,
        downsample_mode: str = "maxpool",
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        if downsample and downsample_mode not in _DOWNSAMPLERS:
            raise ValueError(f'downsample_mode must be one of {", ".join(_DOWNSAMPLERS)}, not "{downsample_mode}"')
        self.inter_nc = nc // 2
        self.W = conv(self.inter_nc, nc, kernel_size, stride, padding, bias, "C" + act_mode)
        self.theta = conv(nc, self.inter_nc, kernel_size, stride, padding, bias, "C")
        embedding = partial(_DOWNSAMPLERS[downsample_mode], mode="2") if downsample else partial(conv, mode="C")
        self.phi, self.g = (embedding(nc, self.inter_nc, kernel_size, stride, padding, bias) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        values, queries, keys = self.g(x).flatten(2), self.theta(x).flatten(2), self.phi(x).flatten(2)  # N, C, pixels
        weights = (queries.mT @ keys).softmax(dim=-1)
        gathered = (weights @ values.mT).mT.contiguous()
        return self.W(gathered.unflatten(2, x.shape[2:])) + x

"""The layers and blocks that the networks share.

Keys in a checkpoint are positions in these chains, so adding or moving a layer, even one without weights, breaks
every saved file.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.nn.padding import pad_to_multiple as pad_to_multiple

ActMode = Literal["R", "L", "BR", "BL", "IR", "IL"]
UpsampleMode = Literal["upconv", "pixelshuffle", "convtranspose"]
DownsampleMode = Literal["strideconv", "avgpool", "maxpool"]


def chain(*layers: nn.Module) -> nn.Module:
    """The layers in turn, numbered flat: inner chains are spliced in, and a lone layer gets no number."""
    if len(layers) == 1:
        return layers[0]
    return nn.Sequential(
        *(part for layer in layers for part in (layer if isinstance(layer, nn.Sequential) else [layer]))
    )


def conv(in_nc: int, out_nc: int, kernel_size: int = 3, *, bias: bool = True, dilation: int = 1) -> nn.Conv2d:
    """A convolution that keeps the size."""
    return nn.Conv2d(in_nc, out_nc, kernel_size, padding=dilation * (kernel_size // 2), dilation=dilation, bias=bias)


def activation(letters: str, nc: int, slope: float = 0.2) -> list[nn.Module]:
    """One layer for each letter: BatchNorm, InstanceNorm, ReLU or Leaky ReLU."""
    layers: dict[str, Callable[[], nn.Module]] = {
        "B": lambda: nn.BatchNorm2d(nc, eps=1e-4, momentum=0.9),
        "I": lambda: nn.InstanceNorm2d(nc, affine=True),
        "R": lambda: nn.ReLU(inplace=True),
        "L": lambda: nn.LeakyReLU(slope, inplace=True),
    }
    return [_pick(layers, letter, "each letter of act_mode")() for letter in letters.upper()]


def conv_act(in_nc: int, out_nc: int, letters: str, *, bias: bool = True, slope: float = 0.2) -> nn.Module:
    return chain(conv(in_nc, out_nc, bias=bias), *activation(letters, out_nc, slope))


def upsample(in_nc: int, out_nc: int, mode: str, factor: int = 2, *, bias: bool = True) -> nn.Module:
    """Enlarge in one step."""
    if factor not in (2, 3, 4):
        raise ValueError(f"scale must be 2, 3 or 4, not {factor}")
    steps: dict[str, Callable[[], nn.Module]] = {
        "upconv": lambda: chain(nn.Upsample(scale_factor=factor), conv(in_nc, out_nc, bias=bias)),
        "pixelshuffle": lambda: chain(conv(in_nc, out_nc * factor**2, bias=bias), nn.PixelShuffle(factor)),
        "convtranspose": lambda: nn.ConvTranspose2d(in_nc, out_nc, factor, stride=factor, bias=bias),
    }
    return _pick(steps, mode, "upsample_mode")()


def downsample(in_nc: int, out_nc: int, mode: str, *, bias: bool = True) -> nn.Module:
    """Halve the size. With `maxpool` the convolution is unpadded, and takes two more pixels off."""
    steps: dict[str, Callable[[], nn.Module]] = {
        "strideconv": lambda: nn.Conv2d(in_nc, out_nc, 2, stride=2, bias=bias),
        "avgpool": lambda: chain(nn.AvgPool2d(2), conv(in_nc, out_nc, bias=bias)),
        "maxpool": lambda: chain(nn.MaxPool2d(2), nn.Conv2d(in_nc, out_nc, 3, bias=bias)),
    }
    return _pick(steps, mode, "downsample_mode")()


def upsampling_factors(scale: int) -> list[int]:
    """The steps in which a network reaches `scale`: one of 3, or as many of 2 as it takes."""
    if scale == 3:
        return [3]
    if scale < 1 or scale.bit_count() != 1:
        raise ValueError(f"scale must be 3 or a power of two, not {scale}")
    return [2] * (scale.bit_length() - 1)


def plain_stack(in_nc: int, nc: int, depth: int, act_mode: str, tail: nn.Module) -> nn.Module:
    """`depth` convolutions, of which `tail` holds the last. The first is not normalised."""
    if depth < 2:
        raise ValueError(f"nb counts the first and the last convolution, so it must be at least 2, not {depth}")
    return chain(conv_act(in_nc, nc, act_mode[-1]), *(conv_act(nc, nc, act_mode) for _ in range(depth - 2)), tail)


def residual_trunk(in_nc: int, nc: int, blocks: list[nn.Module]) -> nn.Module:
    """A convolution, then one long skip around the blocks and a second convolution."""
    return chain(conv(in_nc, nc), Shortcut(chain(*blocks, conv(nc, nc))))


def enlarging_tail(nc: int, out_nc: int, scale: int, act_mode: str, upsample_mode: str, *, bias: bool) -> nn.Module:
    """Activated upsampling steps, then two convolutions. It sees at most two input pixels to each side."""
    factors = upsampling_factors(scale)
    if factors and upsample_mode == "pixelshuffle" and len(act_mode) > 1:
        raise ValueError(f'act_mode "{act_mode}" normalises, which needs upsample_mode "upconv" or "convtranspose"')
    steps = (chain(upsample(nc, nc, upsample_mode, factor), *activation(act_mode, nc)) for factor in factors)
    return chain(*steps, conv_act(nc, nc, act_mode), conv(nc, out_nc, bias=bias))


def local_reach(radius: int, act_mode: str) -> int | None:
    """`radius`, unless InstanceNorm makes each pixel depend on the whole image."""
    return None if "I" in act_mode.upper() else radius


def start_small(module: nn.Module) -> None:
    """A tenth of He's initialisation, which keeps a deep residual trunk near the identity (Wang et al., 2018)."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.1 * (2 / layer.weight.shape[1:].numel()) ** 0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Shortcut(nn.Module):
    def __init__(self, sub: nn.Module) -> None:
        super().__init__()
        self.sub = sub

    def forward(self, x: Tensor) -> Tensor:
        return x + self.sub(x)


class ResBlock(nn.Module):
    """Two convolutions with an activation between them, added to the input."""

    reach = 2

    def __init__(self, nc: int, act_mode: str, *, bias: bool = True) -> None:
        super().__init__()
        self.res = chain(conv_act(nc, nc, act_mode, bias=bias), conv(nc, nc, bias=bias))
        self.last_norm = "res.1" if len(act_mode) > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        return x + self.res(x)


class ScaledResBlock(nn.Module):
    """EDSR's block: two convolutions with a ReLU between them, times a factor, added to the input."""

    def __init__(self, nc: int, factor: float = 1) -> None:
        super().__init__()
        self.factor = factor
        self.conv1 = conv(nc, nc)
        self.conv2 = conv(nc, nc)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv2(self.conv1(x).relu_())
        return x + (branch if self.factor == 1 else self.factor * branch)


class DenseBlock(nn.Module):
    """Five convolutions, each fed all earlier features. Without `act_mode` they are bare, with a leaky ReLU after."""

    def __init__(self, nc: int, growth: int, act_mode: str = "") -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (conv_act(nc + i * growth, growth, act_mode) for i in range(4))
        self.conv5 = conv_act(nc + 4 * growth, nc, act_mode[:-1])
        self.act = nn.Identity() if act_mode else nn.LeakyReLU(0.2, inplace=True)
        self.last_norm = "conv5.1" if len(act_mode) > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            features = torch.cat([features, self.act(layer(features))], dim=1)
        return x + 0.2 * self.conv5(features)


class ResidualInResidual(nn.Module):
    """ESRGAN's block: three dense blocks inside one more skip."""

    reach = 15

    def __init__(self, nc: int, growth: int, act_mode: str = "", name: str = "RDB") -> None:
        super().__init__()
        for number in (1, 2, 3):
            self.add_module(f"{name}{number}", DenseBlock(nc, growth, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.children()
        return x + 0.2 * third(second(first(x)))


def _pick(table: dict[str, Callable[[], nn.Module]], name: str, what: str) -> Callable[[], nn.Module]:
    if name not in table:
        raise ValueError(f'{what} must be one of {", ".join(table)}, not "{name}"')
    return table[name]


def gelu_mlp(dim: int, hidden: int) -> nn.Module:
    """A transformer block's, under the published keys."""
    return nn.Sequential(OrderedDict(fc1=nn.Linear(dim, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, dim)))


def drop_path(branch: Tensor, rate: float, training: bool) -> Tensor:
    """Stochastic depth: in training, a sample loses the whole branch at this rate."""
    if not (training and rate):
        return branch
    return branch * F.dropout(branch.new_ones(branch.shape[0], *[1] * (branch.ndim - 1)), rate)

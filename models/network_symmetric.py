"""A super-resolver for small budgets of compute, which treats all flips and quarter turns of a picture alike.

Its layers are group convolutions (Cohen and Welling, 2016): each learnt filter is applied in all eight poses. So one
pass gives what a self-ensemble averages, and a patch teaches every pose at once.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

_POSES = 8
_DETAIL_GAIN = 10  # a photo's detail is about a tenth of its range, and would be drowned by it


def _poses(x: Tensor) -> Tensor:
    """The turns of the last two axes and of their mirror image, along a new second axis."""
    return torch.stack([side.rot90(turns, (-2, -1)) for side in (x, x.flip(-1)) for turns in range(4)], 1)


def _first_places(in_nc: int, filters: int) -> Tensor:
    """For each number of the full kernel, its place in the learnt weight, filters x in_nc x 3 x 3."""
    return _poses(torch.arange(filters * in_nc * 9).view(filters, in_nc, 3, 3)).flatten(0, 1)


def _inner_places(filters: int) -> Tensor:
    """A filter that turns also reads other channels: those whose own filters have turned the same way."""
    once = _poses(torch.arange(4).view(1, 2, 2))[0]
    twice = _poses(once)  # first pose x second pose x 2 x 2
    source = (twice[:, :, None] == once).flatten(3).all(3).int().argmax(0)  # second pose x resulting pose: the first
    places = _first_places(filters * _POSES, filters).view(filters, _POSES, filters, _POSES, 3, 3)
    return places.take_along_dim(source.view(1, _POSES, 1, _POSES, 1, 1), 3).view(-1, filters * _POSES, 3, 3)


def _last_places(out_nc: int, filters: int, scale: int) -> Tensor:
    """Each channel paints a stamp of 3 x 3 input pixels, which turns as a whole at the output's resolution."""
    stamps = torch.arange(out_nc * scale**2 * filters * 9).view(out_nc * scale**2, filters, 3, 3).transpose(0, 1)
    return F.pixel_unshuffle(_poses(F.pixel_shuffle(stamps, scale)).flatten(0, 1), scale).transpose(0, 1)


class SharedConv(nn.Conv2d):
    """A 3 x 3 convolution whose kernel is gathered from its smaller weight. A bias serves all poses of its filter."""

    constant_buffers = ("places",)
    places: Tensor

    def __init__(self, in_channels: int, out_channels: int, places: Tensor, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=bias)
        # Channels last: the features take the kernel's layout, and narrow ones are faster in this.
        self.register_buffer("places", places.permute(0, 2, 3, 1).contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.flatten().index_select(0, self.places.flatten()).view_as(self.places)
        bias = None if self.bias is None else self.bias[:, None].expand(-1, _POSES).flatten()
        return F.conv2d(x, kernel.permute(0, 3, 1, 2), bias, padding=1)


class SymmetricBlock(nn.Module):
    """Two convolutions with a ReLU between them, added to the input."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        self.first, self.second = (SharedConv(filters * _POSES, filters, _inner_places(filters)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.relu(self.first(x), inplace=True))


class SymmetricSR(nn.Module):
    """Predicts what a bicubic enlargement lacks. Flipping or turning the input does the same to the output.

    Args:
        in_nc: Channels of the input, and so of the output.
        nc: Width, a multiple of 8: each filter makes a channel for each of its poses.
        nb: Number of residual blocks.
        upscale: Enlargement.
    """

    option_names = {"upscale": "scale"}

    def __init__(
        self, in_nc: PositiveInt = 3, nc: PositiveInt = 32, nb: PositiveInt = 8, upscale: PositiveInt = 2
    ) -> None:
        super().__init__()
        if nc % _POSES:
            raise ValueError(f"nc must be a multiple of {_POSES}, not {nc}.")
        filters, self.upscale = nc // _POSES, upscale
        self.head = SharedConv(in_nc, filters, _first_places(in_nc, filters))
        self.body = nn.Sequential(*(SymmetricBlock(filters) for _ in range(nb)))
        self.tail = SharedConv(filters, in_nc * upscale**2, _last_places(in_nc, filters, upscale), bias=False)
        self.tail.weight.detach().mul_(0.035)  # start near the enlargement
        self.limits = Limits(in_nc, in_nc, upscale, reach=2 * nb + 3)

    def forward(self, x: Tensor) -> Tensor:
        smooth = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        features = self.body(self.head((x - smooth) * _DETAIL_GAIN + (smooth - 0.5)))
        detail = F.pixel_shuffle(self.tail(features), self.upscale) / _DETAIL_GAIN
        return detail + F.interpolate(x, scale_factor=self.upscale, mode="bicubic")

"""A plain stack of convolutions, small enough to train on a CPU."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Literal

from torch import Tensor, nn

from .base import Backbone


class ConvNet(Backbone):
    """A 3x3 convolution, BatchNorm and ReLU for each width, then a global average."""

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 128),
        strides: Sequence[int] | None = None,
        downsample: Literal["stride", "maxpool"] = "stride",
    ) -> None:
        super().__init__()
        strides = strides or default_strides(len(widths))
        self.layers = nn.ModuleList(
            _layer(in_channels, width, stride, pool=downsample == "maxpool" and stride > 1)
            for (in_channels, width), stride in zip(pairwise([3, *widths]), strides, strict=True)
        )
        self.num_features = widths[-1]
        self._strides, self._widths = list(accumulate(strides, mul)), list(widths)

    @property
    def stage_layout(self) -> dict[int, int]:
        return dict(zip(self._strides, self._widths))

    def stages(self, x: Tensor) -> list[Tensor]:
        x, maps = self.normalize(x), {}
        for stride, layer in zip(self._strides, self.layers):
            maps[stride] = x = layer(x)
        return list(maps.values())


def default_strides(depth: int) -> list[int]:
    return [2 if index < 3 else 1 for index in range(depth)]


def _layer(in_channels: int, width: int, stride: int, pool: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, width, 3, 1 if pool else stride, padding=1, bias=False),
        nn.BatchNorm2d(width),
        *([nn.MaxPool2d(stride, ceil_mode=True)] if pool else []),
        nn.ReLU(inplace=True),
    )

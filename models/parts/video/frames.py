"""Layers for images, on each frame of a clip. Clips are N x T x h x w x C here: every pixel is a token."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn


def per_frame(function: Callable[..., Tensor], *clips: Tensor) -> Tensor:
    """`function` takes and gives images, N x C x h x w."""
    images = function(*(clip.flatten(0, 1).movedim(-1, 1) for clip in clips))
    return images.movedim(1, -1).unflatten(0, clips[0].shape[:2])


def resized(clip: Tensor, factor: float, mode: str = "bilinear") -> Tensor:
    return clip if factor == 1 else per_frame(partial(F.interpolate, scale_factor=factor, mode=mode), clip)


def numbered(layers: Mapping[int, nn.Module]) -> nn.Sequential:
    """The layers in turn, under their numbers in the published files, which have gaps."""
    return nn.Sequential(OrderedDict((str(number), layer) for number, layer in layers.items()))


class FrameConv(nn.Conv3d):
    """Has the weights of a 3-D convolution, as published, but runs as a 2-D one, for which devices are tuned."""

    def __init__(self, in_nc: int, out_nc: int, side: int = 3, *, stride: int = 1, groups: int = 1) -> None:
        super().__init__(in_nc, out_nc, (1, side, side), (1, stride, stride), (0, side // 2, side // 2), groups=groups)

    def forward(self, clip: Tensor) -> Tensor:
        weight, padding = self.weight.squeeze(2), self.kernel_size[1] // 2
        return per_frame(lambda x: F.conv2d(x, weight, self.bias, self.stride[1], padding, groups=self.groups), clip)


class FrameShuffle(nn.PixelShuffle):
    def forward(self, clip: Tensor) -> Tensor:
        return per_frame(super().forward, clip)

"""BasicVSR (Chan et al., 2021), with BasicSR's keys."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import ClipLimits

from .parts.layers import ScaledResBlock, conv, start_small
from .parts.video.checks import require_clip
from .parts.video.flow import warp
from .parts.video.spynet import SPyNet
from .starting_weights import StartingWeights

_SCALE = 4
_HEAD_WIDTH = 64
_SLOPE = 0.1


class BasicVSR(nn.Module):
    """Enlarges by 4, from features that follow the optical flow through the clip in both directions.

    Args:
        num_feat: Width.
        num_block: Number of residual blocks for each direction. The published weights have 30.
        spynet_path: File or address of the flow network's first weights. Not needed if whole weights are loaded.
    """

    def __init__(
        self, num_feat: PositiveInt = 64, num_block: PositiveInt = 15, spynet_path: StartingWeights = None
    ) -> None:
        super().__init__()
        self.num_feat = num_feat
        self.limits = ClipLimits(3, 3, _SCALE)
        self.spynet = SPyNet(spynet_path)
        self.backward_trunk = _trunk(num_feat, num_block)
        self.forward_trunk = _trunk(num_feat, num_block)
        self.fusion = conv(2 * num_feat, num_feat, 1)
        self.upconv1 = conv(num_feat, 4 * num_feat)
        self.upconv2 = conv(num_feat, 4 * _HEAD_WIDTH)
        self.conv_hr = conv(_HEAD_WIDTH, _HEAD_WIDTH)
        self.conv_last = conv(_HEAD_WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        require_clip(x, self.limits, "BasicVSR")
        from_future = self._propagate(self.backward_trunk, x)
        from_past = reversed(self._propagate(self.forward_trunk, x.flip(1)))
        return torch.stack([self._enlarge(*each) for each in zip(x.unbind(1), from_future, from_past)], dim=1)

    def _propagate(self, trunk: nn.Module, clip: Tensor) -> list[Tensor]:
        """Each frame's features, made of the frame and of the next frame's features."""
        *frames, last = clip.unbind(1)
        features = [trunk(F.pad(last, (0, 0, 0, 0, 0, self.num_feat)))]
        to_next = self.spynet(clip.movedim(2, -1))[0].movedim(-1, 2).unbind(1)
        for frame, flow in zip(reversed(frames), reversed(to_next)):
            features.append(trunk(torch.cat([frame, warp(features[-1], flow)], dim=1)))
        return features[::-1]

    def _enlarge(self, frame: Tensor, from_future: Tensor, from_past: Tensor) -> Tensor:
        x = F.leaky_relu_(self.fusion(torch.cat([from_future, from_past], dim=1)), _SLOPE)
        for widen in (self.upconv1, self.upconv2):
            x = F.leaky_relu_(F.pixel_shuffle(widen(x), 2), _SLOPE)
        details = self.conv_last(F.leaky_relu_(self.conv_hr(x), _SLOPE))
        return details + F.interpolate(frame, scale_factor=_SCALE, mode="bilinear")


def _trunk(width: int, depth: int) -> nn.Module:
    blocks = nn.Sequential(*(ScaledResBlock(width) for _ in range(depth)))
    start_small(blocks)
    main = nn.Sequential(conv(3 + width, width), nn.LeakyReLU(_SLOPE, inplace=True), blocks)
    return nn.Sequential(OrderedDict(main=main))

"""EDSR (Lim et al., 2017) and RCAN (Zhang et al., 2018), in BasicSR's keys."""

from collections import OrderedDict
from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.weights.layouts import Layout

from .parts.layers import ScaledResBlock, chain, conv, upsample, upsampling_factors


class EDSR(nn.Module):
    """Residual blocks without normalisation inside one long skip, then pixel shuffles.

    Args:
        num_in_ch: Channels of the input.
        num_out_ch: Channels of the output.
        num_feat: Width.
        num_block: Number of residual blocks.
        upscale: Enlargement: 3 or a power of two. By default `scale`.
        res_scale: Factor on each block's branch. The published weights of width 256 need 0.1.
        img_range: White, inside the network.
        rgb_mean: Taken off the input and added to the output: one value for each channel, or one for all.
    """

    has_basicsr_options = True
    usual_wrapper = "params"
    constant_buffers = ("mean",)
    mean: Tensor

    def __init__(
        self,
        num_in_ch: PositiveInt = 3,
        num_out_ch: PositiveInt = 3,
        num_feat: PositiveInt = 64,
        num_block: PositiveInt = 16,
        upscale: PositiveInt = 4,
        res_scale: float = 1,
        img_range: PositiveFloat = 255,
        rgb_mean: tuple[float, ...] = (0.4488, 0.4371, 0.4040),
    ) -> None:
        super().__init__()
        if len(rgb_mean) != 1 and not len(rgb_mean) == num_in_ch == num_out_ch:
            raise ValueError(f"rgb_mean has {len(rgb_mean)} values. Give one for each channel, or one, such as [0.5]")
        self.img_range, self.rgb_mean = img_range, rgb_mean
        self.register_buffer("mean", torch.tensor(rgb_mean).view(-1, 1, 1), persistent=False)
        self.conv_first = conv(num_in_ch, num_feat)
        self.body = nn.Sequential(*(ScaledResBlock(num_feat, res_scale) for _ in range(num_block)))
        self.conv_after_body = conv(num_feat, num_feat)
        steps = [upsample(num_feat, num_feat, "pixelshuffle", factor) for factor in upsampling_factors(upscale)]
        self.upsample = chain(*steps)
        self.conv_last = conv(num_feat, num_out_ch)
        self.limits = Limits(num_in_ch, num_out_ch, upscale, reach=2 * num_block + 4)

    def forward(self, x: Tensor) -> Tensor:
        features = self.conv_first((x - self.mean) * self.img_range)
        features = features + self.conv_after_body(self.body(features))
        return self.conv_last(self.upsample(features)) / self.img_range + self.mean

    def key_layouts(self) -> list[Layout]:
        """Its authors' files hold the mean as two fixed convolutions."""
        steps, (ours, theirs) = range(0, len(list(self.upsample.children())), 2), zip(*self._body_layers())
        shift = self.img_range * torch.tensor(self.rgb_mean)
        same = torch.eye(len(shift))[..., None, None]
        return [
            Layout("basicsr", ["conv_first", *ours, "conv_after_body", *(f"upsample.{n}" for n in steps), "conv_last"]),
            Layout(
                "edsr",
                ["head.0", *theirs, f"body.{len(self.body)}", *(f"tail.0.{n}" for n in steps), "tail.1"],
                {"sub_mean.weight": same, "sub_mean.bias": -shift, "add_mean.weight": same, "add_mean.bias": shift},
            ),
        ]

    def _body_layers(self) -> list[tuple[str, str]]:
        """Each as we name it, and as its authors do."""
        blocks = range(len(self.body))
        return [(f"body.{block}.conv{n + 1}", f"body.{block}.body.{2 * n}") for block in blocks for n in (0, 1)]


class RCAN(EDSR):
    """EDSR's frame around groups of residual blocks that weigh their channels.

    Args:
        num_in_ch: Channels of the input.
        num_out_ch: Channels of the output.
        num_feat: Width.
        num_group: Number of groups.
        num_block: Number of blocks in each group.
        squeeze_factor: How many times narrower the attention is.
        upscale: Enlargement: 3 or a power of two. By default `scale`.
        res_scale: Factor on each block's branch.
        img_range: White, inside the network.
        rgb_mean: Taken off the input and added to the output: one value for each channel, or one for all.
    """

    def __init__(
        self,
        num_in_ch: PositiveInt = 3,
        num_out_ch: PositiveInt = 3,
        num_feat: PositiveInt = 64,
        num_group: PositiveInt = 10,
        num_block: PositiveInt = 16,
        squeeze_factor: PositiveInt = 16,
        upscale: PositiveInt = 4,
        res_scale: float = 1,
        img_range: PositiveFloat = 255,
        rgb_mean: tuple[float, ...] = (0.4488, 0.4371, 0.4040),
    ) -> None:
        super().__init__(num_in_ch, num_out_ch, num_feat, 0, upscale, res_scale, img_range, rgb_mean)
        if squeeze_factor > num_feat:
            raise ValueError(f"squeeze_factor ({squeeze_factor}) cannot exceed num_feat ({num_feat})")
        self.num_block = num_block
        for _ in range(num_group):
            blocks = (_AttendingBlock(num_feat, num_feat // squeeze_factor, res_scale) for _ in range(num_block))
            self.body.append(_Group(OrderedDict(residual_group=nn.Sequential(*blocks), conv=conv(num_feat, num_feat))))
        self.limits = replace(self.limits, reach=None)  # the attention averages over the whole image

    def _body_layers(self) -> list[tuple[str, str]]:
        inside = {"0": "0", "2": "2", "3.attention.1": "3.conv_du.0", "3.attention.3": "3.conv_du.2"}
        layers = [
            (f"residual_group.{block}.rcab.{ours}", f"body.{block}.body.{theirs}")
            for block in range(self.num_block)
            for ours, theirs in inside.items()
        ] + [("conv", f"body.{self.num_block}")]
        return [(f"body.{n}.{ours}", f"body.{n}.{theirs}") for n in range(len(self.body)) for ours, theirs in layers]


class _Group(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _AttendingBlock(nn.Module):
    def __init__(self, nc: int, narrow: int, factor: float) -> None:
        super().__init__()
        self.factor = factor
        self.rcab = nn.Sequential(conv(nc, nc), nn.ReLU(inplace=True), conv(nc, nc), _ChannelWeights(nc, narrow))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.factor * self.rcab(x)


class _ChannelWeights(nn.Module):
    def __init__(self, nc: int, narrow: int) -> None:
        super().__init__()
        squeeze, widen = conv(nc, narrow, 1), conv(narrow, nc, 1)
        self.attention = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(inplace=True), widen, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.attention(x)

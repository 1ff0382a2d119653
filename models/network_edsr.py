"""EDSR (Lim et al., 2017), in BasicSR's keys."""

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
        blocks, steps = range(len(self.body)), range(0, len(list(self.upsample.children())), 2)
        ours = [f"body.{block}.conv{layer}" for block in blocks for layer in (1, 2)]
        theirs = [f"body.{block}.body.{layer}" for block in blocks for layer in (0, 2)]
        shift = self.img_range * torch.tensor(self.rgb_mean)
        same = torch.eye(len(shift))[..., None, None]
        return [
            Layout("basicsr", ["conv_first", *ours, "conv_after_body", *(f"upsample.{n}" for n in steps), "conv_last"]),
            Layout(
                "edsr",
                ["head.0", *theirs, f"body.{len(blocks)}", *(f"tail.0.{n}" for n in steps), "tail.1"],
                {"sub_mean.weight": same, "sub_mean.bias": -shift, "add_mean.weight": same, "add_mean.bias": shift},
            ),
        ]

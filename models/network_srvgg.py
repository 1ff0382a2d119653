"""Real-ESRGAN's small generator (Wang et al., 2021), in the keys of `realesr-general-x4v3` and its like."""

from typing import Literal

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.weights.layouts import Layout

from .parts.layers import conv


class SRVGGNetCompact(nn.Module):
    """A plain stack of convolutions that predicts what a nearest-neighbour enlargement lacks.

    Args:
        num_in_ch: Channels of the input.
        num_out_ch: Channels of the output.
        num_feat: Width.
        num_conv: Number of convolutions between the first and the last.
        upscale: Enlargement. By default `scale`.
        act_type: The activation.
    """

    has_basicsr_options = True
    usual_wrapper = "params"

    def __init__(
        self,
        num_in_ch: PositiveInt = 3,
        num_out_ch: PositiveInt = 3,
        num_feat: PositiveInt = 64,
        num_conv: NonNegativeInt = 16,
        upscale: PositiveInt = 4,
        act_type: Literal["prelu", "relu", "leakyrelu"] = "prelu",
    ) -> None:
        super().__init__()
        if num_in_ch not in (1, num_out_ch):
            raise ValueError(f"the input is added to the output, so num_in_ch ({num_in_ch}) must equal num_out_ch")
        self.upscale = upscale
        self.body = nn.Sequential()
        for channels in (num_in_ch, *[num_feat] * num_conv):
            fixed = nn.ReLU(inplace=True) if act_type == "relu" else nn.LeakyReLU(0.1, inplace=True)
            self.body.extend([conv(channels, num_feat), nn.PReLU(num_feat) if act_type == "prelu" else fixed])
        self.body.append(conv(num_feat, num_out_ch * upscale**2))
        self.limits = Limits(num_in_ch, num_out_ch, upscale, reach=num_conv + 2)

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.body(x), self.upscale) + F.interpolate(x, scale_factor=self.upscale)

    def key_layouts(self) -> list[Layout]:
        return [Layout("basicsr", [f"body.{n}" for n, layer in enumerate(self.body) if hasattr(layer, "weight")])]

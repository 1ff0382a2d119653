"""SRMD (Zhang, Zuo and Zhang, 2018)."""

from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

from .parts.layers import ActMode, UpsampleMode, local_reach, plain_stack, upsample


class SRMD(nn.Module):
    """Super-resolution for many degradations, which extra input channels describe.

    Args:
        in_nc: Channels of the input: the image, 15 for the blur kernel's code and, optionally, the noise level.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of convolutions.
        upscale: Enlargement: 2, 3 or 4.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        upsample_mode: How the last layer enlarges.
    """

    option_names = {"upscale": "scale"}

    def __init__(
        self,
        in_nc: PositiveInt = 19,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 128,
        nb: PositiveInt = 12,
        upscale: PositiveInt = 4,
        act_mode: ActMode = "R",
        upsample_mode: UpsampleMode = "pixelshuffle",
    ) -> None:
        super().__init__()
        self.model = plain_stack(in_nc, nc, nb, act_mode, tail=upsample(nc, out_nc, upsample_mode, upscale))
        self.limits = Limits(in_nc, out_nc, upscale, reach=local_reach(nb, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

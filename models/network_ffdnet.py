"""FFDNet (Zhang, Zuo and Zhang, 2018)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.nn.padding import pad_to_multiple

from .parts.layers import ActMode, conv, local_reach, plain_stack


class FFDNet(nn.Module):
    """A denoiser for any noise level that works at half the resolution.

    Args:
        in_nc: Channels of the image. The noise level is not counted.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of convolutions.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
    """

    def __init__(
        self,
        in_nc: PositiveInt = 1,
        out_nc: PositiveInt = 1,
        nc: PositiveInt = 64,
        nb: PositiveInt = 15,
        act_mode: ActMode = "R",
    ) -> None:
        super().__init__()
        self.model = plain_stack(4 * in_nc + 1, nc, nb, act_mode, tail=conv(nc, 4 * out_nc))
        self.limits = Limits(in_nc, out_nc, scale=1, grid=2, reach=local_reach(2 * nb + 1, act_mode))

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        """`sigma` is the noise level on the [0, 1] scale, N x 1 x 1 x 1."""
        height, width = x.shape[-2:]
        cells = F.pixel_unshuffle(pad_to_multiple(x, 2), 2)
        cells = torch.cat([cells, sigma.expand_as(cells[:, :1])], dim=1)
        return F.pixel_shuffle(self.model(cells), 2)[..., :height, :width]

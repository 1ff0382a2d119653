"""ESRGAN's generator in its first key layout (Wang et al., 2018)."""

import logging

from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits
from kairkit.weights.layouts import Layout, rrdb_layouts

from .parts.layers import ActMode, ResidualInResidual, UpsampleMode, chain, enlarging_tail, local_reach, residual_trunk

logger = logging.getLogger("train")

_GROWTH = 32


class RRDB(nn.Module):
    """Residual-in-residual dense blocks inside one long skip, then upsampling.

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of blocks.
        gc: Has no effect: the growth is 32, as in every checkpoint of KAIR's. `rrdbnet` honours it.
        upscale: Enlargement: 3 or a power of two.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU). The published
            weights need L.
        upsample_mode: How each step enlarges.
    """

    option_names = {"upscale": "scale"}
    usual_layout = "esrgan"

    def __init__(
        self,
        in_nc: PositiveInt = 3,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 64,
        nb: PositiveInt = 23,
        gc: int = _GROWTH,
        upscale: PositiveInt = 4,
        act_mode: ActMode = "L",
        upsample_mode: UpsampleMode = "upconv",
    ) -> None:
        super().__init__()
        if gc != _GROWTH:
            logger.warning('"rrdb" always grows by %d channels, so gc %s is ignored. "rrdbnet" uses it.', _GROWTH, gc)
        self.model = chain(
            residual_trunk(in_nc, nc, [ResidualInResidual(nc, _GROWTH, act_mode) for _ in range(nb)]),
            enlarging_tail(nc, out_nc, upscale, act_mode, upsample_mode, bias=True),
        )
        self.limits = Limits(in_nc, out_nc, upscale, reach=local_reach(nb * ResidualInResidual.reach + 4, act_mode))
        self._is_rectified = act_mode == "R"
        is_published = (act_mode, upsample_mode) == ("L", "upconv") and upscale in (2, 4)
        self._layout_sizes = (nb, upscale // 2) if is_published else None

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._is_rectified and "model.1.sub.0.RDB1.conv5.0.weight" in tensors:
            logger.warning('These weights are in ESRGAN\'s own keys, and so need netG.act_mode "L", not "R".')
        return tensors

    def key_layouts(self) -> list[Layout]:
        return rrdb_layouts(*self._layout_sizes) if self._layout_sizes else []

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

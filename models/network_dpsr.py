"""The super-resolver prior of DPSR (Zhang, Zuo and Zhang, 2019)."""

from pydantic import PositiveInt

from .network_msrresnet import MSRResNet0
from .parts.layers import ActMode, UpsampleMode


class MSRResNet_prior(MSRResNet0):
    """A wider MSRResNet0 whose last input channel is the noise level.

    Args:
        in_nc: Channels of the input, the noise-level map included.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of residual blocks.
        upscale: Enlargement: 3 or a power of two.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        upsample_mode: How each step enlarges.
    """

    def __init__(
        self,
        in_nc: PositiveInt = 4,
        out_nc: PositiveInt = 3,
        nc: PositiveInt = 96,
        nb: PositiveInt = 16,
        upscale: PositiveInt = 4,
        act_mode: ActMode = "R",
        upsample_mode: UpsampleMode = "upconv",
    ) -> None:
        super().__init__(in_nc, out_nc, nc, nb, upscale, act_mode, upsample_mode)

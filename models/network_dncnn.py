"""Plain convolutional denoisers: DnCNN, FDnCNN and IRCNN."""

from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import Limits

from .parts.layers import ActMode, chain, conv, local_reach, plain_stack


class DnCNN(nn.Module):
    """Predicts the noise and subtracts it (Zhang et al., Beyond a Gaussian Denoiser, 2017).

    Args:
        in_nc: Channels of the input.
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
        nb: PositiveInt = 17,
        act_mode: ActMode = "BR",
    ) -> None:
        super().__init__()
        _check_residual(in_nc, out_nc)
        self.model = plain_stack(in_nc, nc, nb, act_mode, tail=conv(nc, out_nc))
        self.limits = Limits(in_nc, out_nc, scale=1, reach=local_reach(nb, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        return x - self.model(x)


class FDnCNN(nn.Module):
    """DnCNN for any noise level, given as a last input channel. It predicts the image (Zhang et al., FFDNet, 2018).

    Args:
        in_nc: Channels of the input, the noise-level map included.
        out_nc: Channels of the output.
        nc: Width.
        nb: Number of convolutions.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
    """

    def __init__(
        self,
        in_nc: PositiveInt = 2,
        out_nc: PositiveInt = 1,
        nc: PositiveInt = 64,
        nb: PositiveInt = 20,
        act_mode: ActMode = "R",
    ) -> None:
        super().__init__()
        self.model = plain_stack(in_nc, nc, nb, act_mode, tail=conv(nc, out_nc))
        self.limits = Limits(in_nc, out_nc, scale=1, reach=local_reach(nb, act_mode))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class IRCNN(nn.Module):
    """Seven dilated convolutions that predict the noise (Zhang et al., Learning Deep CNN Denoiser Prior, 2017).

    Args:
        in_nc: Channels of the input.
        out_nc: Channels of the output.
        nc: Width.
    """

    def __init__(self, in_nc: PositiveInt = 1, out_nc: PositiveInt = 1, nc: PositiveInt = 64) -> None:
        super().__init__()
        _check_residual(in_nc, out_nc)
        dilations = (2, 3, 4, 3, 2)
        body = (chain(conv(nc, nc, dilation=dilation), nn.ReLU(inplace=True)) for dilation in dilations)
        self.model = chain(conv(in_nc, nc), nn.ReLU(inplace=True), *body, conv(nc, out_nc))
        self.limits = Limits(in_nc, out_nc, scale=1, reach=sum(dilations) + 2)

    def forward(self, x: Tensor) -> Tensor:
        return x - self.model(x)


def _check_residual(in_nc: int, out_nc: int) -> None:
    if in_nc != out_nc:
        raise ValueError(
            f"the predicted noise is subtracted from the input, so in_nc ({in_nc}) and out_nc ({out_nc}) must be "
            'equal. "fdncnn" is a stack without that subtraction'
        )

"""Simulated 8-bit arithmetic: each convolution and linear layer rounds its weights and its input, in floating point.

Scales are measured on the first training batches and then stay, so no prediction depends on the rest of its batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LOWEST, _HIGHEST = -128, 127
_EXPONENTS_TRIED = (-3, 3)  # the first and the last, from that which just reaches the peak
_TINY = 2.0**-40  # the peak of an all-zero tensor


class Rounding(NamedTuple):
    per_channel: bool
    """A free scale for each output channel and each input. Otherwise one power of two for each tensor."""
    calibration_batches: int


class Rounder(nn.Module):
    """The scales of one layer. Until they are measured they are zero, and nothing is rounded."""

    weight_scale: Tensor
    input_scale: Tensor
    batches_seen: Tensor

    def __init__(self, weight: Tensor, rounding: Rounding) -> None:
        super().__init__()
        self.rounding = rounding
        shape = (len(weight), *[1] * (weight.ndim - 1)) if rounding.per_channel else ()
        self.register_buffer("weight_scale", torch.zeros(shape))
        self.register_buffer("input_scale", torch.zeros(()))
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.long))

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            # Only the device knows the count, since it undoes a skipped step. A GPU is not asked: it always measures.
            is_due = self.batches_seen < self.rounding.calibration_batches
            if not is_due.is_cpu or is_due:
                self._calibrate(x.detach(), weight.detach(), is_due)
        return round_to(x, self.input_scale), round_to(weight, self.weight_scale)

    def _calibrate(self, x: Tensor, weight: Tensor, is_due: Tensor) -> None:
        if self.rounding.per_channel:
            weight_scale, input_scale = _peak(weight, tuple(range(1, weight.ndim))) / _HIGHEST, _peak(x) / _HIGHEST
        else:
            weight_scale, input_scale = _best_power_of_two(weight), _power_of_two(x)
        self.weight_scale.copy_(weight_scale.view_as(self.weight_scale).where(is_due, self.weight_scale))
        self.input_scale.copy_(self.input_scale.maximum(input_scale).where(is_due, self.input_scale))
        self.batches_seen += is_due


class RoundedConv2d(nn.Conv2d):
    rounder: Rounder

    def forward(self, x: Tensor) -> Tensor:
        x, weight = self.rounder(x, self.weight)
        return self._conv_forward(x, weight, self.bias)


class RoundedLinear(nn.Linear):
    rounder: Rounder

    def forward(self, x: Tensor) -> Tensor:
        x, weight = self.rounder(x, self.weight)
        return F.linear(x, weight, self.bias)


_ROUNDED: dict[type, type] = {nn.Conv2d: RoundedConv2d, nn.Linear: RoundedLinear}


def quantize(network: nn.Module, rounding: Rounding) -> None:
    """Make every convolution and linear layer round, in place. Their weights keep their names."""
    for layer in list(network.modules()):
        if type(layer) in _ROUNDED:
            layer.__class__ = _ROUNDED[type(layer)]
            layer.rounder = Rounder(layer.get_parameter("weight"), rounding)


def is_calibrated(network: nn.Module) -> bool:
    return all(layer.batches_seen > 0 for layer in network.modules() if isinstance(layer, Rounder))


def round_to(x: Tensor, scale: Tensor) -> Tensor:
    """The nearest 8-bit multiple of `scale`, or `x` where that is zero. The gradient passes straight through."""
    exact = x.detach().float()
    return torch.where(scale > 0, _rounded(exact, scale), exact) + (x - x.detach())


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale.clamp_min(_TINY**2)).round_().clamp_(_LOWEST, _HIGHEST).mul_(scale)


def _peak(x: Tensor, dim: tuple[int, ...] = ()) -> Tensor:
    return x.abs().amax(dim).float().clamp_min(_TINY)


def _power_of_two(x: Tensor) -> Tensor:
    """The finest such scale whose range reaches the peak."""
    return (_peak(x) / -_LOWEST).log2().ceil().exp2()


def _best_power_of_two(weight: Tensor) -> Tensor:
    """The one with the least squared error, which may cut off the peak."""
    first, last = _EXPONENTS_TRIED
    candidates = _power_of_two(weight) * torch.arange(first, last + 1, device=weight.device).exp2()
    values = weight.flatten().float()
    errors = _rounded(values, candidates[:, None]).sub_(values).square_().sum(dim=1)
    return candidates.index_select(0, errors.argmin(dim=0, keepdim=True))  # an index without axes is read by the host

"""Small nudges to a layer's weights after an optimiser step, for use as `network.apply(regularizer_orth)`."""

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_NUDGE = 1e-4


def regularizer_orth(m: nn.Module) -> None:
    """Move a convolution's singular values towards the range from 0.5 to 1.5."""
    _nudge_singular_values(m, relative=False)


def regularizer_orth2(m: nn.Module) -> None:
    """The same, with the range taken relative to the mean singular value."""
    _nudge_singular_values(m, relative=True)


@torch.no_grad()
def regularizer_clip(m: nn.Module) -> None:
    """Move the weights and biases of a convolution or linear layer towards the range from -1.5 to 1.5."""
    if isinstance(m, _ConvNd | nn.Linear):
        for tensor in (m.weight, m.bias):
            if tensor is not None:
                tensor.copy_(_nudged(tensor, -1.5, 1.5))


@torch.no_grad()
def _nudge_singular_values(layer: nn.Module, relative: bool) -> None:
    if isinstance(layer, _ConvNd):
        left, values, right = torch.linalg.svd(layer.weight.flatten(1).T, full_matrices=False)
        unit = values.mean() if relative else 1.0
        matrix = (left * _nudged(values, 0.5 * unit, 1.5 * unit)) @ right
        layer.weight.copy_(matrix.T.reshape_as(layer.weight))


def _nudged(values: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return values + _NUDGE * (values < low) - _NUDGE * (values > high)

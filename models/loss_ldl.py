"""Locally discriminative learning (Liang et al., 2022), against the artefacts that an adversary invites."""

import torch.nn.functional as F
from torch import Tensor, nn

_WINDOW = 7


class LDLLoss(nn.Module):
    """L1, weighted by how restless the error is nearby, wherever G does no better than its moving average."""

    needs_average = True

    def forward(self, x: Tensor, y: Tensor, average: Tensor) -> Tensor:
        errors = (x - y).abs()
        error = errors.sum(1, keepdim=True)
        # A root has no finite gradient at 0.
        overall = error.var((1, 2, 3), keepdim=True).clamp(min=1e-20) ** 0.2
        is_worse = error >= (average - y).abs().sum(1, keepdim=True)
        return (overall * _local_variance(error) * is_worse * errors).mean()


def _local_variance(x: Tensor) -> Tensor:
    padded = F.pad(x, [_WINDOW // 2] * 4, "reflect")
    mean, mean_square = (F.avg_pool2d(values, _WINDOW, stride=1) for values in (padded, padded.square()))
    return (mean_square - mean.square()).clamp(min=0) * (_WINDOW**2 / (_WINDOW**2 - 1))

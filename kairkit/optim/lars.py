"""LARS (You et al., 2017), for large batches."""

from typing import Any

import torch
from torch import Tensor

from kairkit.optim.batched import BatchedOptimizer, Writer, batches, gradients_of

Groups = list[dict[str, Any]]


class LARS(BatchedOptimizer):
    """Layer-wise adaptive rate scaling, in SimCLR's form: the rate enters before the momentum."""

    def __init__(self, params: Groups, lr: float, momentum: float, weight_decay: float, trust: float = 0.001) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust})

    def _update(self, weights: list[Tensor], group: dict[str, Any], writer: Writer) -> None:
        for batch in batches(weights, lambda weight: weight.ndim > 1):
            updates = _scaled_updates(batch, group) if batch[0].ndim > 1 else gradients_of(batch)
            momenta = self._moments(batch, "momentum_buffer")
            writer.scale(momenta, group["momentum"])
            writer.add(momenta, updates, group["lr"])
            writer.add(batch, momenta, -1)
            del updates  # before the next batch's are made


def _scaled_updates(weights: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
    updates = list(torch._foreach_add(gradients_of(weights), weights, alpha=group["weight_decay"]))
    sizes, lengths = torch.stack(torch._foreach_norm(weights + updates)).chunk(2)
    ratios = torch.where(torch.minimum(sizes, lengths) > 0, group["trust"] * sizes / lengths, 1.0)
    torch._foreach_mul_(updates, ratios.unbind())
    return updates

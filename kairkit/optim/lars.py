"""LARS (You et al., 2017), for large batches."""

from typing import Any

import torch
from torch.optim import Optimizer

Groups = list[dict[str, Any]]


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling, in SimCLR's form: the rate enters before the momentum."""

    def __init__(self, params: Groups, lr: float, momentum: float, weight_decay: float, trust: float = 0.001) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if (update := weight.grad) is None:
                    continue
                if weight.ndim > 1:
                    update = update.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), group["trust"] * size / length, 1.0)
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                weight.sub_(state["momentum_buffer"].mul_(group["momentum"]).add_(update, alpha=group["lr"]))
        return loss

"""Muon (Jordan et al., 2024), for convolutions too. torch's own takes matrices alone, and always computes in bf16."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_NARROWEST = 16  # a first or last layer has too few rows or columns to gain
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAM_RMS = 0.2  # of Adam's usual update, so that one rate serves both kinds (Liu et al., 2025)


class Muon(Optimizer):
    """Steps along the orthogonalised momentum of each wide weight. The other tensors take AdamW's step."""

    def __init__(
        self, params: Any, lr: float, momentum: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    is_wide = weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _NARROWEST
                    update = (_muon_update if is_wide else _adam_update)(weight.grad, self.state[weight], group)
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
        return loss


def orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which keep the singular vectors and bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _muon_update(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
    ahead = gradient.lerp(momentum, group["momentum"]).flatten(1)  # Nesterov's; out x (in k k)
    return orthogonalize(ahead).mul_(_ADAM_RMS * max(ahead.shape) ** 0.5).reshape(gradient.shape)


def _adam_update(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
    state["step"] += 1
    first, second = group["betas"]
    mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first ** state["step"])
    square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second ** state["step"])
    return mean.div_(square.sqrt_().add_(1e-8))

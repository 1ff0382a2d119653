"""SOAP (Vyas et al., 2024): Adam along the principal axes of each weight's gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_LONGEST = 2048  # a side's axes take its square in memory and its cube in time
_EARLY_STEPS = 10  # the axes move fast at first, and are refreshed at every step


class SOAP(Optimizer):
    """A weight counts as a matrix, out x (in k k). Vectors, and matrices with a very long side, take AdamW's step.

    Args:
        refresh: Steps between two updates of the axes.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        eps: float = 1e-12,
        refresh: int = 40,
    ) -> None:
        if not (isinstance(refresh, int | float) and refresh >= 1 and refresh % 1 == 0):
            raise ValueError(f"refresh must be a positive number of steps, not {refresh!r}")
        if not (isinstance(eps, int | float) and eps > 0):
            raise ValueError(f"eps must be a positive number, not {eps!r}")
        settings = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": eps, "refresh": refresh}
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update = _update(weight.grad, self.state[weight], group)
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
        return loss


def _update(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    matrix = gradient.flatten(1) if gradient.ndim > 1 else gradient
    if not state:
        sides = matrix.shape if matrix.ndim == 2 and max(matrix.shape) <= _LONGEST else ()
        state.update(step=0, exp_avg=gradient.new_zeros(gradient.shape), exp_avg_sq=matrix.new_zeros(matrix.shape))
        state["covariances"] = [matrix.new_zeros(side, side) for side in sides]
        state["axes"] = [torch.eye(side, dtype=matrix.dtype, device=matrix.device) for side in sides]
    state["step"] += 1
    step, axes, (first, second) = state["step"], state["axes"], group["betas"]

    mean = state["exp_avg"].lerp_(gradient, 1 - first).reshape(matrix.shape)
    square = state["exp_avg_sq"].lerp_(_along(axes, matrix).square(), 1 - second)  # only this is kept along the axes
    bias = (1 - second**step) ** 0.5  # of the root, as the average began at zero
    update = _along([side.T for side in axes], _along(axes, mean) / square.sqrt().add_(group["eps"] * bias))

    for side, covariance in enumerate(state["covariances"]):
        rows = matrix.T if side else matrix
        covariance.addmm_(rows, rows.T, beta=second, alpha=1 - second)
        if step < _EARLY_STEPS or step % group["refresh"] == 0:
            axes[side], order = _refreshed(axes[side], covariance)
            state["exp_avg_sq"] = state["exp_avg_sq"].index_select(side, order)
    return update.mul_(bias / (1 - first**step)).reshape(gradient.shape)


def _along(axes: list[Tensor], matrix: Tensor) -> Tensor:
    return axes[0].T @ matrix @ axes[1] if axes else matrix


def _refreshed(axes: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """One step of orthogonal iteration. Gives the axes as columns, strongest first, and where each stood before."""
    # The small share of the old axes keeps those that no gradient has touched.
    images = (covariance / covariance.diagonal().sum().clamp_min(1e-30)) @ axes + 1e-7 * axes
    order = (axes * images).sum(0).argsort(descending=True, stable=True)
    return torch.linalg.qr(images[:, order]).Q.contiguous(), order

"""Muon (Jordan et al., 2024), for convolutions too. torch's own takes matrices alone, and always computes in bf16."""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from kairkit.optim.batched import BatchedOptimizer, DeviceWriter, Writer, batches, gradients_of

_NARROWEST = 16  # a first or last layer has too few rows or columns to gain
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAM_RMS = 0.2  # of Adam's usual update, so that one rate serves both kinds (Liu et al., 2025)
_EPSILON = 1e-8
_LEAST_NORM = 1e-12


class Muon(BatchedOptimizer):
    """Steps along the orthogonalised momentum of each wide weight. The other tensors take AdamW's step."""

    def __init__(
        self, params: Any, lr: float, momentum: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "betas": betas, "weight_decay": weight_decay})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for own in self.state.values():
            if "step" in own:  # a GPU counts in tensors, which torch loads onto no device in particular
                own["step"] = int(own["step"])

    def _update(self, weights: list[Tensor], group: dict[str, Any], writer: Writer) -> None:
        for batch in batches(weights, _is_wide):
            if _is_wide(batch[0]):
                _descend(batch, self._muon_updates(batch, group, writer), group, writer)
            elif isinstance(writer, DeviceWriter):
                self._fused_adamw(batch, group, writer.found_inf)
            else:
                _descend(batch, self._adam_updates(batch, group), group, writer)

    def _muon_updates(self, weights: list[Tensor], group: dict[str, Any], writer: Writer) -> list[Tensor]:
        gradients, momenta = gradients_of(weights), self._moments(weights, "momentum_buffer")
        writer.lerp(momenta, gradients, 1 - group["momentum"])
        ahead = list(torch._foreach_lerp(gradients, momenta, group["momentum"]))  # Nesterov's
        torch._foreach_copy_(ahead, _orthogonalize_all(ahead))  # back into the weights' layout
        torch._foreach_mul_(ahead, [_ADAM_RMS * max(_matrix_shape(weight)) ** 0.5 for weight in weights])
        return ahead

    def _adam_updates(self, weights: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
        states, gradients = [self.state[weight] for weight in weights], gradients_of(weights)
        for state in states:
            state["step"] = state.get("step", 0) + 1
        first, second = group["betas"]
        means, squares = self._moments(weights, "exp_avg"), self._moments(weights, "exp_avg_sq")
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - second)
        updates = list(torch._foreach_div(means, [1 - first ** state["step"] for state in states]))
        spreads = torch._foreach_div(squares, [1 - second ** state["step"] for state in states])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, _EPSILON)
        torch._foreach_div_(updates, spreads)
        return updates

    def _fused_adamw(self, weights: list[Tensor], group: dict[str, Any], found_inf: Tensor | None) -> None:
        """The steps are counted on the device, as only it knows which were taken."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states):
            if not isinstance(step := state.get("step", 0), Tensor):
                state["step"] = weight.new_full((), step, dtype=torch.float32)
        adamw(
            weights,
            gradients_of(weights),
            self._moments(weights, "exp_avg"),
            self._moments(weights, "exp_avg_sq"),
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=_EPSILON,
            maximize=False,
        )


def orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which keep the singular vectors and bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp_min(_LEAST_NORM)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _orthogonalize_all(tensors: list[Tensor]) -> list[Tensor]:
    """`orthogonalize` for each as a matrix, out x (in k k). Neighbours of one shape share their calls."""
    stacks = [torch.stack(list(alike)).flatten(2) for _, alike in groupby(tensors, key=Tensor.size)]
    norms = [torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) for stack in stacks]
    torch._foreach_clamp_min_(norms, _LEAST_NORM)
    results: list[Tensor] = []
    for norm in norms:  # each stack is let go once its result is there
        results += _newton_schulz(stacks.pop(0).div_(norm)).view(-1, *tensors[len(results)].shape).unbind()
    return results


def _newton_schulz(matrices: Tensor) -> Tensor:
    """For n x rows x columns, each of norm 1. They are overwritten."""
    linear, cubic, quintic = _QUINTIC
    is_tall = matrices.shape[1] > matrices.shape[2]
    now = (matrices.mT, matrices) if is_tall else (matrices, matrices.mT)  # the flat form, and its transpose
    spare = None  # two buffers take turns, so neither they nor their transposes are made again
    for _ in range(5):
        gram = torch.bmm(*now)
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(now[0], factor, now[0], beta=linear, out=spare[0] if spare else None)
        used, now = now, spare or (result, result.mT)
        spare = used if used[0].is_contiguous() else None
    return now[1] if is_tall else now[0]


def _descend(weights: list[Tensor], updates: list[Tensor], group: dict[str, Any], writer: Writer) -> None:
    writer.scale(weights, 1 - group["lr"] * group["weight_decay"])
    writer.add(weights, updates, -group["lr"])


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], math.prod(weight.shape[1:])


def _is_wide(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(_matrix_shape(weight)) >= _NARROWEST

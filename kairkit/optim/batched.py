"""What LARS and Muon share: steps over many tensors at once, which the device can skip (see `fused.py`)."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kairkit.core.backends import backend_of
from kairkit.optim.fused import align_gradients, align_state, can_fuse, steps_as
from kairkit.optim.held import parameters_of

_BATCH = 8 << 20  # numbers


class Writer:
    """Changes lists of weights and moments in place. The host has already decided that the step is taken."""

    def scale(self, targets: list[Tensor], factor: float) -> None:
        torch._foreach_mul_(targets, factor)

    def add(self, targets: list[Tensor], amounts: list[Tensor], factor: float) -> None:
        torch._foreach_add_(targets, amounts, alpha=factor)

    def lerp(self, targets: list[Tensor], ends: list[Tensor], share: float) -> None:
        torch._foreach_lerp_(targets, ends, share)


class DeviceWriter(Writer):
    """Changes nothing where `found_inf` is 1. The lists' members must be laid out alike.

    torch has no `where` for lists, and 0 x NaN is NaN. But fused SGD without momentum is a conditional sum.
    """

    def __init__(self, found_inf: Tensor | None) -> None:
        self.found_inf = found_inf
        self._factors: dict[tuple[float, torch.dtype], Tensor] = {}

    def scale(self, targets: list[Tensor], factor: float) -> None:
        if self.found_inf is None:
            return super().scale(targets, factor)
        dtype = torch.float64 if targets[0].dtype == torch.float64 else torch.float32
        if (factor, dtype) not in self._factors:
            usual = self.found_inf.new_full((), factor, dtype=dtype)
            self._factors[factor, dtype] = usual.masked_fill_(self.found_inf == 1, 1)
        torch._foreach_mul_(targets, self._factors[factor, dtype])

    def add(self, targets: list[Tensor], amounts: list[Tensor], factor: float) -> None:
        plain: dict[str, Any] = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
        plain |= dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
        torch._fused_sgd_(targets, amounts, [], lr=-factor, found_inf=self.found_inf, **plain)

    def lerp(self, targets: list[Tensor], ends: list[Tensor], share: float) -> None:
        self.add(targets, list(torch._foreach_sub(ends, targets)), share)


class BatchedOptimizer(Optimizer):
    """A subclass changes weights and state through the `Writer` alone."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._check_support()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # `load_state_dict` ends here too
        self._check_support()
        align_state(self)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [[weight for weight in group["params"] if weight.grad is not None] for group in self.param_groups]
        if (writer := self._writer([weight for weights in groups for weight in weights])) is not None:
            for weights, group in zip(groups, self.param_groups):
                self._update(weights, group, writer)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any], writer: Writer) -> None:
        raise NotImplementedError

    def _writer(self, weights: list[Tensor]) -> Writer | None:
        """None if the host knows, without waiting, that there is nothing to do."""
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if not weights:
            return None
        if grad_scale is not None:
            torch._foreach_div_(gradients_of(weights), grad_scale)
        if self._step_supports_amp_scaling and backend_of(weights[0].device).is_gpu:
            align_gradients(weights)
            return DeviceWriter(found_inf)
        return None if found_inf else Writer()

    def _moments(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """This entry of each weight's state, which begins at zero."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states):
            if name not in state:
                state[name] = torch.zeros_like(weight)
        return [state[name] for state in states]

    def _check_support(self) -> None:
        weights = parameters_of(self)
        self._step_supports_amp_scaling = steps_as(type(self), BatchedOptimizer) and can_fuse(weights)


def gradients_of(weights: list[Tensor]) -> list[Tensor]:
    return [gradient for weight in weights if (gradient := weight.grad) is not None]


def batches(weights: list[Tensor], kind: Callable[[Tensor], Hashable]) -> Iterator[list[Tensor]]:
    """Lists of one device, type and `kind`, in which tensors of one shape stay side by side.

    To bound temporary memory, each is one tensor or within `_BATCH` numbers.
    """
    alike: dict[Hashable, dict[torch.Size, list[Tensor]]] = {}
    for weight in weights:
        alike.setdefault((weight.device, weight.dtype, kind(weight)), {}).setdefault(weight.shape, []).append(weight)
    for by_shape in alike.values():
        batch: list[Tensor] = []
        size = 0
        for shape, members in by_shape.items():
            most = max(_BATCH // max(shape.numel(), 1), 1)
            for start in range(0, len(members), most):
                some = members[start : start + most]
                if batch and size + len(some) * shape.numel() > _BATCH:
                    yield batch
                    batch, size = [], 0
                batch += some
                size += len(some) * shape.numel()
        yield batch

"""Skipping a step on the device, so that the host need not wait to learn whether the step was finite.

The host then runs the update and `after_update` of every step. They change things through a `Gate`, which holds the
guard's verdict as a tensor.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim import optimizer as torch_optimizer

from kairkit.engine.snapshot import Snapshot

F = TypeVar("F")

# What runs after the verdict, or sees what depends on it.
_HOOKS = ("optimize_parameters", "after_update", "update_E", "current_log", "log_dict")
_GATED: list[object] = []


class Gate:
    """Lets a change take effect unless `spoilt`, a boolean scalar on the device, is true. Without one, always."""

    def __init__(self, spoilt: Tensor | None = None) -> None:
        self.spoilt = spoilt
        self.found_inf = None if spoilt is None else spoilt.float()
        """The same as 1 or 0, as `GradScaler` tells it to an optimiser."""

    def step(self, optimizer: Optimizer) -> None:
        if self.found_inf is None:
            optimizer.step()
            return
        vars(optimizer).update(found_inf=self.found_inf, grad_scale=None)
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]

    @contextmanager
    def changing(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """For any change to these tensors in place, at the cost of a copy."""
        if self.spoilt is None:
            yield
            return
        before = Snapshot(tensors := list(tensors))
        yield
        before.restore(tensors, self.spoilt)

    def copy_(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        with self.changing(targets):
            torch._foreach_copy_(targets, sources)

    def lerp_(self, targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
        """To the bit as with a Python float for `weight`, and without a copy of the targets."""
        if self.spoilt is None:
            torch._foreach_lerp_(targets, sources, weight)
        elif {(target.dtype, target.device) for target in targets} == {(torch.float32, self.spoilt.device)}:
            torch._foreach_lerp_(targets, sources, _like_each(targets, torch.where(self.spoilt, 0.0, weight).float()))
        else:  # a tensor of their type would round the weight otherwise
            with self.changing(targets):
                torch._foreach_lerp_(targets, sources, weight)


def _like_each(tensors: list[Tensor], value: Tensor) -> list[Tensor]:
    """`value` in each tensor's shape and strides, or else `_foreach` takes a kernel for each. They share one memory."""
    layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
    spans = {layout: 1 + sum(max(n - 1, 0) * step for n, step in zip(*layout)) for layout in set(layouts)}
    filled = value.expand(max(spans.values())).contiguous()
    views = {layout: filled.as_strided(*layout) for layout in spans}
    return [views[layout] for layout in layouts]


def gated(hook: F) -> F:
    """Marks a task's hook that may run on a spoilt step: it changes only buffers, or goes through the gate."""
    _GATED.append(hook)
    return hook


def is_gated(task: object) -> bool:
    """Whether every version of the hooks is marked, since any of them may be reached through `super`."""
    own = {name: hook for name, hook in vars(task).items() if name in _HOOKS and callable(hook)}
    spaces = (own, *map(vars, type(task).__mro__))
    return all(space[name] in _GATED for space in spaces for name in _HOOKS if name in space)


def obeys_gate(optimizer: Optimizer) -> bool:
    """Whether `found_inf` stops all of a step. It would not stop what a user's subclass or hook adds."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return False
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    hooks += [*torch_optimizer._global_optimizer_pre_hooks.values()]
    hooks += [*torch_optimizer._global_optimizer_post_hooks.values()]
    # Unless `build_optimizer` has seen to it, a skipped first step leaves fused SGD's momentum uninitialised.
    is_prepared = not isinstance(optimizer, SGD) or any(_comes_from(hook, "kairkit.optim.") for hook in hooks)
    return (
        is_prepared
        and all(_comes_from(code, "kairkit.", "torch.optim.") for code in (optimizer.step, *hooks))
        and all(group.get("fused", True) for group in optimizer.param_groups)
    )


def _comes_from(code: object, *packages: str) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(packages)

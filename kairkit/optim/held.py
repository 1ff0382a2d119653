"""What optimisers hold between steps besides their settings: moments, and gradients that wait for a step."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Gradients = dict[str, list[Tensor | None]]
"""By the optimiser's name, one for each of its parameters."""


def read_gradients(optimizers: Mapping[str, Optimizer]) -> Gradients:
    """Copies on the CPU, for the optimisers that have any."""
    found = {name: [parameter.grad for parameter in parameters_of(o)] for name, o in optimizers.items()}
    return {
        name: [None if gradient is None else gradient.detach().to("cpu", copy=True) for gradient in gradients]
        for name, gradients in found.items()
        if any(gradient is not None for gradient in gradients)
    }


def write_gradients(optimizers: Mapping[str, Optimizer], saved: Gradients) -> None:
    for name, optimizer in optimizers.items():
        for parameter, gradient in zip(parameters_of(optimizer), saved.get(name, ())):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)


@contextmanager
def optimizers_put_back(optimizers: Mapping[str, Optimizer], waiting: Gradients) -> Iterator[None]:
    """Undo what a test does that adapts its network. The moments are copied only once an optimiser steps."""
    moments: dict[Optimizer, dict[Tensor, Any]] = {}
    without = [parameter for o in optimizers.values() for parameter in parameters_of(o) if parameter.grad is None]

    def note(optimizer: Optimizer, *_: object) -> None:
        if optimizer not in moments:
            moments[optimizer] = {parameter: copy.deepcopy(own) for parameter, own in optimizer.state.items()}

    try:
        with ExitStack() as hooks:
            for optimizer in optimizers.values():
                hooks.enter_context(optimizer.register_step_pre_hook(note))
            yield
    finally:
        for optimizer, before in moments.items():
            optimizer.state.clear()
            optimizer.state.update(before)
        for parameter in without:
            parameter.grad = None
        write_gradients(optimizers, waiting)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]

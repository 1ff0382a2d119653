"""Outputs with NaN or infinity, which are never a result."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from kairkit.core.errors import RunError
from kairkit.engine.discovery import networks
from kairkit.engine.wrapper import bare


def is_finite(value: Any) -> bool:
    """Of all the numbers in nested lists and dicts."""
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_finite, value.values() if isinstance(value, Mapping) else value))
    return not isinstance(value, float) or math.isfinite(value)


def require_finite(output: Any) -> None:
    if not is_finite(output):
        raise RunError("The model gave NaN or infinite values. Check its weights, and try full precision.")


@contextmanager
def watching_outputs(task: object, wanted: bool = True) -> Iterator[list[str]]:
    """The labels of the task's networks whose output, inside the block, was not finite."""
    spoilt: list[str] = []
    with ExitStack() as stack:
        for label, network in networks(task).items() if wanted else ():
            part = bare(network).get_submodule(getattr(task, "tested_part", "") if label == "G" else "")

            def watch(_part: object, _inputs: object, output: Any, label: str = label) -> None:
                spoilt.extend([] if is_finite(output) else [label])

            if not isinstance(part, torch.jit.ScriptModule):  # it takes no hooks
                stack.enter_context(part.register_forward_hook(watch))
        yield spoilt

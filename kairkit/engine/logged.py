"""A task's log as plain numbers. Projects built on KAIR put lists, arrays and texts in there too."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor


def logged_numbers(log: Mapping[str, Any] | None, step: int = 0, recent: int = 1) -> dict[str, float]:
    """Several numbers give their mean, and what holds none is left out.

    A list with one entry for each step up to `step` is a history, of which the `recent` last count.
    """
    figures = {}
    for name, value in (log or {}).items():
        is_history = isinstance(value, list) and len(value) == step
        with suppress(TypeError, ValueError):
            figures[str(name)] = _mean(value[-recent:] if is_history else value)
    return figures


def _mean(value: Any) -> float:
    if isinstance(value, Tensor):
        return float(value.detach() if value.numel() == 1 else value.detach().float().mean())
    if isinstance(value, np.ndarray):
        return _mean(value.ravel().tolist())
    if isinstance(value, list | tuple):
        return fmean(map(_mean, value))
    return float(value)

"""A schedule of the user's as a pure function of the position: it is played from its start, and never saved."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from kairkit.core.errors import InputError


class Replay:
    """`kind` is an `LRScheduler`, or a function from the position to a factor on `rates`."""

    def __init__(self, kind: Any, optimizer: Optimizer, rates: Sequence[float], arguments: Mapping[str, Any]) -> None:
        self.kind, self.optimizer, self.rates, self.arguments = kind, optimizer, rates, arguments
        self._name = getattr(kind, "__name__", kind)
        if isinstance(kind, type) and issubclass(kind, ReduceLROnPlateau):
            raise InputError(f'The schedule {self._name} needs the scores. Use the built-in "plateau".')
        self._start()  # a fault shows now, and not after the warm-up
        self._scheduler: LRScheduler | None = None  # a resume is yet to overwrite the optimiser's rates
        self._position = 0

    def reach(self, position: int) -> None:
        """Set the rates that the scheduler gives after so many calls of its `step`."""
        if self._scheduler is None or position < self._position:
            self._scheduler, self._position = self._start(), 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*scheduler\.step\(\)")
            for _ in range(position - self._position):
                self._scheduler.step()
        self._position = position
        if wrong := [group["lr"] for group in self.optimizer.param_groups if not 0 <= group["lr"] < math.inf]:
            raise InputError(f"The schedule {self._name} gives the rate {wrong[0]} at position {position}.")

    def _start(self) -> LRScheduler:
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            group["lr"] = group["initial_lr"] = rate
        try:
            if isinstance(self.kind, type):
                return self.kind(self.optimizer, **self.arguments)
            return LambdaLR(self.optimizer, partial(self.kind, **self.arguments))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The schedule {self._name} fails with the scheduler_args {self.arguments}: {error}. "
                "A schedule is an LRScheduler's class, or a function from the position to a factor."
            ) from error

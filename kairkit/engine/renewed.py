"""Attributes that each step sets anew, such as the batch: saved only for a task that reads the last step's."""

from typing import Any


class Renewals:
    NAMES = frozenset({"batch", "L", "H", "E"})

    def __init__(self) -> None:
        self.stale: set[str] = set()
        """During a step, those that it has not set yet."""
        self.carried: set[str] = set()
        """Those that some step read before it set them."""

    def unread(self) -> frozenset[str]:
        return self.NAMES - self.carried


class Renewed:
    """An ordinary attribute of a task, whose use is noted in its stepper's `Renewals`."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: Any, _owner: type | None = None) -> Any:
        if task is None:
            return self
        if self.name in (renewals := _renewals(task)).stale:
            renewals.carried.add(self.name)
        try:
            return vars(task)[self.name]
        except KeyError:
            raise AttributeError(f"'{type(task).__name__}' object has no attribute '{self.name}'") from None

    def __set__(self, task: Any, value: Any) -> None:
        _renewals(task).stale.discard(self.name)
        vars(task)[self.name] = value

    def __delete__(self, task: Any) -> None:
        if self.name not in vars(task):
            raise AttributeError(self.name)
        del vars(task)[self.name]


def _renewals(task: Any) -> Renewals:
    return task.stepper.renewed if "stepper" in vars(task) else Renewals()

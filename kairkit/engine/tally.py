"""Counting and reporting skipped steps, whose verdicts may still lie on the device."""

import logging
import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from kairkit.core.errors import RunError
from kairkit.core.ranks import all_gather, get_world_size
from kairkit.engine.transfers import read_numbers

MOST_UNSETTLED = 1000
"""Steps. A run with fewer log lines waits this often all the same, so that one that has diverged comes to its end."""

logger = logging.getLogger("train")


class Unread(NamedTuple):
    step: int
    verdict: Tensor
    """0 for a finite step. Otherwise fp16's loss scale after it, or 1."""
    log: Mapping[str, Tensor]


class Skip(NamedTuple):
    step: int
    goes_on_a_row: bool
    """Whether no finite step lies between the skip before it and this one."""
    overflow_is_usual: bool
    """While fp16's loss scale can still fall."""
    logged: list[str]
    bad: list[str]
    """The logged figures that are not finite."""

    def row_after(self, row: int) -> int:
        return row * self.goes_on_a_row + self.is_a_fault

    @property
    def is_a_fault(self) -> bool:
        return bool(self.bad) or not self.overflow_is_usual


class Tally:
    """`read` waits for the device and involves no other rank, so anyone may call it. `settle` is for all ranks at once.

    Args:
        limit: So many faults in a row stop the run.
        log: Gives the dict that the steps' figures are written into as they are read.
    """

    def __init__(self, limit: int, log: Callable[[], dict[str, Any]] = dict) -> None:
        self.limit, self._log = limit, log
        self._unread: list[Unread] = []
        self._unreported: list[Skip] = []
        self._skipped = self._in_a_row = 0  # before those
        self._last_was_skipped = False
        self._unsettled = 0

    def add_unread(self, step: int, verdict: Tensor, log: Mapping[str, Tensor]) -> None:
        self._unread.append(Unread(step, verdict, log))
        self._unsettled += 1

    def add(self, step: int, spoilt: bool, log: Mapping[str, Any], overflow_is_usual: bool) -> None:
        """A step whose verdict the host knows."""
        self.read()
        if spoilt:
            bad = [name for name, value in log.items() if not _is_finite(value)]
            self._unreported.append(Skip(step, self._last_was_skipped, overflow_is_usual, list(log), bad))
        self._last_was_skipped = spoilt

    def read(self) -> None:
        """Bring the log and the counts up to date, in one wait."""
        if not self._unread:
            return
        steps, self._unread = self._unread, []
        numbers = iter(read_numbers([number for _, verdict, log in steps for number in (verdict, *log.values())]))
        shown = self._log()
        for step, _, log in steps:
            verdict = next(numbers)
            shown.update(zip(log, islice(numbers, len(log))))
            self.add(step, verdict != 0, shown, overflow_is_usual=verdict > 1)

    def counts(self) -> tuple[int, int]:
        """The skipped steps, and the faults in a row. Until `settle`, another rank's fault may pass for an overflow."""
        self.read()
        row = self._in_a_row
        for skip in self._unreported:
            row = skip.row_after(row)
        return self._skipped + len(self._unreported), row * self._last_was_skipped

    def set_counts(self, skipped: int, in_a_row: int) -> None:
        self.read()
        self._skipped, self._in_a_row, self._last_was_skipped, self._unreported = skipped, in_a_row, in_a_row > 0, []

    def is_behind(self) -> bool:
        return bool(self._unread)

    def is_due(self) -> bool:
        """Whether to settle now. The same on every rank, though one of them may have read more."""
        return self._unsettled >= MOST_UNSETTLED or (bool(self._unreported) and get_world_size() == 1)

    def settle(self) -> None:
        """Report each skipped step, and stop the run if there were too many in a row."""
        self.read()
        self._unsettled = 0
        if not self._unreported:  # then on no rank
            return
        skips, self._unreported = self._unreported, []
        for skip, *by_rank in zip(skips, *all_gather([skip.bad for skip in skips])):
            self._report(skip._replace(bad=list(dict.fromkeys(name for names in by_rank for name in names))))

    def _report(self, skip: Skip) -> None:
        self._skipped += 1
        self._in_a_row = skip.row_after(self._in_a_row)
        if not skip.is_a_fault:
            return
        cause = " and ".join(skip.bad) or f"a gradient or statistic behind {', '.join(skip.logged) or 'the loss'}"
        logger.warning(f"Step {skip.step:,} was skipped, as {cause} is not finite ({self._skipped:,} skipped so far).")
        if self._in_a_row >= self.limit:
            raise RunError(
                f"{cause} was not finite in {self._in_a_row} steps in a row, up to step {skip.step:,} "
                "(train.max_skipped_steps). They were skipped, so no checkpoint is spoilt. Look for bad data, lower "
                "the learning rate, or set train.G_optimizer_clipgrad."
            )


class ReadOnUse:
    """An ordinary attribute of a task, which the tally of its stepper brings up to date before each use."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: Any, _owner: type | None = None) -> Any:
        if task is None:
            return self
        try:
            return _up_to_date(task)[self.name]
        except KeyError:
            raise AttributeError(f"'{type(task).__name__}' object has no attribute '{self.name}'") from None

    def __set__(self, task: Any, value: Any) -> None:
        _up_to_date(task)[self.name] = value

    def __delete__(self, task: Any) -> None:
        if self.name not in _up_to_date(task):
            raise AttributeError(self.name)
        del vars(task)[self.name]


def _up_to_date(task: Any) -> dict[str, Any]:
    if "stepper" in (attributes := vars(task)):
        task.stepper.guard.tally.read()
    return attributes


def _is_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)

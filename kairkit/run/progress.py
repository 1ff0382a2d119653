"""How far a run has come: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

from tqdm import tqdm

from kairkit.core.backends import Stopwatch
from kairkit.core.ranks import get_rank
from kairkit.engine.logged import logged_numbers

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 60

logger = logging.getLogger("train")


class Progress:
    """Waiting for data is the time for which the device stands idle, as its `stopwatch` measures it."""

    def __init__(self, done: int, total: int | None, stopwatch: Stopwatch | None = None) -> None:
        self.total = total
        self._first = self._step = done
        self._idle = stopwatch or Stopwatch()
        self._seconds = 0.0  # of training, with the waiting
        self._last_line = time.monotonic()
        shown = bool(sys.stderr and sys.stderr.isatty()) and get_rank() == 0
        tqdm.monitor_interval = 0
        self._bar = tqdm(initial=done, total=total, unit="step", dynamic_ncols=True, leave=False, disable=not shown)

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        """`batches`, noting how long each is waited for."""
        self._ask()
        for batch in batches:
            self._idle.stop()
            yield batch
            self._ask()

    def _ask(self) -> None:
        self._asked = time.perf_counter()
        self._idle.start()

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Around a wait for steps that are counted already, and that the device is still working on."""
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    def advance(self, log: Mapping[str, float], rate: float) -> None:
        """Count a step. Saving and validation come after this, and so do not count as training time."""
        self._step += 1
        self._seconds += time.perf_counter() - self._asked
        if not self._bar.disable:
            losses = " ".join(
                f"{name} {value:.3g}" for name, value in islice(logged_numbers(log, self._step).items(), 2)
            )
            self._bar.set_postfix_str(f"{losses} lr {rate:.2g} data wait {self.waiting_share:.0%}", refresh=False)
            self._bar.update()
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.report()

    def announce_first(self, log: Mapping[str, float], interval: int) -> None:
        """So that a run with few lines shows at once that it trains."""
        losses = "".join(f", {name} {value:.3e}" for name, value in logged_numbers(log, self._step).items())
        then = f" From here on there is a line every {interval:,} steps." if interval else ""
        logger.info(f"The first step is done (iter: {self._step:,}, {self._seconds:.2g} s{losses}).{then}")

    @property
    def waiting_share(self) -> float:
        return min(self._idle.seconds() / (self._seconds or 1), 1)

    @property
    def steps_per_second(self) -> float:
        return (self._step - self._first) / (self._seconds or 1)

    def figures(self) -> dict[str, float]:
        return {"steps_per_second": self.steps_per_second, "waiting_for_data": self.waiting_share}

    def report(self) -> None:
        self._last_line = time.monotonic()
        if self._step > self._first:
            text = f"{self.steps_per_second:.3g} steps a second, {self.waiting_share:.0%} of the time waiting for data"
            if self.total is not None and self.total > self._step:
                text += f", {tqdm.format_interval((self.total - self._step) / self.steps_per_second)} left"
            logger.info(f"{text}.")

    def close(self) -> None:
        self._bar.close()

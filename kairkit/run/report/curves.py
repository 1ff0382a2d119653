"""The curves of `metrics.jsonl`, in a size that does not grow with the run."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kairkit.core.files import open_to_read
from kairkit.run.report.records import name_for_E

MOST_POINTS = 300
_NOT_FIGURES = frozenset({"step", "phase", "epoch"})


@dataclass(slots=True)
class _Span:
    """The values of neighbouring steps. Keeping the extremes beside the mean lets a spike survive."""

    first: int
    last: int
    count: int = 0
    not_finite: int = 0
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def join(self, later: "_Span") -> None:
        self.last = later.last
        self.count += later.count
        self.not_finite += later.not_finite
        self.total += later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)

    def point(self) -> list[float]:
        """First step, last step, values that are not finite; then the mean, lowest and highest of any others."""
        values = (self.total / self.count, self.low, self.high) if self.count else ()
        return [self.first, self.last, self.not_finite, *(float(f"{value:.6g}") for value in values)]


class Curve:
    """Spans of one width in steps, which doubles whenever there are too many."""

    def __init__(self) -> None:
        self._spans: dict[int, _Span] = {}
        self._width = 1
        self._latest = math.nan

    def add(self, step: int, value: float) -> None:
        if (span := self._spans.get(step // self._width)) is None:
            span = self._spans[step // self._width] = _Span(step, step)
        span.last, self._latest = step, value
        if math.isfinite(value):
            span.count += 1
            span.total += value
            span.low, span.high = min(span.low, value), max(span.high, value)
        else:
            span.not_finite += 1
        while len(self._spans) > MOST_POINTS:
            self._widen()

    def line(self, label: str) -> dict[str, Any]:
        points = [self._spans[index].point() for index in sorted(self._spans)]
        return {"label": label, "latest": self._latest, "points": points}

    def _widen(self) -> None:
        narrow, self._spans, self._width = self._spans, {}, 2 * self._width
        for index in sorted(narrow):
            if index // 2 in self._spans:
                self._spans[index // 2].join(narrow[index])
            else:
                self._spans[index // 2] = narrow[index]


class Curves:
    """Follows the file as it grows, and reads each line once."""

    def __init__(self, path: Path) -> None:
        self.last_step = 0
        self._path, self._read = path, 0
        self._phases: dict[str, dict[str, Curve]] = {"train": {}, "test": {}}

    def catch_up(self) -> None:
        with open_to_read(self._path) as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                with suppress(ValueError, KeyError, TypeError):  # a line that is not ours
                    self._add(json.loads(line.decode()))

    def training(self) -> list[dict[str, Any]]:
        """A chart for each figure, the rate last."""
        curves = sorted(self._phases["train"].items(), key=lambda item: item[0] == "lr")
        return [{"name": name, "lines": [curve.line("")]} for name, curve in curves]

    def scores(self) -> Iterator[dict[str, Any]]:
        """A chart for each of G's figures, with E's in it."""
        curves = self._phases["test"]
        of_E = {name_for_E(name) for name in curves}
        for name, curve in curves.items():
            if name not in of_E:
                average = curves.get(name_for_E(name))
                yield {"name": name, "lines": [curve.line("G"), *([average.line("E")] if average else [])]}

    def _add(self, record: dict[str, Any]) -> None:
        curves, step = self._phases[record["phase"]], int(record["step"])
        for name, value in record.items():
            if name not in _NOT_FIGURES:
                number = float(value)  # also of "inf" and "nan"
                if name not in curves:
                    curves[name] = Curve()
                curves[name].add(step, number)
        self.last_step = step

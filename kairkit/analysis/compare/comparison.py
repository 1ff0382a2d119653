"""Runs as one table: how they differ, how they scored, and what they cost."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kairkit.analysis.compare.settings import SEED, changed_on_the_way, differing, is_repeated
from kairkit.analysis.compare.stored_runs import StoredRun
from kairkit.analysis.compare.yardsticks import Yardsticks
from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.metrics.protocol import higher_is_better
from kairkit.run.best import assumed_mode
from kairkit.run.report.records import METRICS, name_for_E
from kairkit.run.report.scoreboard import MARK
from kairkit.run.report.table import Cell, Number, Table, best_of, score_style

Row = dict[str, Cell]
Seeds = Sequence[StoredRun]  # one run, or several that repeat it


@dataclass(frozen=True)
class Figure:
    name: str
    higher: bool
    is_assumed: bool
    """Whether the direction is a guess from the name."""

    @classmethod
    def among(cls, runs: Sequence[StoredRun], name: str) -> "Figure":
        bare = name.rpartition("/")[2].removeprefix("E_")
        modes = [run.journal.mode for run in runs if str(run.journal.metric).rpartition("/")[2] == bare]
        known = modes[0] == "max" if modes else higher_is_better(bare, {})
        return cls(name, assumed_mode(bare) == "max" if known is None else known, known is None)

    def best(self, run: StoredRun) -> tuple[int, float] | None:
        """The first step with the best score, and that."""
        scores = [(step, value) for step, value in run.scores(self.name).items() if not math.isnan(value)]
        return max(scores, key=lambda score: score[1] if self.higher else -score[1], default=None)

    def last(self, run: StoredRun) -> tuple[int, float] | None:
        return next(reversed(run.scores(self.name).items()), None)


class Comparison:
    def __init__(self, runs: Sequence[StoredRun], metrics: Sequence[str] | None = None) -> None:
        self.runs = runs
        self.all_figures = list(dict.fromkeys(figure for run in runs for figure in run.figures))
        for name in (name for name in metrics or () if name not in self.all_figures):
            hint = did_you_mean(name, self.all_figures)
            raise InputError(f'No run has the score "{name}".{hint} There are: {some(self.all_figures, 30) or "none"}.')
        self.figures = [Figure.among(runs, name) for name in dict.fromkeys(metrics or self._deciding())]
        self.yardsticks = Yardsticks(runs)
        self.marked: dict[StoredRun, str] = {}
        for figure in self.figures:
            self.marked = {**self.yardsticks.unusual(figure.name), **self.marked}
        self._settings = differing(runs)
        self._left_out: list[str] = []
        self._seeds = self._by_seeds()

    def table(self, means: bool = False) -> Table:
        """A row for each run, and below those the means over seeds. With `means`, these stand in for their runs."""
        repeated = [seeds for seeds in self._seeds if len(seeds) > 1]
        rivals: Sequence[Seeds] = self._seeds if means else [[run] for run in self.runs]
        rows = [self._row(seeds, means) for seeds in rivals]
        self._rank([row for row, seeds in zip(rows, rivals) if seeds[0] not in self.marked])
        rows += [] if means else map(self._row, repeated)
        unshown = SEED if means and repeated else "seeds"
        head = [name for name in rows[0] if name != unshown and any(row[name] is not None for row in rows)]
        titles = {f"{when} {figure.name} step": "step" for figure in self.figures for when in ("best", "last")}
        notes = list(self._notes("rank" in head, bool(repeated)))
        return Table(head, [[row[name] for name in head] for row in rows], notes, titles)

    def in_two(self, table: Table) -> list[Table]:
        """The results, and the options if any differ, for a window that is too narrow for both."""
        keys = [name for name in table.head if name in map(_title, self._settings[self.runs[0]])]
        results = table.with_columns([name for name in table.head if name not in keys])
        options = table.with_columns(keys)
        return [results, replace(options, rows=options.rows[: len(self.runs)], notes=[])] if keys else [results]

    def name_of(self, run: StoredRun) -> str:
        return f"{run.name} {MARK}" if run in self.marked else run.name

    def _deciding(self) -> Iterator[str]:
        """What the runs themselves go by, the most usual first, for G and for E."""
        for metric, _ in Counter(run.journal.metric for run in self.runs if run.journal.metric).most_common():
            yield from (name for name in (metric, name_for_E(metric)) if name in self.all_figures)

    def _by_seeds(self) -> list[list[StoredRun]]:
        """Every run once. A mean takes each seed once, and only runs that have come equally far."""
        groups: list[list[StoredRun]] = []
        for run in self.runs:
            alike = [group for group in groups if self._repeats(run, group[0])]
            level = next((group for group in alike if group[0].validated_steps[-1:] == run.validated_steps[-1:]), [])
            twin = next((other for other in level if other.journal.seed == run.journal.seed), None)
            if level and not twin:
                level.append(run)
                continue
            groups.append([run])
            if twin:
                self._left_out.append(f"{run.name} has the options and the seed of {twin.name}, so no mean takes both.")
            elif alike:
                self._left_out.append(
                    f"{run.name} and {alike[0][0].name} were last validated at other steps, so no mean takes both."
                )
        return groups

    def _repeats(self, run: StoredRun, other: StoredRun) -> bool:
        return (
            bool(run.validated_steps and other.validated_steps)
            and is_repeated(run, other, self._settings)
            and not any(
                self.yardsticks.of(run, f.name).difference(self.yardsticks.of(other, f.name)) for f in self.figures
            )
        )

    def _row(self, seeds: Seeds, means: bool = False) -> Row:
        names = list(dict.fromkeys(run.name for run in seeds))
        name = names[0] if means and len(names) == 1 else f"{'mean of ' * (len(seeds) > 1)}{some(names, 3)}"
        row: Row = {"run": f"{name} {MARK}" if seeds[0] in self.marked else name, "rank": None}
        for key in self._settings[seeds[0]]:
            row[_title(key)] = _option(_shared([self._settings[run][key] for run in seeds]))
        row["seeds"] = Number(len(seeds))
        for figure in self.figures:
            for when, pick in (("best", figure.best), ("last", figure.last)):
                steps, values = zip(*(pick(run) or (None, None) for run in seeds))
                row[f"{when} {figure.name}"] = _mean(figure.name, values)
                row[f"{when} {figure.name} step"] = _count(_shared(steps))
        row["parameters"] = _count(_shared([run.parameters for run in seeds]))
        speeds = [run.speed for run in seeds if run.speed]
        row["steps/s"] = Number(speed := float(np.mean(speeds)), ".0f" if speed >= 100 else ".3g") if speeds else None
        row["state"] = _shared([run.progress for run in seeds])
        return row

    def _rank(self, rows: Sequence[Row]) -> None:
        """By the first figure's best. In each column of scores, the best is marked too."""
        for number, (figure, when) in enumerate((f, when) for f in self.figures for when in ("best", "last")):
            name = f"{when} {figure.name}"
            cells = [(row, cell) for row in rows if isinstance(cell := row[name], Number)]
            values = [cell.value for _, cell in cells]
            best = best_of(values, figure.higher)
            for row, cell in cells:
                row[name] = replace(cell, is_best=cell.value == best)
                if number == 0 and best is not None:
                    row["rank"] = Number(1 + sum(v > cell.value if figure.higher else v < cell.value for v in values))

    def _notes(self, is_ranked: bool, has_means: bool) -> Iterator[str]:
        if self.figures:
            first = self.figures[0].name
            protocol = self.yardsticks.usual(first).protocol
            yield from [f"Ranked by the best {first}."] * is_ranked + [f"Protocol: {protocol}."] * bool(protocol)
        if has_means:
            yield "± is the sample standard deviation over the seeds."
        for run in filter(self.marked.__contains__, self.runs):
            yield f"{MARK} {run.name} is not ranked: {self.marked[run]}."
        yield from self._left_out
        for figure in (figure for figure in self.figures if figure.is_assumed):
            yield f"No run goes by {figure.name}, so {'higher' if figure.higher else 'lower'} is assumed to be better."
        for run in self.runs:
            if keys := changed_on_the_way(run):
                yield f"{run.name} had another {some(keys)} at an earlier start. The table goes by its latest."
            since = max((run.first_comparable_step(figure.name) for figure in self.figures), default=0)
            if earlier := [step for step in run.validated_steps if step < since]:
                yield f"{run.name} was scored otherwise until step {earlier[-1]:,}. Those scores are left out."
            if run.lost_steps:
                yield f"The scores of step {some(run.lost_steps)} are missing from the {METRICS} of {run.name}."
            elif self.figures and not run.validated_steps:
                yield f"{run.name} has not been validated."
            elif self.figures and not run.scores(self.figures[0].name):
                yield f"{run.name} has no {self.figures[0].name}, and so no rank."


def _title(key: str) -> str:
    """A task of the user's may have an option of any name."""
    return f"option {key}" if key in ("run", "rank", "seeds", "parameters", "state") else key


def _shared(values: Sequence[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else None


def _count(value: int | None) -> Number | None:
    return None if value is None else Number(value)


def _option(value: Any) -> Cell:
    if type(value) in (int, float):
        return Number(value, ".15g")
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _mean(figure: str, values: Sequence[Any]) -> Number | None:
    if None in values:
        return None
    with np.errstate(invalid="ignore"):  # a seed that diverged shows in the mean
        mean, spread = float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None
    style = score_style(figure, mean)
    return Number(mean, ".4f" if spread and not float(format(spread, style)) else style, spread)

"""The scores of weights or of folders of results: each test set in full, several sources as one table, and JSON."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from kairkit.core.errors import some
from kairkit.core.files import StrPath
from kairkit.metrics.protocol import is_perfect
from kairkit.run.evaluation import Result
from kairkit.run.report.records import write_json
from kairkit.run.report.table import Number, Table, best_of, score_style
from kairkit.run.report.terminal import format_result, print_table, result_json

MARK = "†"


@dataclass(frozen=True)
class Scored:
    """One source on one test set."""

    source: str
    """The path of the weights or of the results."""
    test_set: str
    result: Result
    protocol: str
    directions: Mapping[str, bool | None]
    """For each figure, whether higher is better."""
    label: str | None = None
    """The test set's `name` option."""
    missing: Sequence[str] = ()
    """The samples for which the source has nothing."""

    def in_full(self, kind: str = "weights") -> str:
        label = f"label:    {self.label}\n" if self.label else ""
        return f"{f'{kind}:':10}{self.source}\nprotocol: {self.protocol}\n{label}\n{format_result(self.result)}"

    @property
    def lacking(self) -> list[str]:
        return [*self.missing, *self.result.failed]

    @cached_property
    def counted(self) -> dict[str, set[str]]:
        """For each figure, the samples in its mean."""
        items = self.result.items
        having = {figure: [item for item in items if figure in item] or items for figure in self.result.mean}
        return {
            figure: {item["name"] for item in [i for i in own if not is_perfect(figure, i.get(figure))] or own}
            for figure, own in having.items()
        }


Board = Sequence[Sequence[Scored]]  # for each source, its test sets


def short_names(paths: Sequence[StrPath]) -> list[str]:
    """Without the folders that all of them lie in. As they are given, if that is only the root."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*(own[:-1] for own in parts)))))
    return [(Path(*own[shared:]) if shared > 1 else Path(path)).as_posix() for own, path in zip(parts, paths)]


def table_of(board: Board, kind: str = "weights") -> Table:
    """A row of means for each source. One that is incomplete or scored otherwise is marked, and is never the best."""
    names = short_names([sets[0].source for sets in board])
    table, marked = Table([kind], [[name] for name in names]), set()
    for column in zip(*board):
        fullest_first = sorted(column, key=lambda scored: -sum(map(len, scored.counted.values())))
        whole = [scored for scored in fullest_first if not scored.lacking] or fullest_first
        usual = max(whole, key=lambda scored: sum(not _difference(other, scored) for other in whole))
        is_its_own = [scored.label for scored in board[0]].count(usual.label) == 1  # KAIR's files repeat theirs
        title = (is_its_own and usual.label) or usual.test_set if len(board[0]) > 1 else ""
        count = len(usual.result.items)
        fewer = "".join(f", and {figure} of {len(own):,}" for figure, own in usual.counted.items() if len(own) < count)
        table.notes.append(f"{title or 'Protocol'}: {usual.protocol}; mean of {count:,}{fewer}.")
        differences = [_difference(scored, usual) for scored in column]
        for number, difference in enumerate(differences):
            if difference:
                marked.add(number)
                table.notes.append(f"{MARK} {names[number]} is not comparable: {difference}.")
        for figure in dict.fromkeys(figure for scored in column for figure in scored.result.mean):
            values = [scored.result.mean.get(figure) for scored in column]
            rivals = [value for value, other in zip(values, differences) if value is not None and not other]
            best = best_of(rivals, usual.directions.get(figure))
            table.head.append(f"{title} {figure}".lstrip())
            style = score_style(figure, min((value for value in values if value), key=abs, default=0))
            for row, value, other in zip(table.rows, values, differences):
                row.append(None if value is None else Number(value, style, is_best=value == best and not other))
    for number in marked:
        table.rows[number][0] = f"{names[number]} {MARK}"
    return table


def report_scores(board: Board, json_path: str | None, kind: str = "weights", /, **tables: str | None) -> None:
    """Print the table if there are several sources, and write the files that are named."""
    if len(board) > 1 or any(tables.values()):
        table = table_of(board, kind)
        if len(board) > 1:
            print_table(table)
        table.write(**tables)
    if json_path:
        write_json(json_path, list(map(_document, board)))


def _document(sets: Sequence[Scored]) -> dict[str, Any]:
    """A folder of results stands under `weights` too."""
    reports = {s.test_set: {**result_json(s.result), "weights": s.source, "protocol": s.protocol} for s in sets}
    first = next(iter(reports.values()))
    return {**first, "sets": reports} if len(reports) > 1 else first


def _difference(scored: Scored, usual: Scored) -> str:
    if scored.lacking:
        return f"it has no score for {some(scored.lacking, 3)}"
    if scored.protocol != usual.protocol:
        return f"its protocol is {scored.protocol}"
    for figure, own in scored.counted.items():
        if lacking := sorted(usual.counted.get(figure, own) - own):
            return f"its {figure} leaves out {some(lacking, 3)}"
        if further := sorted(own - usual.counted.get(figure, own)):
            return f"its {figure} also counts {some(further, 3)}"
    return ""

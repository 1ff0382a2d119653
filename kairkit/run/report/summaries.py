"""What `summarize_scores` gave beside its figures, cut down to what a report can carry."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from kairkit.run.evaluation import Result
from kairkit.run.report.pictures import whole
from kairkit.run.report.sizes import clipped, is_cell, rows_of, size_of, within

KINDS = ("matrices", "tables", "pictures")
_MOST_ROWS = 200
_MOST_MATRIX_ROWS = 30


def summary_of(result: Result) -> dict[str, Any]:
    matrices = list(_matrices(result.tables))
    # `x_matrix` holds the numbers of the picture `x`, and can be drawn with its labels.
    drawn = {k: v for k, v in result.pictures.items() if all(m["name"] != f"{k}_matrix" for m in matrices)}
    pictures = [{"title": title, **cutout.encoded()} for title, cutout in whole(drawn).items()]
    parts = {"matrices": matrices, "tables": list(_tables(result.tables)), "pictures": pictures, "left_out": 0}
    return parts | ({"warning": clipped(result.warning)} if result.warning else {})


def summary_within(budget: int, summary: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for kind in KINDS:
        kept[kind] = within(budget - size_of(kept), summary[kind])
    left_out = summary["left_out"] + sum(len(summary[kind]) - len(kept[kind]) for kind in KINDS)
    return {**summary, **kept, "left_out": left_out}


def _tables(tables: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, table in tables.items():
        if isinstance(table, Mapping) and table and all(map(is_cell, table.values())):
            rows = rows_of(table, _MOST_ROWS)
            yield {"name": name, "rows": rows, "left_out": len(table) - len(rows)}


def _matrices(tables: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Small square lists of numbers. A list of as many texts names their rows and columns."""
    lists = {name: rows for name, rows in tables.items() if isinstance(rows, list) and len(rows) <= _MOST_MATRIX_ROWS}
    for name, rows in lists.items():
        if rows and all(_is_list(row, len(rows), numbers.Real) for row in rows):
            numbered = [str(index) for index in range(len(rows))]
            labels = next((texts for texts in lists.values() if _is_list(texts, len(rows), str)), numbered)
            yield {"name": name, "labels": [*map(clipped, labels)], "rows": [[*map(float, row)] for row in rows]}


def _is_list(value: Any, length: int, kind: type) -> bool:
    return isinstance(value, list) and len(value) == length and all(isinstance(member, kind) for member in value)

"""Test results as a table for the terminal, and as JSON."""

import shutil
import sys
from collections.abc import Mapping
from typing import Any

from kairkit.run.evaluation import Result, title_of
from kairkit.run.report.table import Cell, Number, Table, score_style

_MOST_ROWS = 100


def format_score(name: str, value: float) -> str:
    return format(value, score_style(name, value))


def print_table(table: Table) -> None:
    print(table.text(shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def format_result(result: Result) -> str:
    """A row for each sample, unless there are many, then the mean and the task's own tables."""
    mean = result.mean
    items = result.items if len(result.items) <= _MOST_ROWS else []
    rows = [
        [title_of(item), *(_cell(name, float(item[name])) if name in item else None for name in mean)]
        for item in [*items, {"name": f"mean of {len(result.items):,}", **mean}]
    ]
    blocks = [Table(["name", *mean], rows)]
    for title, table in result.tables.items():
        if isinstance(table, Mapping) and len(table) <= _MOST_ROWS:
            blocks.append(Table([title, ""], [[str(key), _cell(title, value)] for key, value in table.items()]))
    return "\n\n".join(map(str, blocks))


def result_json(result: Result) -> dict[str, Any]:
    failed = {"failed": result.failed} if result.failed else {}
    return {"mean": result.mean, "items": result.plain_items, **result.tables, **failed}


def _cell(name: str, value: Any) -> Cell:
    if isinstance(value, float):
        return Number(value, score_style(name, value))
    return Number(value, "") if isinstance(value, int) else str(value)

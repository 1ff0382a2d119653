"""Test results as a table for the terminal, and as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from kairkit.run.evaluation import Result

_MOST_ROWS = 100


def format_score(name: str, value: float) -> str:
    return f"{value:.4f}" if "ssim" in name or "loss" in name or 0 < abs(value) < 1 else f"{value:.2f}"


def format_result(result: Result) -> str:
    """A row for each sample, unless there are many, then the mean and the task's own tables."""
    mean = result.mean
    items = result.items if len(result.items) <= _MOST_ROWS else []
    rows = [
        [str(item["name"]), *(format_score(name, item[name]) if name in item else "" for name in mean)]
        for item in [*items, {"name": f"mean of {len(result.items):,}", **mean}]
    ]
    blocks = [_table([["name", *mean], *rows])]
    for title, table in result.tables.items():
        if isinstance(table, Mapping) and len(table) <= _MOST_ROWS:
            cells = [[str(key), format_score(title, v) if isinstance(v, float) else str(v)] for key, v in table.items()]
            blocks.append(_table([[title, ""], *cells]))
    return "\n\n".join(blocks)


def result_json(result: Result) -> dict[str, Any]:
    failed = {"failed": result.failed} if result.failed else {}
    return {"mean": result.mean, "items": result.plain_items, **result.tables, **failed}


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [[row[0].ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(row[1:], widths[1:]))] for row in rows]
    return "\n".join("  ".join(line).rstrip() for line in lines)

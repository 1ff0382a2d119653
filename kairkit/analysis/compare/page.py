"""A comparison on one page that needs no other file. The page's own code is in `kairkit/run/report/page/`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kairkit.analysis.compare.comparison import Comparison, Figure
from kairkit.analysis.compare.crops import Crop, Crops
from kairkit.run.report.curves import Curve, Curves
from kairkit.run.report.document import now, write_page
from kairkit.run.report.pictures import Cutout
from kairkit.run.report.records import METRICS
from kairkit.run.report.table import Number, Table

PICTURE_BYTES = 12_000_000
_LARGEST_SIDE = 768


def write_comparison(path: Path, comparison: Comparison, tables: Sequence[Table], crops: Crops) -> None:
    names = dict.fromkeys([*(figure.name for figure in comparison.figures), *comparison.all_figures])
    data = {
        "written": now(),
        "runs": [comparison.name_of(run) for run in comparison.runs],
        "tables": list(map(_table, tables)),
        "scores": [{"name": name, "lines": list(_score_lines(comparison, name))} for name in names],
        "training": _training(comparison),
        "samples": _samples(comparison, crops.shown),
        "picture_notes": crops.notes,
    }
    write_page(path, data, ("compare.css", "crops.js", "compare.js"))


def _table(table: Table) -> dict[str, Any]:
    return {
        "head": table.shown_head,
        "numeric": table.to_the_right,
        "rows": [["" if cell is None else str(cell) for cell in row] for row in table.rows],
        "best": [[isinstance(cell, Number) and cell.is_best for cell in row] for row in table.rows],
        "notes": table.notes,
    }


def _score_lines(comparison: Comparison, name: str) -> Iterator[dict[str, Any]]:
    figure, unusual = Figure.among(comparison.runs, name), comparison.yardsticks.unusual(name)
    for number, run in enumerate(comparison.runs):
        curve = Curve()
        for step, value in (scores := run.scores(name)).items():
            curve.add(step, value)
        if scores:
            best = (found := figure.best(run)) and {"step": found[0], "value": found[1]}
            yield {**curve.line(comparison.name_of(run)), "run": number, "dashed": run in unusual, "best": best}


def _training(comparison: Comparison) -> list[dict[str, Any]]:
    lines: dict[str, list[dict[str, Any]]] = {}
    for number, run in enumerate(comparison.runs):
        curves = Curves(run.folder / METRICS)
        if (run.folder / METRICS).is_file():
            curves.catch_up()
        for chart in curves.training():
            line = {**chart["lines"][0], "label": comparison.name_of(run), "run": number}
            lines.setdefault(chart["name"], []).append(line)
    return [{"name": name, "lines": lines[name]} for name in sorted(lines, key=lambda name: name == "lr")]


def _samples(comparison: Comparison, crops: Sequence[Crop]) -> list[dict[str, Any]]:
    """As much around each crop as fits, without loss."""
    side = _LARGEST_SIDE
    while True:
        samples = [_sample(comparison, crop, side) for crop in crops]
        size = sum(len(panel["source"]) for sample in samples for panel in sample["panels"])
        if size <= PICTURE_BYTES or side == 1:
            return samples
        side = max(int(0.9 * side * (PICTURE_BYTES / size) ** 0.5), 1)


def _sample(comparison: Comparison, crop: Crop, side: int) -> dict[str, Any]:
    square, (height, width) = crop.square, crop.panels[0].picture.shape[:2]
    left, top = (
        max(min(start + (square.side - side) // 2, length - side), 0)
        for start, length in ((square.left, width), (square.top, height))
    )
    panels = [
        {
            **Cutout(panel.picture[None, top : top + side, left : left + side]).encoded(),
            "title": panel.title,
            "run": panel.run and comparison.runs.index(panel.run),
            "step": panel.step,
        }
        for panel in crop.panels
    ]
    return {"name": crop.name, "left": left, "top": top, "square": square._asdict(), "panels": panels}

"""`compare`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kairkit.analysis.compare.command import compare_runs
from kairkit.api.arguments import path_of, paths_of
from kairkit.api.guest import visit
from kairkit.core.files import StrPath

if TYPE_CHECKING:
    from kairkit.run.report.table import Table

Names = str | Iterable[str]


def compare(
    runs: StrPath | Iterable[StrPath],
    *,
    names: Names = (),
    metrics: Names = (),
    means: bool = False,
    columns: Names = (),
    crop: Names = (),
    html: StrPath | None = None,
    figure: StrPath | None = None,
    csv: StrPath | None = None,
    markdown: StrPath | None = None,
    latex: StrPath | None = None,
) -> "Table":
    """Runs side by side, as `kairkit compare` with the flags of these names.

    Args:
        runs: Runs' folders, or folders of them.
    """
    files = {"csv": csv, "markdown": markdown, "latex": latex, "html": html, "figure": figure}
    with visit():
        return compare_runs(
            paths_of(runs, "runs"),
            _listed(names),
            _listed(metrics),
            means,
            _listed(columns),
            _listed(crop),
            {name: path_of(path, name) for name, path in files.items()},
        )


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))

"""`score`."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from kairkit.api.arguments import Changes, assignments_of, is_one_path, path_of, paths_of
from kairkit.api.guest import visit
from kairkit.api.results import Scores
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath

Metrics = str | Sequence[str | Callable[..., Any]]


@overload
def score(
    results: StrPath,
    targets: StrPath | None = None,
    changes: Changes | None = None,
    *,
    scale: int | None = None,
    metrics: Metrics | None = None,
    border: int | None = None,
    suffix: str | None = None,
    allow_missing: bool = False,
) -> Scores: ...
@overload
def score(
    results: list[Any] | tuple[StrPath, ...],
    targets: StrPath | None = None,
    changes: Changes | None = None,
    *,
    scale: int | None = None,
    metrics: Metrics | None = None,
    border: int | None = None,
    suffix: str | None = None,
    allow_missing: bool = False,
) -> list[Scores]: ...
def score(
    results: StrPath | Sequence[StrPath],
    targets: StrPath | None = None,
    changes: Changes | None = None,
    *,
    scale: int | None = None,
    metrics: Metrics | None = None,
    border: int | None = None,
    suffix: str | None = None,
    allow_missing: bool = False,
) -> Scores | list[Scores]:
    """Score a folder of results that any tool made, or each of a list. The keywords are `kairkit score`'s flags.

    Args:
        targets: May be left out if no metric needs them.
        changes: As for `--set`, such as `{"test.y_rounded": False}`.
        metrics: Names, or classes and functions of your own.
        allow_missing: Give a mean even if some targets have no result that can be read. `tables` then lists them.
    """
    sources = paths_of(results, "results")
    if not isinstance(suffix, str | None):
        raise InputError(f'suffix: should be text, such as "_SR", not {suffix!r}.')
    with visit():
        from kairkit.analysis.score.options import checked_options
        from kairkit.analysis.score.results import match_folders, require_complete, score_folder

        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        keywords = {"scale": scale, "test.metrics": listed, "test.border": border}
        stated = {key: value for key, value in keywords.items() if value is not None}
        opt = checked_options([*assignments_of(changes), *assignments_of(stated)], "changes")
        folders = match_folders(sources, path_of(targets, "targets"), opt, suffix)
        board = [score_folder(folder, opt) for folder in folders]
        if not allow_missing:
            require_complete(board, " For the mean of the rest, give allow_missing=True.")
    scores = [Scores.of([scored]) for scored in board]
    return scores[0] if is_one_path(results) else scores

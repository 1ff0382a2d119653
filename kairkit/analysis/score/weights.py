"""Scoring files of weights on the options' test sets, for `main_test.py`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from kairkit.bridge import complete_meta, load_Model, testing_sets
from kairkit.core.errors import InputError, RunError, some
from kairkit.core.files import file_name, user_path
from kairkit.media.imageio import suffix_for, write_bands
from kairkit.run.evaluation import evaluate
from kairkit.run.project import with_project
from kairkit.run.report.scoreboard import Board, Scored, report_scores, short_names
from kairkit.run.report.terminal import format_score

logger = logging.getLogger("train")


def score_sets(opt: dict[str, Any], output: str | None, subfolder: str = "") -> Iterator[Scored]:
    """G's scores on each test set. `subfolder` keeps its pictures apart from those of other weights."""
    loaders = testing_sets(opt)
    if not loaders:
        raise InputError(f"{opt['opt_path']}: there is no datasets.test to score. For your own files, give --input.")
    complete_meta(opt, next(iter(loaders.values())).dataset)
    model = load_Model(opt)

    def save(folder: Path | None, sample: str, pixels: Any) -> None:
        if folder:
            write_bands(folder / file_name(Path(sample).stem, f"_E{suffix_for(pixels.dtype, pixels.shape[2])}"), pixels)

    def save_frame(folder: Path | None, clip: str, frame: str, pixels: Any) -> None:
        if folder:
            ending = suffix_for(pixels.dtype, pixels.shape[2])
            write_bands(folder / file_name(Path(clip).stem) / file_name(frame, ending), pixels)

    def direction(figure: str) -> bool | None:
        with suppress(InputError):  # a metric of the user's need not say
            return model.is_higher_better(figure)
        return None

    for name, loader in loaders.items():
        own = loader.options.results_dir
        folder = Path(output, subfolder, name) if output else user_path(own) / subfolder if own else None
        rounds, pictures = loader.rounds(model.test_batch_size), None if folder else 0
        savers: dict[str, Any] = {"save": partial(save, folder), "save_frame": partial(save_frame, folder)}
        results = evaluate(model, rounds, pictures=pictures, finite_only=True, with_average=False, **savers)
        result = results["G"]
        for notice in filter(None, [*result.notices(opt), result.warning]):
            logger.warning(f"datasets.{name}: {notice}")
        for title, picture in result.pictures.items():
            save(folder, title, picture)
        if folder and not output:
            logger.info(f"The pictures of datasets.{name} are in {folder}.")
        weights, directions = opt["path"]["pretrained_netG"], {figure: direction(figure) for figure in result.mean}
        yield Scored(weights, name, result, result.protocol_of(model), directions, loader.options.name)


def score_all(opts: Sequence[dict[str, Any]], output: str | None) -> Iterator[list[Scored]]:
    """For the options of each file of weights, its test sets."""
    names = short_names([opt["path"]["pretrained_netG"] for opt in opts])
    for number, (opt, name) in enumerate(zip(opts, names), 1):
        with with_project(opt):
            sets = list(score_sets(opt, output, name.replace("/", "_").replace(":", "") if len(opts) > 1 else ""))
        if len(opts) > 1:
            first = "".join(f", {k} {format_score(k, v)}" for k, v in islice(sets[0].result.mean.items(), 1))
            logger.info(f"{number} of {len(opts)}: {name}{first}")
        yield sets


def score_several(
    opts: Sequence[dict[str, Any]], output: str | None, json_path: str | None, **tables: str | None
) -> int:
    board: list[list[Scored]] = []
    try:
        board.extend(score_all(opts, output))
    finally:  # a fault in one file does not cost the scores before it
        if len(board) > 1:
            report_scores(board, json_path, **tables)
    require_all_scored(board)
    return 0


def require_all_scored(board: Board) -> None:
    for scored in (scored for sets in board for scored in sets if scored.result.failed):
        failed, model = scored.result.failed, scored.source if len(board) > 1 else "the model"
        raise RunError(
            f"datasets.{scored.test_set}: {model} gave NaN or infinite values for {len(failed):,} of "
            f"{len(failed) + len(scored.result.items):,} samples, which are neither scored nor written: "
            f"{some(failed)}. Check its weights and these inputs."
        )

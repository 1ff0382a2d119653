"""Validation during training: scoring every test set and reporting it, and leaving the task as it was."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from kairkit.core import ranks
from kairkit.core.errors import InputError, some
from kairkit.core.files import RefusedWrite, file_name
from kairkit.core.logs import FILE_ONLY
from kairkit.media.imageio import suffix_for, write_bands
from kairkit.metrics.protocol import is_psnr, notices_of_missing_scores
from kairkit.run.best import Best, assumed_mode, deciding_metric, known_mode
from kairkit.run.evaluation import Interrupted, Result, evaluate, side_by_side
from kairkit.run.folder import Run
from kairkit.run.report.harmless import Harmless
from kairkit.run.report.picks import Picker
from kairkit.run.report.records import name_for_E
from kairkit.run.report.terminal import format_score
from kairkit.run.task import ShowsClips, Task

_SAMPLES_SHOWN = 3  # in TensorBoard
_ITEMS_IN_LOG = 500

logger = logging.getLogger("train")


class Validation:
    """Figures are named `psnr` for G on the first test set, `E_psnr` for E, and `test_2/psnr` on another set."""

    def __init__(self, run: Run, task: Task, loaders: Mapping[str, Any]) -> None:
        self.run, self.task = run, task
        self.loaders = dict(loaders) if run.options.checkpoint_test else {}
        if run.options.early_stop and not self.loaders:
            raise InputError("train.early_stop: needs a test set, and a train.checkpoint_test above 0.")
        plateaus = [
            key for key, kind in run.opt["train"].items() if key.endswith("_scheduler_type") and kind == "plateau"
        ]
        if plateaus and not self.loaders:
            logger.warning(f"train.{plateaus[0]}: without validations, a plateau lets the rate fall no further.")
        self._best = Best(run, task, self.loaders)
        self._steered = self._lacks_pictures = False
        self._notices: set[str] = set()
        figures = try_one_sample(task, self.loaders, run.options.best_metric, run.options.best_mode)
        metric = deciding_metric(run.options.best_metric, figures, next(iter(self.loaders))) if self.loaders else None
        test_set, _, figure = (metric or "").partition("/")
        self._deciding = figure if figure and test_set in self.loaders else metric
        self._harmless = Harmless("The report lacks some samples")
        if self.loaders and (not run.is_at_its_end(run.step) or self.due(run.step)):
            self._best.take_up(figures)
        if self.due(run.step) or not (run.is_at_its_end(run.step) or run.stalled()):
            ranks.on_main(lambda: run.begin_writing(task))

    def due(self, step: int) -> bool:
        run = self.run
        regular = run.every(run.options.checkpoint_test, step)
        return bool(self.loaders) and regular and step > run.journal.kair_step and not run.journal.has_validated(step)

    def __call__(self, step: int, epoch: int) -> None:
        ranks.on_main(self.run.require_folder)
        self._steered = self._lacks_pictures = False
        try:
            by_set = self._evaluate_all(step)
        except Interrupted:
            return  # the resumed run validates this step
        figures: dict[str, dict[str, float]] = {}
        sources: dict[str, dict[str, Result]] = {}  # by label and figure
        for number, (name, results) in enumerate(by_set.items()):
            for label, result in results.items():
                prefix = f"{name}/" if number else ""
                figures.setdefault(label, {}).update({prefix + key: value for key, value in result.mean.items()})
                sources.setdefault(label, {}).update({prefix + key: result for key in result.mean})
                if label == "G" and "psnr" in result.mean:
                    log_as_kair = _log_clips if isinstance(self.task, ShowsClips) else _log_images
                    log_as_kair(result, f"<epoch:{epoch:3d}, iter:{step:8,d}")
                _log_means(result, label, name if len(self.loaders) > 1 else "")
                if result.warning:
                    logger.warning(f"{label} on datasets.{name}: {result.warning}")
                if (notices := result.notices(self.run.opt)) and name not in self._notices:
                    self._notices.add(name)
                    logger.warning(f"datasets.{name}: {' '.join(notices)}")
        if undefined := [name for name, value in figures["G"].items() if math.isnan(value)]:
            logger.warning(f"Validation gives NaN for {some(undefined)} at step {step:,}. Has the training diverged?")
        self._best.note(step, sources, self._steered)
        self._record(step, figures)

    def finish(self, step: int, speed: Mapping[str, float]) -> None:
        """Called once at the end of every start."""
        run = self.run
        run.speed = speed
        if run.records is not None:
            run.catch_up()
        if run.is_at_its_end(step) and not self.due(step):
            run.write_report(step, "Finished")
        else:
            run.write_report(step, "Finished early" if run.stalled() else "Stopped")

    def _evaluate_all(self, step: int) -> dict[str, dict[str, Result]]:
        """If a later set is cut short, what the summary of an earlier one has changed is undone too."""
        with self.task.state.undone_afterwards() if len(self.loaders) > 1 else nullcontext() as whole:
            by_set = {name: self._evaluate(name, step) for name in self.loaders}
            if whole is not None:
                whole.keep_all()
        return by_set

    def _evaluate(self, name: str, step: int) -> dict[str, Result]:
        run = self.run
        samples: dict[str, Mapping[str, np.ndarray]] = {}
        folder = pictures_folder(Path(run.opt["path"]["images"]), name)

        def save_frame(sample: str, frame: str, pixels: np.ndarray) -> None:
            ending = f"_{step}{suffix_for(pixels.dtype, pixels.shape[2])}"
            self._write_picture(folder / file_name(Path(sample).stem) / file_name(frame, ending), pixels)

        def keep(sample: str, visuals: Mapping[str, np.ndarray]) -> None:
            if len(samples) < _SAMPLES_SHOWN:
                samples[sample] = visuals

        picker = Picker(self.task, self._deciding, self._is_higher_better, run.options.save_images, self._harmless)
        with self.task.state.undone_afterwards() as rollback:
            results = evaluate(
                self.task,
                self.loaders[name].rounds(self.task.test_batch_size),
                pictures=run.options.save_images,
                sink=keep,
                save=lambda sample, pixels: save_frame(sample, Path(sample).stem, pixels),
                save_frame=save_frame,
                stopping=run.signalled,
                before_summary=rollback.keep_what_follows,  # there a schedule of the task's own reads the score
                watch=picker.watch,
            )
        self._steered |= bool(ranks.largest(rollback.kept_any))
        picks = picker.picks(results)
        if run.records is not None and run.report is not None:
            run.report.show(step, name, picks, results["G"])
            shown = [(Path(sample).stem, side_by_side(visuals)) for sample, visuals in samples.items()]
            for title, picture in results["G"].pictures.items():
                self._write_picture(folder / file_name(title, f"_{step}.png"), picture)
                shown.append((title, picture))
            for title, picture in shown:
                run.records.show(step, f"{name}/{title}", picture)
        return results

    def _is_higher_better(self, figure: str) -> bool | None:
        """As `Best` would take it, but None for what may be no score at all, such as a label."""
        decides, mode = figure == self._deciding, None
        with suppress(Exception):  # a task need only answer for the figure that decides
            mode = known_mode(self.task, figure, self.run.options.best_mode if decides else None)
        if mode:
            return mode == "max"
        return False if assumed_mode(figure) == "min" else decides or None

    def _write_picture(self, path: Path, picture: np.ndarray) -> None:
        self.run.require_folder()
        try:
            write_bands(path, picture)
        except RefusedWrite as error:
            if not self._lacks_pictures:
                logger.warning(f"This validation's pictures are not all saved: {error} The run is not affected.")
            self._lacks_pictures = True

    def _record(self, step: int, figures: dict[str, dict[str, float]]) -> None:
        run = self.run

        def write() -> None:
            assert run.records is not None
            run.require_folder()
            of_E = {name_for_E(name): value for name, value in figures.get("E", {}).items()}
            run.records.write(step, "test", {**figures["G"], **of_E})
            run.records.flush()
            self._best.save_weights()
            run.write_report(step)
            run.journal.write(run.models)  # last: until it names this step, a resume validates the step again

        ranks.on_main(write)


def pictures_folder(images: Path, test_set: str) -> Path:
    return images if test_set == "test" else images / test_set


def try_one_sample(
    task: Task, loaders: Mapping[str, Any], best_metric: str | None, best_mode: str | None = None
) -> dict[str, float]:
    """Meet a fault in validation now, and not after hours. Returns the sample's figures."""
    figures: dict[str, float] = {}
    for number, (name, loader) in enumerate(loaders.items()):
        with task.state.undone_afterwards():
            result = evaluate(task, loader.rounds(task.test_batch_size, limit=1), pictures=1)["G"]
        for notice in notices_of_missing_scores(result.items, task.opt):
            logger.warning(f"datasets.{name}: {notice}")
        figures.update({f"{name}/{key}" if number else key: value for key, value in result.mean.items()})
    if loaders:
        known_mode(task, deciding_metric(best_metric, figures, next(iter(loaders))), best_mode)
    return figures


def _log_images(result: Result, head: str) -> None:
    """KAIR's lines, to the character, since people parse them."""
    for number, item in enumerate(result.items[:_ITEMS_IN_LOG], 1):
        if "psnr" in item:
            logger.info(f"{number:->4d}--> {item['name']:>10s} | {item['psnr']:<4.2f}dB", extra=FILE_ONLY)
    logger.info(f"{head}, Average PSNR : {result.mean['psnr']:<.2f}dB\n")


def _log_clips(result: Result, head: str) -> None:
    """Likewise for video."""

    def figures(scores: Mapping[str, Any]) -> str:
        names = (name for name in ("psnr", "ssim", "psnr_y", "ssim_y") if name in scores)
        return "; ".join(f"{n.upper()}: {f'{scores[n]:.2f} dB' if is_psnr(n) else f'{scores[n]:.4f}'}" for n in names)

    for number, item in enumerate(result.items[:_ITEMS_IN_LOG]):
        logger.info(f"Testing {item['name']:20s} ({number:2d}/{len(result.items)}) - {figures(item)}", extra=FILE_ONLY)
    logger.info(f"{head} Average {figures(result.mean)}")


def _log_means(result: Result, label: str, test_set: str) -> None:
    scores = ", ".join(f"{name} {format_score(name, value)}" for name, value in result.mean.items())
    logger.info(f"{label}{f' on {test_set}' if test_set else ''}: {scores or 'nothing to score'}")

"""Validation during training: scoring every test set, reporting it, and keeping the best weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kairkit.core import ranks
from kairkit.core.errors import InputError, did_you_mean
from kairkit.core.logs import FILE_ONLY
from kairkit.media.imageio import write_image
from kairkit.run.evaluation import Interrupted, Result, evaluate, side_by_side
from kairkit.run.folder import Run
from kairkit.run.report.records import name_for_E
from kairkit.run.report.terminal import format_score
from kairkit.run.task import Task

_SAMPLES_SHOWN = 3  # in TensorBoard and the report
_ITEMS_IN_LOG = 500

logger = logging.getLogger("train")


class Validation:
    """Figures are named `psnr` for G on the first test set, `E_psnr` for E, and `test_2/psnr` on another set."""

    def __init__(self, run: Run, task: Task, loaders: Mapping[str, Any]) -> None:
        self.run, self.task = run, task
        self.loaders = dict(loaders) if run.options.checkpoint_test else {}
        if run.options.early_stop and not self.loaders:
            raise InputError("train.early_stop: needs a test set, and a train.checkpoint_test above 0.")
        try_one_sample(task, self.loaders, run.options.best_metric, run.options.best_mode)

    def due(self, step: int) -> bool:
        run = self.run
        regular = run.every(run.options.checkpoint_test, step)
        return bool(self.loaders) and regular and step > run.journal.kair_step and not run.journal.has_validated(step)

    def __call__(self, step: int, epoch: int) -> None:
        figures: dict[str, dict[str, float]] = {}
        for number, name in enumerate(self.loaders):
            try:
                results = self._evaluate(name, step)
            except Interrupted:
                return  # the resumed run validates this step
            for label, result in results.items():
                prefix = f"{name}/" if number else ""
                figures.setdefault(label, {}).update({prefix + key: value for key, value in result.mean.items()})
                _log(result, label, name if len(self.loaders) > 1 else "", f"<epoch:{epoch:3d}, iter:{step:8,d},")
        self._record(step, figures)

    def finish(self, step: int, speed: Mapping[str, float]) -> None:
        """Called once at the end of every start."""
        run = self.run
        run.speed = speed
        if run.last_step is not None and step >= run.last_step and not self.due(step):
            run.write_report(step, "Finished")
        else:
            run.write_report(step, "Finished early" if run.stalled() else "Stopped")

    def _evaluate(self, name: str, step: int) -> dict[str, Result]:
        run = self.run
        samples: dict[str, Mapping[str, np.ndarray]] = {}
        folder = Path(run.opt["path"]["images"], "" if name == "test" else name)

        def keep(sample: str, visuals: Mapping[str, np.ndarray]) -> None:
            stem = Path(sample).stem
            if "E" in visuals:
                write_image(folder / stem / f"{stem}_{step}.png", visuals["E"])
            if len(samples) < _SAMPLES_SHOWN:
                samples[sample] = visuals

        rounds = self.loaders[name].rounds(self.task.test_batch_size)
        results = evaluate(self.task, rounds, pictures=run.options.save_images, sink=keep, stopping=run.signalled)
        if run.records is not None and run.report is not None:
            run.report.show(step, name, samples, results["G"])
            shown = [(Path(sample).stem, side_by_side(visuals)) for sample, visuals in samples.items()]
            for title, picture in results["G"].pictures.items():
                write_image(folder / f"{title}_{step}.png", picture)
                shown.append((title, picture))
            for title, picture in shown:
                run.records.show(step, f"{name}/{title}", picture)
        return results

    def _record(self, step: int, figures: dict[str, dict[str, float]]) -> None:
        run, journal = self.run, self.run.journal
        metric = _deciding_metric(run.options.best_metric, figures["G"], next(iter(self.loaders)))
        mode = _mode(self.task, metric, run.options.best_mode)
        if (metric, mode) != (journal.metric, journal.mode):
            journal.metric, journal.mode, journal.validations = metric, mode, []
        journal.validations.append({"step": step, **{label: of[metric] for label, of in figures.items() if metric}})
        self.task.improvements = journal.improvements(run.options.checkpoint_test)

        def write() -> None:
            assert run.records is not None
            of_E = {name_for_E(name): value for name, value in figures.get("E", {}).items()}
            run.records.write(step, "test", {**figures["G"], **of_E})
            run.records.flush()
            for label in figures if run.options.keep_best and hasattr(self.task, "netG") else ():
                if any(record["step"] == step for record in journal.records(label)):
                    network = getattr(self.task, f"net{label}")
                    self.task.save_network(str(run.models / "best"), network, label, "best")
                    logger.info(f"The best {label} so far is in {run.models / 'best'}.", extra=FILE_ONLY)
            run.write_report(step)
            journal.write(run.models)  # last: until it names this step, a resume validates the step again

        ranks.on_main(write)


def try_one_sample(
    task: Task, loaders: Mapping[str, Any], best_metric: str | None, best_mode: str | None = None
) -> None:
    """Meet a fault in validation now, and not after hours."""
    figures: dict[str, float] = {}
    for number, (name, loader) in enumerate(loaders.items()):
        result = evaluate(task, loader.rounds(task.test_batch_size, limit=1), pictures=1)["G"]
        figures.update({f"{name}/{key}" if number else key: value for key, value in result.mean.items()})
    if loaders:
        _mode(task, _deciding_metric(best_metric, figures, next(iter(loaders))), best_mode)


def _mode(task: Task, metric: str | None, given: str | None) -> str:
    return given or ("max" if metric is None or task.is_higher_better(metric.rpartition("/")[2]) else "min")


def _deciding_metric(wanted: str | None, figures: Mapping[str, float], first_set: str) -> str | None:
    metric = (wanted or "").removeprefix(f"{first_set}/") or next(iter(figures), None)
    if wanted and metric not in figures:
        hint = did_you_mean(wanted, figures, f"There are: {', '.join(figures) or 'none'}.")
        raise InputError(f'train.best_metric: validation gives no "{wanted}".{hint}')
    return metric


def _log(result: Result, label: str, test_set: str, head: str) -> None:
    """G's PSNR takes KAIR's lines, to the character, since people parse them."""
    mean = result.mean
    if label == "G" and "psnr" in mean:
        for number, item in enumerate(result.items[:_ITEMS_IN_LOG], 1):
            logger.info(f"{number:->4d}--> {item['name']:>10s} | {item['psnr']:<4.2f}dB", extra=FILE_ONLY)
        logger.info(f"{head} Average PSNR : {mean['psnr']:<.2f}dB\n")
    scores = ", ".join(f"{name} {format_score(name, value)}" for name, value in mean.items())
    logger.info(f"{label}{f' on {test_set}' if test_set else ''}: {scores or 'nothing to score'}")

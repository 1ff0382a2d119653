"""What "best" means in a run: one figure, in one direction, on one test set. And the weights in `models/best/`."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kairkit.config.options import differences
from kairkit.core import ranks
from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import atomic_write
from kairkit.core.logs import FILE_ONLY
from kairkit.metrics.protocol import is_psnr
from kairkit.metrics.select import METRICS
from kairkit.run.evaluation import Result
from kairkit.run.folder import Run
from kairkit.run.report.terminal import format_score
from kairkit.run.task import Task
from kairkit.run.waiting import newest_files, write_or_wait
from kairkit.stream.identity import files_of, options_of, places_of

_SOUNDS_LOW = re.compile(r"loss|err|dist|(^|[\W_])(r?mse|mae|l[12]|nll|lpips|fid|niqe|huber)($|[\W_])", re.IGNORECASE)
_NO_BEARING_ON_SCORES = (
    "metrics",
    "tile",
    "tile_overlap",
    "sigma",
    "kernel_path",
    "clip_list",
    "lpips_path",
    "dists_path",
)
_INHERITED = ("preparation", "sampling")  # what test sets take from the training set's `meta` to make their samples
_LAG_IN_DB, _LAG_AS_SHARE = 1.0, 0.1

logger = logging.getLogger("train")


def deciding_metric(wanted: str | None, figures: Mapping[str, Any], first_set: str) -> str | None:
    metric = (wanted or "").removeprefix(f"{first_set}/") or next(iter(figures), None)
    if wanted and metric not in figures:
        hint = did_you_mean(wanted, figures, f"There are: {', '.join(figures) or 'none'}.")
        hint += " A score must also be in test.metrics, and suit the first test image." * (wanted in METRICS.entries)
        raise InputError(f'train.best_metric: validation gives no "{wanted}".{hint}')
    return metric


def known_mode(task: Task, metric: str | None, given: str | None) -> str | None:
    """None if neither the options nor the task say."""
    if given or metric is None:
        return given or "max"
    higher = task.is_higher_better(metric.rpartition("/")[2])
    return None if higher is None else "max" if higher else "min"


def assumed_mode(metric: str) -> str:
    """By its name alone."""
    return "min" if _SOUNDS_LOW.search(metric.rpartition("/")[2]) else "max"


def scoring_options(dataset: Any, name: str, opt: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, Any]:
    """What the scores on a test set depend on, besides its files. `dataset` may be the class."""
    scoring = {k: v for k, v in (opt.get("test") or {}).items() if k not in _NO_BEARING_ON_SCORES}
    return {
        "dataset": options_of(dataset, opt["datasets"][name]),
        "test": {key: value for key, value in scoring.items() if (key, value) != ("x8", False)},
        "meta": {key: meta.get(key) for key in _INHERITED},
    }


class Best:
    """Every rank has one and calls the same methods."""

    def __init__(self, run: Run, task: Task, loaders: Mapping[str, Any]) -> None:
        self.run, self.task, self.loaders = run, task, loaders
        self.folder = run.checkpoints.best
        self._test_sets: dict[str, dict[str, Any]] = {}
        self._told: set[str] = set()

    def take_up(self, figures: Mapping[str, float]) -> None:
        """At a start, from the trial's figures. Which of them are losses may show only in the first step."""
        metric, journal = self._metric(figures), self.run.journal
        if journal.metric is not None:
            mode = known_mode(self.task, metric, self.run.options.best_mode) or journal.mode
            self._go_by(metric, mode, None if self.run.step else "The run begins at step 0 again")

    def note(self, step: int, figures: Mapping[str, Mapping[str, Result]], steered: bool) -> None:
        """Enter a validation in the journal. `figures` has, by label and name, the result that a figure is from."""
        run, metric = self.run, self._metric(figures["G"])
        name = str(metric).removeprefix(f"{self._set_of(metric)}/")
        blank = figures["G"][metric].blank if metric and is_psnr(name) else []
        mode = known_mode(self.task, metric, run.options.best_mode) or self._assumed_mode(str(metric))
        self._go_by(metric, mode, "Blank images no longer count" if blank != run.journal.blank else None)
        run.journal.blank = blank
        if blank and metric and len(blank) < len(figures["G"][metric].items):
            self._once("blank", f"The {name} of a blank image does not count for what is best: {some(blank)}.")
        entry: dict[str, Any] = {"step": step, "interval": run.options.checkpoint_test}
        entry |= {label: of[metric].steady_mean(name) for label, of in figures.items() if metric}
        entry |= {"steered": True} if steered else {}
        run.journal.validations.append(entry)
        for test_set in self.loaders:
            run.journal.note_test_set(test_set, self._described(test_set), step)
        self.task.improvements = run.journal.improvements(run.options.checkpoint_test)
        self._warn_of_lag(entry)

    def save_weights(self) -> None:
        """On rank 0, after `note`."""
        journal, last = self.run.journal, self.run.journal.validations[-1]
        for label in "GE" if self.run.options.keep_best and hasattr(self.task, "netG") else ():
            is_record = any(record is last for record in journal.records(label))
            if is_record and (journal.best(label) is last or f"best_{label}.pth" not in newest_files(self.folder)):
                journal.kept.pop(label, None)
                write_or_wait(self.folder, partial(self._write_weights, label))
                logger.info(f"The best {label} so far is in {self.folder}.", extra=FILE_ONLY)

    def _write_weights(self, label: str, folder: Path) -> None:
        self.task.save_network(str(folder), getattr(self.task, f"net{label}"), label, "best")
        if state := self.task.state.for_testing():
            with atomic_write(folder / f"best_{label}.state") as file:
                torch.save(state, file)

    def _metric(self, figures: Mapping[str, Any]) -> str | None:
        return deciding_metric(self.run.options.best_metric, figures, next(iter(self.loaders)))

    def _assumed_mode(self, metric: str) -> str:
        mode, other = ("min", "max") if assumed_mode(metric) == "min" else ("max", "min")
        self._once(
            "mode",
            f"Nothing says which way {metric} is better, so {'lower' if mode == 'min' else 'higher'} is assumed. "
            f'To confirm that, set train.best_mode to "{mode}"; if it is wrong, to "{other}".',
        )
        return mode

    def _go_by(self, metric: str | None, mode: str, otherwise: str | None = None) -> None:
        """`otherwise` is a reason to start afresh even if metric, direction and test set are the same."""
        run, journal, test_set = self.run, self.run.journal, self._described(self._set_of(metric))
        change = self._change(metric, mode, test_set) or otherwise
        if change and (scored := [*journal.validations, *journal.kept.values()]):
            name = f"{journal.metric}_until_{max(validation['step'] for validation in scored)}"
            place = ranks.on_main(lambda: self._set_aside(name))
            journal.start_afresh(run.options.checkpoint_test)
            logger.warning(
                f"{change}, so the records start afresh, and with them the counts for early stopping and a plateau."
                + (f" The best weights so far are kept in {place}." if place else "")
            )
        journal.metric, journal.mode, journal.test_set = metric, mode, test_set

    def _change(self, metric: str | None, mode: str, test_set: Mapping[str, Any]) -> str | None:
        journal, name = self.run.journal, self._set_of(metric)
        if metric != journal.metric:
            return f"What is best was decided by {journal.metric} and is now by {metric}"
        if mode != journal.mode:
            return f'The direction of {metric} was "{journal.mode}" and is now "{mode}"'
        then = journal.test_set or self._test_set_of_format_1(name, test_set)
        if then["files"] != test_set["files"]:
            return f"The files of datasets.{name} have changed"
        keys = [key for key, _, _ in differences(then["options"], test_set["options"])]
        return f"The test has changed in {some(keys)}" if keys else None

    def _set_of(self, metric: str | None) -> str:
        return next((name for name in self.loaders if str(metric).startswith(f"{name}/")), next(iter(self.loaders)))

    def _described(self, name: str) -> dict[str, Any]:
        opt = self.run.written_options
        if name not in self._test_sets:
            files = ranks.on_main(lambda: files_of(self.loaders[name].dataset, opt["datasets"][name]))
            self._test_sets[name] = {"files": files, "options": self._options(name, opt)}
        return self._test_sets[name]

    def _test_set_of_format_1(self, name: str, now: Mapping[str, Any]) -> Mapping[str, Any]:
        """Its journal does not describe the test set, but its checkpoints hold the options."""
        then = self.run.options_then
        if name not in then["datasets"]:
            return now
        moved = places_of(then["datasets"][name]) != places_of(self.run.written_options["datasets"][name])
        return {"files": None if moved else now["files"], "options": self._options(name, then)}

    def _options(self, name: str, opt: Mapping[str, Any]) -> dict[str, Any]:
        return scoring_options(self.loaders[name].dataset, name, opt, self.run.meta)

    def _set_aside(self, name: str) -> Path | None:
        """Before the journal forgets them. After a kill in between, the same copies are made again."""
        self.run.require_folder()
        return self.run.checkpoints.set_best_aside(name)

    def _warn_of_lag(self, entry: Mapping[str, Any]) -> None:
        journal, metric = self.run.journal, str(self.run.journal.metric)
        if "E" in entry:
            allowed = _LAG_IN_DB if is_psnr(metric) else _LAG_AS_SHARE * abs(entry["G"])
            if journal.merit(entry, "G") - journal.merit(entry, "E") > allowed:
                E, G = (format_score(metric, entry[label]) for label in "EG")
                self._once(
                    "lag",
                    f"E lags far behind G at step {entry['step']:,}: {metric} {E} against {G}. Use G's weights until "
                    "it has caught up. In a short run, lower train.E_decay or set train.E_warmup to true.",
                )

    def _once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            logger.warning(text)

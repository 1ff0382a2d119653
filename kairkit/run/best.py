"""What "best" means in a run: one figure, in one direction, on one test set. And the weights in `models/best/`."""

import logging
import re
import shutil
from collections.abc import Mapping
from itertools import count
from typing import Any

from kairkit.config.options import differences
from kairkit.core import ranks
from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import atomic_write, checksum
from kairkit.core.logs import FILE_ONLY
from kairkit.run.evaluation import Result
from kairkit.run.folder import Run
from kairkit.run.report.terminal import format_score
from kairkit.run.task import Task
from kairkit.stream.identity import files_of, options_of

_SOUNDS_LOW = re.compile(r"loss|err|dist|(^|[\W_])(r?mse|mae|l[12]|nll|lpips|fid|niqe|huber)($|[\W_])", re.IGNORECASE)
_NO_BEARING_ON_SCORES = ("metrics", "tile", "tile_overlap", "sigma", "kernel_path", "clip_list")
_INHERITED = ("preparation", "sampling")  # what test sets take from the training set's `meta` to make their samples
_LAG_IN_DB, _LAG_AS_SHARE = 1.0, 0.1

logger = logging.getLogger("train")


def deciding_metric(wanted: str | None, figures: Mapping[str, Any], first_set: str) -> str | None:
    metric = (wanted or "").removeprefix(f"{first_set}/") or next(iter(figures), None)
    if wanted and metric not in figures:
        hint = did_you_mean(wanted, figures, f"There are: {', '.join(figures) or 'none'}.")
        raise InputError(f'train.best_metric: validation gives no "{wanted}".{hint}')
    return metric


def known_mode(task: Task, metric: str | None, given: str | None) -> str | None:
    """None if neither the options nor the task say."""
    if given or metric is None:
        return given or "max"
    higher = task.is_higher_better(metric.rpartition("/")[2])
    return None if higher is None else "max" if higher else "min"


class Best:
    """Every rank has one and calls the same methods."""

    def __init__(self, run: Run, task: Task, loaders: Mapping[str, Any]) -> None:
        self.run, self.task, self.loaders = run, task, loaders
        self.folder = run.models / "best"
        self._test_sets: dict[str, dict[str, Any]] = {}
        self._told: set[str] = set()

    def take_up(self, figures: Mapping[str, float]) -> None:
        """At a start, from the trial's figures. Which of them are losses may show only in the first step."""
        metric, journal = self._metric(figures), self.run.journal
        if journal.metric is not None:
            mode = known_mode(self.task, metric, self.run.options.best_mode) or journal.mode
            self._go_by(metric, mode, from_zero=self.run.step == 0)

    def note(self, step: int, figures: Mapping[str, Mapping[str, Result]], steered: bool) -> None:
        """Enter a validation in the journal. `figures` has, by label and name, the result that a figure is from."""
        run, metric = self.run, self._metric(figures["G"])
        self._go_by(metric, known_mode(self.task, metric, run.options.best_mode) or self._assumed_mode(str(metric)))
        entry: dict[str, Any] = {"step": step, "interval": run.options.checkpoint_test}
        entry |= {"steered": True} if steered else {}
        if metric:
            name, result = metric.removeprefix(f"{self._set_of(metric)}/"), figures["G"][metric]
            entry |= {label: of[metric].steady_mean(name) for label, of in figures.items()}
            if result.blank and len(result.blank) < len(result.items) and "psnr" in name.lower():
                self._once(
                    "blank", f"The {name} of a blank image does not count for what is best: {some(result.blank)}."
                )
        run.journal.validations.append(entry)
        self.task.improvements = run.journal.improvements(run.options.checkpoint_test)
        self._warn_of_lag(entry)

    def save_weights(self) -> None:
        """On rank 0, after `note`."""
        journal, last = self.run.journal, self.run.journal.validations[-1]
        for label in "GE" if self.run.options.keep_best and hasattr(self.task, "netG") else ():
            is_record = any(record is last for record in journal.records(label))
            if is_record and (journal.best(label) is last or not (self.folder / f"best_{label}.pth").exists()):
                journal.kept.pop(label, None)
                self.task.save_network(str(self.folder), getattr(self.task, f"net{label}"), label, "best")
                logger.info(f"The best {label} so far is in {self.folder}.", extra=FILE_ONLY)

    def _metric(self, figures: Mapping[str, Any]) -> str | None:
        return deciding_metric(self.run.options.best_metric, figures, next(iter(self.loaders)))

    def _assumed_mode(self, metric: str) -> str:
        mode, other = ("min", "max") if _SOUNDS_LOW.search(metric.rpartition("/")[2]) else ("max", "min")
        self._once(
            "mode",
            f"Nothing says which way {metric} is better, so {'lower' if mode == 'min' else 'higher'} is assumed. "
            f'To confirm that, set train.best_mode to "{mode}"; if it is wrong, to "{other}".',
        )
        return mode

    def _go_by(self, metric: str | None, mode: str, from_zero: bool = False) -> None:
        run, journal, test_set = self.run, self.run.journal, self._test_set(metric)
        change = self._change(metric, mode, test_set) or ("The run begins at step 0 again" if from_zero else None)
        is_news = bool(change and (journal.validations or journal.kept))
        journal.metric, journal.mode, journal.test_set, old_metric = metric, mode, test_set, journal.metric
        if is_news:
            last = max(validation["step"] for validation in (*journal.validations, *journal.kept.values()))
            journal.start_afresh(run.options.checkpoint_test)
            place = ranks.on_main(lambda: self._set_aside(f"{old_metric}_until_{last}"))
            logger.warning(
                f"{change}, so the records start afresh, and with them the counts for early stopping and a plateau."
                + (f" The best weights so far are kept in {place}." if place else "")
            )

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

    def _test_set(self, metric: str | None) -> dict[str, Any]:
        opt, name = self.run.written_options, self._set_of(metric)
        if name not in self._test_sets:
            files = ranks.on_main(lambda: files_of(self.loaders[name].dataset, opt["datasets"][name]))
            self._test_sets[name] = {"files": files, "options": self._options(name, opt, self.run.meta)}
        return self._test_sets[name]

    def _test_set_of_format_1(self, name: str, now: Mapping[str, Any]) -> Mapping[str, Any]:
        """Its journal does not describe the test set, but its checkpoints hold the options."""
        then = self.run.options_then
        return {**now, "options": self._options(name, then, self.run.meta)} if name in then["datasets"] else now

    def _options(self, name: str, opt: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, Any]:
        scoring = {k: v for k, v in (opt.get("test") or {}).items() if k not in _NO_BEARING_ON_SCORES}
        return {
            "dataset": options_of(self.loaders[name].dataset, opt["datasets"][name]),
            "test": {key: value for key, value in scoring.items() if (key, value) != ("x8", False)},
            "meta": {key: meta.get(key) for key in _INHERITED},
        }

    def _set_aside(self, name: str) -> str | None:
        """Copies, so that `best_G.pth` is there until the next validation. The journal comes last."""
        self.run.begin_writing(self.task)
        files, name = sorted(self.folder.glob("best_*.pth")), re.sub(r"[^\w.-]", "_", name)[-100:]
        places = (self.folder / (f"{name}_{number}" if number > 1 else name) for number in count(1))
        place = next(
            place
            for place in places
            if all(not (place / f.name).exists() or checksum(place / f.name) == checksum(f) for f in files)
        )
        for path in files:
            with open(path, "rb") as source, atomic_write(place / path.name) as copy:
                shutil.copyfileobj(source, copy)
        self.run.journal.write(self.run.models)
        return str(place) if files else None

    def _warn_of_lag(self, entry: Mapping[str, Any]) -> None:
        journal, metric = self.run.journal, str(self.run.journal.metric)
        if "E" in entry:
            allowed = _LAG_IN_DB if "psnr" in metric.lower() else _LAG_AS_SHARE * abs(entry["G"])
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

"""A run as its folder tells it, whichever release wrote it and whether or not it has ended. Nothing is changed."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from kairkit.config.run_options import LoopOptions
from kairkit.core.errors import InputError, some
from kairkit.core.files import StrPath, files_in, open_to_read, patiently, real_path, user_path
from kairkit.core.folders import is_litter
from kairkit.media.video import in_natural_order
from kairkit.run.checkpoints import Checkpoints
from kairkit.run.journal import NAME as JOURNAL
from kairkit.run.journal import Journal
from kairkit.run.report.document import page_data
from kairkit.run.report.html import NAME as REPORT
from kairkit.run.report.records import METRICS, name_for_E, validations
from kairkit.run.report.scoreboard import short_names
from kairkit.weights.files import read_weights
from kairkit.weights.tensorfile import load_tensors

_DEEPEST = 3
_STARTED = re.compile(r".*_(\d{6}_\d{6})\.json")
_COUNTED = re.compile(rb"Params number: (\d+)")
_BUFFERS = re.compile(r"(.*\.)?(running_mean|running_var|attn_mask|position_bias|mean|std|variance|\w+_scale)")

logger = logging.getLogger("train")


class StoredRun:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self._checkpoints = Checkpoints(folder / "models")
        self.starts = list(self._starts()) or self._start_in_state()
        """The options of each start, the latest last."""
        self.options = self.starts[-1]
        self.test_sets = [name for name, block in self.options["datasets"].items() if block and name != "train"]
        # The journal names a validation only after its figures are written, so it is read first.
        self.journal = Journal.read(folder / "models") or self._journal_in_state()
        self._validations = validations(folder) if (folder / METRICS).is_file() else {}

    @cached_property
    def figures(self) -> list[str]:
        return list(dict.fromkeys(name for figures in self._validations.values() for name in figures))

    def test_set_of(self, figure: str) -> str:
        return next((name for name in self.test_sets if figure.startswith(f"{name}/")), (*self.test_sets, "test")[0])

    def scores(self, figure: str) -> dict[int, float]:
        """By step, since the test last changed."""
        journal, since = self.journal, self.first_comparable_step(figure)
        values = {step: figures[figure] for step, figures in self._validations.items() if figure in figures}
        label = {journal.metric: "G", name_for_E(str(journal.metric)): "E"}.get(figure)
        if journal.blank and label:  # as for the run's own best, without those
            values |= {
                noted["step"]: noted[label]
                for noted in journal.validations
                if noted["step"] in values and label in noted
            }
        return {step: value for step, value in values.items() if step >= since}

    def first_comparable_step(self, figure: str) -> int:
        return self.journal.test_sets.get(self.test_set_of(figure), {}).get("since", self.journal.first_step_of_records)

    @property
    def validated_steps(self) -> list[int]:
        return list(self._validations)

    @property
    def lost_steps(self) -> list[int]:
        """Those that were validated, and whose figures cannot be read."""
        return [noted["step"] for noted in self.journal.validations if noted["step"] not in self._validations]

    @cached_property
    def report(self) -> dict[str, Any]:
        """Empty until the first save or validation."""
        with suppress(OSError, ValueError):  # no page, or a damaged one
            data = page_data(self.folder / REPORT)
            return {key: data[key] for key in ("state", "step", "total", "speed", "protocol") if key in data}
        return {}

    @property
    def speed(self) -> float | None:
        return self.report.get("speed", {}).get("steps_per_second")

    @property
    def progress(self) -> str | None:
        """None for a run that has come to its end."""
        total = self.report["total"] if self.report else LoopOptions.read(self.options["train"]).total_iter
        step = max([self.report.get("step", 0), self.journal.saved_step, *self._validations])
        state = self.report.get("state") or ("Finished" if total is not None and step >= total else "In progress")
        return None if state == "Finished" else f"{state.lower()} at {step:,}" + (f" of {total:,}" if total else "")

    @cached_property
    def parameters(self) -> int | None:
        """G's, as its log counts them. A weights file cannot tell them from buffers, except by their names."""
        counts, is_first = list[int](), True
        with suppress(OSError), open_to_read(self.folder / "train.log") as log:
            for line in log:
                if is_first and (found := _COUNTED.match(line)):
                    counts, is_first = [*counts, int(found[1])], False
                is_first |= b" : Random seed: " in line  # which follows the networks of each start
        for checkpoint in () if counts else self._checkpoints.sets():
            with suppress(InputError, KeyError):
                named = read_weights(checkpoint.files["G"]).tensors.items()
                return sum(t.numel() for name, t in named if t.is_floating_point() and not _BUFFERS.fullmatch(name))
        return counts[-1] if counts else None

    @cached_property
    def state(self) -> dict[str, Any]:
        """The texts and the `origins` of the newest state file that opens."""
        for checkpoint in self._checkpoints.sets():
            with suppress(InputError, KeyError):  # a run that is going on may be writing or pruning it
                state = load_tensors(checkpoint.files["state"])
                return {key: state[key] for key in ("options", "journal", "meta", "origins") if key in state}
        return {}

    @property
    def working_folder(self) -> Path:
        """Where it was started, if it still lies as its options say. Otherwise here."""
        written, now = PureWindowsPath(self.options["path"]["task"]).parts, self.folder.absolute()
        return now.parents[len(written) - 1] if now.parts[-len(written) :] == written != now.parts else Path()

    def _starts(self) -> Iterator[dict[str, Any]]:
        stamps = {path: found[1] for path in files_in(self.folder / "options") if (found := _STARTED.match(path.name))}
        for path in sorted(stamps, key=stamps.__getitem__):
            with suppress(ValueError, TypeError, KeyError, AttributeError):  # KAIR's, or a damaged one
                options = json.loads(patiently(Path.read_bytes, path))
                if options["recursive"] is False and {"path", "datasets", "train"} <= options.keys():
                    yield options

    def _start_in_state(self) -> list[dict[str, Any]]:
        if "options" not in self.state:
            raise InputError(f"{self.folder} holds neither options nor a checkpoint. Has the run begun?")
        return [json.loads(self.state["options"])]

    def _journal_in_state(self) -> Journal:
        if "journal" in self.state:
            return Journal.of(json.loads(self.state["journal"]))
        return Journal(self.options["train"]["manual_seed"])


def read_runs(paths: Sequence[StrPath], names: Sequence[str] = ()) -> list[StoredRun]:
    """Each path is a run's folder, or a folder of them."""
    try:
        folders = list(
            {real_path(folder): folder for path in paths for folder in _folders_at(user_path(path))}.values()
        )
        own = short_names(folders)
        if names and len(names) != len(own):
            raise InputError(f"--names needs one for each of the {len(own):,} runs, in this order: {some(own, 30)}.")
        return [StoredRun(folder, name) for folder, name in zip(folders, names or own)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _folders_at(path: Path) -> list[Path]:
    if _is_a_run(path):
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} {'is a file' if path.exists() else 'does not exist'}. Name a run's folder.")
    if found := list(_runs_below(path, _DEEPEST)):
        return found
    advice = " For one of KAIR's, main_test.py --all_steps scores its weights." * (path / "models").is_dir()
    raise InputError(f"{path} is no run of kairkit's, and holds none within {_DEEPEST} levels of folders.{advice}")


def _runs_below(folder: Path, levels: int) -> Iterator[Path]:
    for inner in map(Path, in_natural_order(entry.path for entry in os.scandir(folder) if entry.is_dir())):
        if _is_a_run(inner):
            yield inner
        elif (inner / "train.log").is_file():
            logger.warning(f"{inner} is left out, as it has no {METRICS}.")
        elif levels > 1 and not is_litter(inner.name):
            yield from _runs_below(inner, levels - 1)


def _is_a_run(folder: Path) -> bool:
    return (folder / METRICS).is_file() or (folder / "models" / JOURNAL).is_file()

"""`models/run.json`: the mark of a run folder, with what outlives any one checkpoint."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from kairkit.core.errors import InputError
from kairkit.core.files import atomic_write
from kairkit.run.waiting import read_newest, write_or_wait

NAME = "run.json"

logger = logging.getLogger("train")


@dataclass
class Journal:
    seed: int
    kair_step: int = -1
    """The last step that KAIR saved here, or -1."""
    saved_step: int = 0
    """The last step whose save was completed."""
    metric: str | None = None
    """The figure that decides what is best."""
    mode: str = "max"
    validations: list[dict[str, Any]] = field(default_factory=list)
    """For each validation its `step`, the `interval` then, and `metric`'s value under `G` and perhaps `E`.
    `steered` marks one that changed the task."""
    test_set: dict[str, Any] | None = None
    """The `files` and `options` that `metric` is taken on."""
    test_sets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Likewise for every test set by its name, with the step `since` which it has been so."""
    blank: list[str] = field(default_factory=list)
    """The test samples that `validations` leave out."""
    earlier: list[dict[str, Any]] = field(default_factory=list)
    """The validations by another metric or test set: each `step`, and if it was regular whether it `improved`."""
    kept: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By label, a record that was set after the step to which the run has fallen back."""

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        try:
            return cls.of(json.loads(read_newest(folder / NAME)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:  # it may be sound, and know more than the checkpoints' copy
            raise InputError(f"Cannot read {error.filename or folder / NAME}: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError):
            logger.warning(f"{folder / NAME} is damaged. The checkpoints' own copy is used.")
            return None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Journal":
        journal = pydantic.TypeAdapter(cls).validate_python(values)
        for validation in (*journal.validations, *journal.earlier, *journal.kept.values()):
            for number in (validation["step"], *(validation.get(key, 0) for key in ("interval", "G", "E"))):
                math.isnan(number)  # raises for what is no number
        return journal

    def write(self, folder: Path) -> None:
        write_or_wait(folder, self._write_into)

    def _write_into(self, folder: Path) -> None:
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())

    def note_test_set(self, name: str, description: Mapping[str, Any], step: int) -> None:
        before = dict(self.test_sets.get(name) or {**description, "since": self.first_step_of_records})
        since = before.pop("since")
        self.test_sets[name] = {**description, "since": min(since, step) if before == description else step}

    @property
    def first_step_of_records(self) -> int:
        return max((validation["step"] + 1 for validation in self.earlier), default=0)

    def has_validated(self, step: int) -> bool:
        return any(validation["step"] == step for validation in (*self.validations, *self.earlier))

    def records(self, label: str) -> Iterator[dict[str, Any]]:
        """The validations at which G or E scored better than ever before."""
        best = -math.inf
        for validation in self.validations:
            if (merit := self.merit(validation, label)) > best:
                best = merit
                yield validation

    def best(self, label: str) -> dict[str, Any] | None:
        """The first validation with the best score, also among those of steps that are to come again."""
        candidates = [self.kept.get(label), *self.records(label)]
        return max(filter(None, candidates), key=lambda record: self.merit(record, label), default=None)

    def improvements(self, interval: int) -> list[bool]:
        """For each regular validation, whether G or E set a record. One at the end of a shorter run does not count.

        `interval` stands in where a validation has none of its own.
        """
        before = [validation["improved"] for validation in self.earlier if "improved" in validation]
        return before + list(self._improved(interval).values())

    def misses(self, interval: int) -> int:
        """Regular validations since the last record."""
        improved = list(self._improved(interval).values())
        return improved[::-1].index(True) if True in improved else len(improved)

    def fall_back(self, step: int) -> None:
        """Forget the validations after `step`, but not the records that they set."""
        self.kept = {label: best for label in "GE" if (best := self.best(label))}
        self.validations = [validation for validation in self.validations if validation["step"] <= step]
        self.earlier = [validation for validation in self.earlier if validation["step"] <= step]
        self.kept = {label: best for label, best in self.kept.items() if best not in self.validations}

    def start_afresh(self, interval: int) -> None:
        """No score so far is a record any more. A rate that has fallen stays down."""
        improved = self._improved(interval)
        steps = (validation["step"] for validation in self.validations)
        self.earlier += [{"step": step} | ({"improved": improved[step]} if step in improved else {}) for step in steps]
        self.validations, self.kept = [], {}

    def better_label(self) -> str:
        """E if it scored better than G at the last validation."""
        last = self.validations[-1] if self.validations else {}
        return "E" if self.merit(last, "E") > self.merit(last, "G") else "G"

    def merit(self, validation: Mapping[str, Any], label: str) -> float:
        """The score, turned so that higher is better."""
        score = validation.get(label, math.nan)
        return -math.inf if math.isnan(score) else score if self.mode == "max" else -score

    def _improved(self, interval: int) -> dict[int, bool]:
        regular = [v for v in self.validations if (every := v.get("interval", interval)) and v["step"] % every == 0]
        journal = Journal(self.seed, mode=self.mode, validations=regular)
        steps = {record["step"] for label in "GE" for record in journal.records(label)}
        return {validation["step"]: validation["step"] in steps for validation in regular}

"""`models/run.json`: the mark of a run folder, with what outlives any one checkpoint."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from kairkit.core.files import atomic_write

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
    """For each validation its `step`, and `metric`'s value under `G` and perhaps `E`."""

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        try:
            values = json.loads((folder / NAME).read_bytes())
            return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):
            logger.warning(f"{folder / NAME} is damaged. The checkpoints' own copy is used.")
            return None

    def write(self, folder: Path) -> None:
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())

    def has_validated(self, step: int) -> bool:
        return any(validation["step"] == step for validation in self.validations)

    def records(self, label: str) -> Iterator[dict[str, Any]]:
        """The validations at which G or E scored better than ever before."""
        best = -math.inf
        for validation in self.validations:
            if (merit := self._merit(validation, label)) > best:
                best = merit
                yield validation

    def improvements(self, interval: int) -> list[bool]:
        """For each regular validation, whether G or E set a record. One at the end of a shorter run does not count."""
        regular = [validation for validation in self.validations if interval and validation["step"] % interval == 0]
        journal = Journal(self.seed, mode=self.mode, validations=regular)
        steps = {record["step"] for label in "GE" for record in journal.records(label)}
        return [validation["step"] in steps for validation in regular]

    def better_label(self) -> str:
        """E if it scored better than G at the last validation."""
        last = self.validations[-1] if self.validations else {}
        return "E" if self._merit(last, "E") > self._merit(last, "G") else "G"

    def _merit(self, validation: dict[str, Any], label: str) -> float:
        score = validation.get(label, math.nan)
        return -math.inf if math.isnan(score) else score if self.mode == "max" else -score

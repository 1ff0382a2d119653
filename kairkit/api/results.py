"""What the calls return."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kairkit.core.errors import InputError

if TYPE_CHECKING:
    from kairkit.run.report.scoreboard import Scored


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int
    scores: dict[str, float]
    """The last validation's means, named as in `metrics.jsonl`: `psnr` is G's, and `E_psnr` is E's."""
    finished: bool
    """False if a signal stopped the run. The same call goes on from there."""
    _weights: Path | None = field(repr=False)

    @property
    def weights(self) -> Path:
        """The file that `main_test.py` would take: E of the last step if it scored better than G, else G."""
        if self._weights is None:
            raise InputError(f"{self.folder} holds no weights of a network G, at step {self.step:,}.")
        return self._weights


@dataclass(frozen=True)
class Scores:
    """Of the first test set."""

    mean: dict[str, float]
    items: list[dict[str, Any]] = field(repr=False)
    """For each sample its `name` and scores."""
    tables: dict[str, Any] = field(repr=False)
    """What else the task reports, such as each class's accuracy."""
    weights: Path
    protocol: str
    sets: dict[str, "Scores"] = field(default_factory=dict, repr=False)
    """The scores of every test set, by its name."""

    @classmethod
    def of(cls, scored: "Sequence[Scored]") -> "Scores":
        sets = {
            s.test_set: cls(s.result.mean, s.result.plain_items, s.result.tables, Path(s.source).absolute(), s.protocol)
            for s in scored
        }
        return replace(next(iter(sets.values())), sets=sets)

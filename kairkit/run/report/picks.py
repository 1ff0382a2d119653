"""Which samples of a validation the report shows: the first few, which it follows over the steps, and the worst."""

import hashlib
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

from torch import Tensor

from kairkit.core import ranks
from kairkit.engine.transfers import micro_batches
from kairkit.run.evaluation import Item, Result, Tested, look_at, title_of
from kairkit.run.report.harmless import Harmless
from kairkit.run.report.pictures import Cutout, Visuals, cut_out
from kairkit.run.task import Task

FOLLOWED = WORST = 3
_VALUES_IN_MARK = 50_000


@dataclass
class Pick:
    name: str = ""
    scores: dict[str, Item] = field(default_factory=dict)
    """By label: G, and E if there is one."""
    pictures: dict[str, dict[str, Cutout]] = field(default_factory=dict)
    """Likewise."""
    shapes: list[list[int]] | None = None
    """Of its pictures before they were cut."""
    mark: str | None = None
    """A fingerprint of its data."""

    def take(self, label: str, visuals: Visuals) -> None:
        if visuals:
            self.pictures[label] = cut_out(visuals)
            self.shapes = self.shapes or [list(picture.shape) for picture in visuals.values()]


@dataclass
class Picks:
    means: dict[str, Mapping[str, float]]
    """The test set's, by label."""
    followed: list[Pick]
    worst: list[Pick] = field(default_factory=list)
    """By G's `figure`, the worst first."""
    figure: str = ""
    higher_is_better: bool = True

    @classmethod
    def of(cls, samples: Mapping[str, Visuals], result: Result) -> "Picks":
        """From G's pictures alone."""
        items = {item.get("name"): item for item in result.plain_items}
        followed = [Pick(name, {"G": items[name]}) for name in samples]
        for pick in followed:
            pick.take("G", samples[pick.name])
        return cls({"G": result.mean}, followed)


@dataclass(order=True, frozen=True)
class _Standing:
    """Sorts the worst first."""

    is_by_another_figure: bool
    merits: tuple[tuple[bool, float], ...]
    """The later figures break ties, which an accuracy is full of."""
    place: tuple[int, int]
    """The batch's number, and the position in it."""
    figure: str


class Picker:
    """Watches one test set's validation. Each rank holds its own few picks until `picks` brings them together."""

    def __init__(
        self,
        task: Task,
        deciding: str | None,
        is_higher_better: Callable[[str], bool | None],
        pictures: int | None,
        harmless: Harmless,
    ) -> None:
        """`pictures` is the option `save_images`."""
        self._task, self._deciding, self._harmless = task, deciding, harmless
        self._is_higher_better = cache(is_higher_better)
        self._first = FOLLOWED if pictures is None else min(pictures, FOLLOWED)
        self._picks: dict[tuple[int, int], Pick] = {}
        self._worst: list[_Standing] = []
        self._sizes: dict[int, int] = {}
        self._batches: dict[int, Any] = {}

    def watch(self, tested: Tested) -> None:
        self._sizes[tested.number] = len(tested.own_scores)
        with self._harmless():
            if tested.label == "G":
                self._choose(tested)
            if self._first and (pick := self._picks.get((tested.number, 0))):
                pick.take(tested.label, tested.pictures())

    def picks(self, results: Mapping[str, Result]) -> Picks:
        """Every rank calls this, once the task's state is put back."""
        sizes = sorted(pair for own in ranks.all_gather(self._sizes) for pair in own.items())
        starts = [0, *accumulate(size for _, size in sizes)]
        worst = sorted(standing for own in ranks.all_gather(self._worst) for standing in own)[:WORST]
        worst = [standing for standing in worst if standing.figure == worst[0].figure and starts[-1] > 1]
        self._keep(worst)
        for (number, position), pick in self._picks.items():
            pick.scores = {label: _plain(result.items[starts[number] + position]) for label, result in results.items()}
            pick.name = title_of(pick.scores["G"])
        if self._batches:
            with self._task.state.undone_afterwards(), self._harmless():
                self._look_again()
        picks = {place: pick for own in ranks.all_gather(self._picks) for place, pick in own.items()}
        first = (picks.get((number, 0)) for number in range(self._first))
        return Picks(
            {label: result.mean for label, result in results.items()},
            [pick for pick in first if pick and pick.pictures],
            [picks[standing.place] for standing in worst],
            worst[0].figure if worst else "",
            bool(worst and self._is_higher_better(worst[0].figure)),
        )

    def _choose(self, tested: Tested) -> None:
        if tested.number < self._first:
            self._picks[tested.number, 0] = Pick(mark=_mark(tested.batch))
        standings = (self._standing(scores, (tested.number, at)) for at, scores in enumerate(tested.own_scores))
        worst = sorted([*self._worst, *filter(None, standings)])[:WORST]
        self._batches[tested.number] = tested.batch
        self._keep(worst)

    def _keep(self, worst: list[_Standing]) -> None:
        """Hold these and the followed samples. A task shows only a batch's first sample, so for others it is kept."""
        self._worst = [standing for standing in worst if standing.place[0] in self._sizes]
        places = [standing.place for standing in self._worst]
        followed = {place: pick for place, pick in self._picks.items() if place[0] < self._first and not place[1]}
        self._picks = followed | {place: self._picks.get(place, Pick()) for place in places}
        self._batches = {number: self._batches[number] for number, position in places if position and self._first}

    def _standing(self, scores: Item, place: tuple[int, int]) -> _Standing | None:
        values = {name: float(value) for name, value in scores.items() if isinstance(value, numbers.Real)}
        figures = [name for name in values if self._is_higher_better(name) is not None]
        if not figures:
            return None
        figures.sort(key=lambda name: name != self._deciding)
        turned = (values[name] if self._is_higher_better(name) else -values[name] for name in figures)
        merits = tuple((False, 0.0) if math.isnan(value) else (True, value) for value in turned)
        return _Standing(figures[0] != self._deciding, merits, place, figures[0])

    def _look_again(self) -> None:
        """Test each of those samples alone. If it scores otherwise then, the picture is not of what was scored."""
        for (number, position), pick in self._picks.items():
            for label, scores in pick.scores.items() if position else ():
                alone = micro_batches(self._batches[number], self._sizes[number])[position]
                with self._task.average_in_place() if label == "E" else nullcontext():
                    again = look_at(self._task, alone, label)
                    (own,) = again.own_scores
                    if all(_agree(value, scores.get(name)) for name, value in _plain(own).items()):
                        pick.take(label, again.pictures())


def _plain(item: Item) -> Item:
    return Result([item]).plain_items[0]


def _agree(one: Any, other: Any) -> bool:
    """Kernels round otherwise for another size of batch."""
    if isinstance(one, str) or not isinstance(other, numbers.Real):
        return bool(one == other)
    return math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-4) or (math.isnan(one) and math.isnan(other))


def _mark(batch: Mapping[str, Any]) -> str | None:
    """Of the batch's first sample, from values spread over each of its tensors."""
    tensors = [value[0] for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    digest = hashlib.sha256(repr([tensor.shape for tensor in tensors]).encode())
    for tensor in tensors:
        spread = tensor.detach().flatten()[:: tensor.numel() // _VALUES_IN_MARK | 1]
        digest.update((spread.abs() if spread.is_complex() else spread).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16] if tensors else None

"""A test set's part of the report: its samples over the validated steps, and the last validation's worst and summary.

A gallery is plain data, as the page holds it:

    images   each picture once, by its key
    steps    those that are shown: each `step`, with the test set's `means` by label
    samples  each one's `name`, what tells it from another, and by step and label a view: `facts` and `pictures`
    last     the last validation's `step`, `worst` samples and `summary`, unless that step was taken back
    level    how far down `_LEVELS` it has had to go; at their end it is `without_room` for any picture
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from kairkit.run.evaluation import Result
from kairkit.run.report.picks import Pick, Picks
from kairkit.run.report.pictures import TITLES, Cutout, Visuals, shrunk
from kairkit.run.report.sizes import clipped, rows_of, size_of
from kairkit.run.report.summaries import summary_of, summary_within

Gallery = dict[str, Any]

MOST_STEPS = 24
_MOST_FACTS = 30


class _Level(NamedTuple):
    side: int
    samples: int
    """That have pictures: so many of the followed, and of the worst."""
    steps: int
    """Rather than show fewer, go down a level. Four hold the first, the last, and G's and E's best."""


_LEVELS = (
    *(_Level(side, 3, 8) for side in (320, 256, 160)),
    *(_Level(128, samples, 6) for samples in (3, 2)),
    *(_Level(side, 1, 4) for side in (128, 96, 64, 32, 16)),
    _Level(16, 0, 0),
)


def extended(
    samples: Mapping[str, Visuals] | Picks,
    result: Result,
    budget: int,
    step: int = 0,
    earlier: Gallery | None = None,
    best: Collection[int] = (),
) -> Gallery:
    """`earlier` and this validation, in `budget` bytes. The `best` steps are not thinned out."""
    picks = samples if isinstance(samples, Picks) else Picks.of(samples, result)
    shown = up_to(step - 1, earlier or empty())
    before = {sample["name"]: sample for sample in shown["samples"]}
    shown["samples"] = [_followed(pick, step, before.get(clipped(pick.name))) for pick in picks.followed]
    if all(len(sample["views"]) == 1 for sample in shown["samples"]):  # nothing has to match an earlier crop
        shown |= {"level": 0, "images": {}, "steps": []}
    means = {label: rows_of(figures, _MOST_FACTS) for label, figures in picks.means.items()}
    shown["steps"].append({"step": step, "means": means})
    worst = {
        "figure": clipped(picks.figure),
        "higher_is_better": picks.higher_is_better,
        "among": len(result.items),
        "samples": [{"name": clipped(pick.name), "views": _views(pick)} for pick in picks.worst],
    }
    shown["last"] = {"step": step, "worst": worst, "summary": summary_of(result)}
    cutouts = (
        cutout for pick in (*picks.followed, *picks.worst) for of in pick.pictures.values() for cutout in of.values()
    )
    return fitted(shown, budget, best, {cutout.key: cutout for cutout in cutouts})


def up_to(step: int, earlier: Gallery) -> Gallery:
    """A copy without the later steps."""
    shown = copy.deepcopy(earlier)
    shown["steps"] = [entry for entry in shown["steps"] if entry["step"] <= step]
    if shown["last"] and shown["last"]["step"] > step:
        shown["last"] = None
    _tidy(shown)
    return shown


def fitted(shown: Gallery, budget: int, best: Collection[int], new: Mapping[str, Cutout]) -> Gallery:
    """Give up steps, pixels and samples until it fits, or none are left. `new` are pictures that it may lack."""
    if shown["last"]:
        shown["last"]["summary"] = summary_within(budget // 3, shown["last"]["summary"])
    for number in range(shown["level"], len(_LEVELS)):
        shown["level"], level = number, _LEVELS[number]
        shown["without_room"] = not level.samples
        _limit_samples(shown, level.samples)
        images = shown["images"]
        for key in _keys_in_use(shown):
            images[key] = shrunk(images[key], level.side) if key in images else new[key].at(level.side).encoded()
        while len(shown["steps"]) > MOST_STEPS or (len(shown["steps"]) > level.steps and _size(shown) > budget):
            shown["steps"].pop(_most_dispensable([entry["step"] for entry in shown["steps"]], best))
            _tidy(shown)
        if _size(shown) <= budget:
            break
    return shown


def empty() -> Gallery:
    return {"images": {}, "steps": [], "samples": [], "last": None, "level": 0}


def _views(pick: Pick) -> dict[str, Any]:
    return {
        label: {
            "facts": rows_of(
                {key: value for key, value in item.items() if key != "name" and value != pick.name}, _MOST_FACTS
            ),
            "pictures": [[clipped(title), cutout.key] for title, cutout in pick.pictures.get(label, {}).items()],
        }
        for label, item in pick.scores.items()
    }


def _followed(pick: Pick, step: int, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    views = {str(step): _views(pick)}
    sample: dict[str, Any] = {"name": clipped(pick.name), "shapes": pick.shapes, "mark": pick.mark, "views": views}
    return sample | {"views": earlier["views"] | views} if earlier and _is_same(earlier, sample) else sample


def _is_same(earlier: Mapping[str, Any], sample: Mapping[str, Any]) -> bool:
    """By its data, or by its input and target, which outlast another machine's rounding."""

    def given(of: Mapping[str, Any]) -> list[Any]:
        pictures = of["views"][max(of["views"], key=int)]["G"]["pictures"]
        return [picture for picture in pictures if picture[0] in (TITLES["L"], TITLES["H"])]

    if earlier["shapes"] not in (None, sample["shapes"]):
        return False
    return bool(sample["mark"] and earlier["mark"] == sample["mark"]) or [] != given(earlier) == given(sample)


def _limit_samples(shown: Gallery, count: int) -> None:
    """The worst keep their names and scores."""
    shown["samples"] = shown["samples"][:count]
    for sample in _worst(shown)[count:]:
        for view in sample["views"].values():
            view["pictures"] = []
    _tidy(shown)


def _most_dispensable(steps: list[int], best: Collection[int]) -> int:
    """The index of the step that leaves the smallest gap. Choosing so each time keeps the steps evenly spread."""
    return min(range(1, len(steps) - 1), key=lambda at: (steps[at] in best, steps[at + 1] - steps[at - 1]))


def _tidy(shown: Gallery) -> None:
    """Drop the views, samples, steps and pictures that nothing leads to any more."""
    steps = {str(entry["step"]) for entry in shown["steps"]}
    for sample in shown["samples"]:
        sample["views"] = {step: views for step, views in sample["views"].items() if step in steps}
    shown["samples"] = [sample for sample in shown["samples"] if sample["views"]]
    steps = {step for sample in shown["samples"] for step in sample["views"]}
    shown["steps"] = [entry for entry in shown["steps"] if str(entry["step"]) in steps]
    shown["images"] = {key: shown["images"][key] for key in _keys_in_use(shown) if key in shown["images"]}


def _worst(shown: Gallery) -> list[dict[str, Any]]:
    return shown["last"]["worst"]["samples"] if shown["last"] and shown["last"]["worst"] else []


def _keys_in_use(shown: Gallery) -> Iterator[str]:
    followed = [views for sample in shown["samples"] for views in sample["views"].values()]
    for views in (*followed, *(sample["views"] for sample in _worst(shown))):
        yield from (key for view in views.values() for _, key in view["pictures"])


def _size(shown: Gallery) -> int:
    """As `size_of`, without going through the megabytes that need no escaping."""
    bare = {key: image | {"source": ""} for key, image in shown["images"].items()}
    return size_of(shown | {"images": bare}) + sum(len(image["source"]) for image in shown["images"].values())

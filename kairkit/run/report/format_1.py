"""A gallery as format 1 had it: G at one step, with the pictures inside each sample. Pages and programs rely on it."""

from collections.abc import Mapping
from typing import Any

from kairkit.run.evaluation import Result
from kairkit.run.report.gallery import Gallery, empty
from kairkit.run.report.picks import Picks
from kairkit.run.report.pictures import Cutout, Image
from kairkit.run.report.pictures import Visuals as Visuals
from kairkit.run.report.sizes import rows_of
from kairkit.run.report.summaries import KINDS, summary_of


def gallery(samples: Mapping[str, Visuals], result: Result, budget: int) -> dict[str, Any]:
    """The first sample, as many more as fit in `budget` bytes, and what `summarize_scores` gave beside its figures."""
    shown: list[dict[str, Any]] = []
    for pick in Picks.of(samples, result).followed:
        images = {title: cutout.encoded() for title, cutout in pick.pictures.get("G", {}).items()}
        budget -= sum(len(image["source"]) for image in images.values())
        if shown and budget < 0:
            break
        scores = {key: value for key, value in pick.scores["G"].items() if key != "name"}
        shown.append({"name": pick.name, **_sample(rows_of(scores, len(scores)), images)})
    summary = summary_of(result)
    return {"samples": shown, **{kind: summary[kind] for kind in KINDS}}


def with_format_1(shown: Gallery) -> Gallery:
    """With those keys beside its own, for the last step that it shows."""
    last = shown["last"] or {**shown["steps"][-1], "summary": {kind: [] for kind in KINDS}}
    samples = []
    for sample in shown["samples"]:
        view = sample["views"][max(sample["views"], key=int)]["G"]
        samples.append(
            sample | _sample(view["facts"], {title: shown["images"][key] for title, key in view["pictures"]})
        )
    return {**shown, "step": last["step"], "samples": samples, **{kind: last["summary"][kind] for kind in KINDS}}


def from_format_1(old: Mapping[str, Any]) -> Gallery:
    shown, step = empty(), old["step"]
    for sample in old["samples"]:
        marks = {"whole": not sample.get("slider"), "cropped": sample.get("cropped"), "frames": sample.get("frames")}
        pictures = []
        for picture in sample["pictures"]:
            image = {key: picture[key] for key in ("source", "width", "height")} | {k: v for k, v in marks.items() if v}
            pictures.append([picture["title"], key := Cutout.of(image).key])
            shown["images"][key] = image
        views = {str(step): {"G": {"facts": sample["facts"], "pictures": pictures}}}
        shown["samples"] += [{"name": sample["name"], "shapes": None, "mark": None, "views": views}] * bool(pictures)
    last = {"step": step, "worst": None, "summary": {kind: old[kind] for kind in KINDS} | {"left_out": 0}}
    return shown | {"steps": [{"step": step, "means": {}}], "last": last}


def _sample(facts: list[list[Any]], images: Mapping[str, Image]) -> dict[str, Any]:
    first = next(iter(images.values()), {"whole": True})
    marks = {} if first.get("whole") else {"slider": True, "cropped": first.get("cropped", False)}
    motion = {"frames": first["frames"]} if "frames" in first else {}
    return {
        "facts": facts,
        "pictures": [{"title": title, **image} for title, image in images.items()],
        **marks,
        **motion,
    }

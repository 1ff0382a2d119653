"""Scoring a test set with a task's hooks, shared between the ranks with each sample counted once."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from kairkit.core import ranks
from kairkit.core.errors import InputError, some
from kairkit.core.seed import seed_generators
from kairkit.engine.transfers import batch_as_dict
from kairkit.inference.finite import is_finite, watching_outputs
from kairkit.media.arrays import tensor2uint
from kairkit.media.depth import EIGHT_BITS, SAMPLE_KEY, Depth
from kairkit.metrics.pictures import TooSmall
from kairkit.metrics.protocol import is_perfect, is_psnr, means, notices_of_missing_scores
from kairkit.metrics.select import scored_at
from kairkit.run.task import ScoredTask, ShowsClips

Item = dict[str, Any]
PictureSink = Callable[[str, Mapping[str, np.ndarray]], None]

_NAME_KEYS = ("L_path", "H_path", "path", "name")
_PANEL_SIDE = 384
_FRAMES_SHOWN = 12
_FAILED, _BLANK, _DEPTH = " failed", " blank", " depth"  # marks on an item, while it travels between the ranks
_RESULT, _FRAMES = " result", " frames"  # likewise among the pictures


class Interrupted(Exception):
    """A stop was asked for before the test set was through."""


@dataclass
class Result:
    items: list[Item] = field(default_factory=list)
    """For each sample its `name` and scores."""
    summary: dict[str, Any] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    """The samples that were left out, as their output is not finite."""
    blank: list[str] = field(default_factory=list)
    """The samples whose target is of one colour."""
    depths: list[Depth] = field(default_factory=list)
    """Those that the samples were scored at."""

    def protocol_of(self, task: ScoredTask) -> str:
        with scored_at(*self.depths):
            return task.describe_protocol()

    @property
    def mean(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.summary.items() if isinstance(value, numbers.Real)}

    @property
    def plain_items(self) -> list[Item]:
        """Without what only the summary needs, such as features."""
        return [{k: v for k, v in item.items() if isinstance(v, str | numbers.Real)} for item in self.items]

    @property
    def tables(self) -> dict[str, Any]:
        return {name: value for name, value in self.summary.items() if isinstance(value, Mapping | list)}

    @property
    def pictures(self) -> dict[str, np.ndarray]:
        return as_pictures(self.summary)

    @property
    def warning(self) -> str | None:
        """What the task has to say against these scores."""
        return text if isinstance(text := self.summary.get("warning"), str) else None

    def steady_mean(self, figure: str) -> float:
        """For comparing validations. A blank image's PSNR swings by tens of dB, so it would drown all the others."""
        if not is_psnr(figure) or not self.blank:
            return self.mean[figure]
        return means([item for item in self.items if item["name"] not in self.blank]).get(figure, self.mean[figure])

    def notices(self, opt: Mapping[str, Any]) -> list[str]:
        """Where a mean is not over all samples."""
        return [*filter(None, [self.notice_of_perfect_samples()]), *notices_of_missing_scores(self.items, opt)]

    def notice_of_perfect_samples(self) -> str | None:
        for figure in (figure for figure, value in self.mean.items() if math.isfinite(value)):
            if names := [item["name"] for item in self.items if is_perfect(figure, item.get(figure))]:
                return (
                    f"{figure} is infinite for {some(names, 3)}, which the mean leaves out. It is not comparable with "
                    "a mean that has them. If they are blank, remove them from the test set."
                )
        return None


@dataclass
class Tested:
    """A batch that G or E has just been through, on this rank."""

    label: str
    number: int
    """Among the test set's batches."""
    batch: Any
    own_scores: list[Item]
    """For each sample, without the scores that a batch has as a whole."""
    pictures: Callable[[], dict[str, np.ndarray]]
    """The first sample's, as `sink` would get them. They can be had until the task is fed again."""


def evaluate(
    task: ScoredTask,
    rounds: Iterable[Mapping[str, Any] | None],
    *,
    pictures: int | None = 0,
    sink: PictureSink = lambda name, visuals: None,
    stopping: Callable[[], bool] = bool,
    before_summary: Callable[[], object] = bool,
    finite_only: bool = False,
    with_average: bool = True,
    save: Callable[[str, np.ndarray], None] = lambda name, pixels: None,
    save_frame: Callable[[str, str, np.ndarray], None] = lambda clip, frame, pixels: None,
    watch: Callable[[Tested], None] = lambda tested: None,
) -> dict[str, Result]:
    """The results of G, and of E if there is one. `sink` gets G's first `pictures` visuals, on rank 0.

    Those have 8 bits and at most three bands. `save` gets their `E` with the target's depth and all its bands.
    Of a clip, `sink` gets some frames as T x h x w x C, and `save_frame` those that the task has to save.
    Each hook is called in evaluation mode, whatever the one before it has left.
    """
    results = {label: Result() for label in ("G", "E") if label == "G" or (with_average and hasattr(task, "netE"))}
    if "E" in results:  # only rank 0's average has seen the statistics that are saved
        ranks.copy_from_main(task.netE.buffers())
    seen: Counter[str] = Counter()
    rank, world_size = ranks.get_dist_info()
    for turn, batch in enumerate(rounds):
        items: dict[str, list[Item]] = {}
        visuals: dict[str, Any] = {}
        for label in results:
            if batch is None:
                break
            number = turn * world_size + rank
            seed_generators("validation", number, device=task.device)
            shown = label == "G" and (pictures is None or number < pictures)
            with task.average_in_place() if label == "E" else nullcontext():
                items[label], own_scores, own = _test(task, batch, shown, finite_only)
                watch(Tested(label, number, batch, own_scores, partial(_shown_by, task, own if shown else None)))
            visuals = own or visuals
        for items, visuals, stop in ranks.all_gather((items, visuals, stopping())):  # noqa: B020
            if stop:
                raise Interrupted
            for position, item in enumerate(items.get("G", [])):
                name = _unique(item["name"], seen)
                for label, result in results.items():
                    if items[label][position].get(_FAILED):
                        result.failed.append(name)
                    else:
                        result.blank += [name] * items[label][position].pop(_BLANK, False)
                        if (depth := items[label][position].pop(_DEPTH)) not in result.depths:
                            result.depths.append(depth)
                        result.items.append({**items[label][position], "name": name})
                if position == 0 and visuals and rank == 0 and not item.get(_FAILED):
                    if _RESULT in visuals:
                        save(name, visuals.pop(_RESULT))
                    for frame, pixels in visuals.pop(_FRAMES, {}).items():
                        save_frame(name, frame, pixels)
                    sink(name, visuals)
    before_summary()
    for result in results.values():
        with task.evaluating():
            result.summary = task.summarize_scores(result.items) if result.items or not result.failed else {}
    return results


def title_of(item: Item) -> str:
    """A task may give a `file` that says more than the bare name."""
    return file if isinstance(file := item.get("file"), str) else str(item["name"])


def given_pictures(rounds: Iterable[Mapping[str, Any] | None]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """For batches of one sample: its name as `evaluate` gives it, and its `L` and `H` in 8 bit, if they are images."""
    seen: Counter[str] = Counter()
    for batch in rounds:
        if batch is not None:
            given = {key: value for key in "LH" if isinstance(value := batch_as_dict(batch).get(key), Tensor)}
            pictures = as_pictures({key: value[0].float() for key, value in given.items() if value.ndim == 4})
            yield _unique(_items(batch, {})[0]["name"], seen), pictures


def look_at(task: ScoredTask, batch: Any, label: str) -> Tested:
    """Test one batch outside a validation, on this rank alone."""
    seed_generators("validation", 0, device=task.device)
    return Tested(label, 0, batch, _test(task, batch, False, False)[1], partial(_shown_by, task))


def _shown_by(task: ScoredTask, made: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
    """The task's visuals as pictures, unless `_test` has `made` them."""
    if made is not None:
        return {name: picture for name, picture in made.items() if name not in (_RESULT, _FRAMES)}
    with task.evaluating():
        visuals = task.current_visuals() or {}
    return _in_motion(visuals) if isinstance(task, ShowsClips) else as_pictures(visuals)


def _test(
    task: ScoredTask, batch: Any, shown: bool, finite_only: bool
) -> tuple[list[Item], list[Item], dict[str, Any]]:
    """The batch's items, the scores that are each sample's own, and if `shown` its pictures."""
    with task.evaluating(), watching_outputs(task, finite_only) as spoilt:
        task.feed_data(batch)
        task.test()
    depth = Depth.from_text(batch[SAMPLE_KEY][0]) if SAMPLE_KEY in batch_as_dict(batch) else EIGHT_BITS
    try:
        with task.evaluating(), scored_at(depth):
            given = task.current_scores()
            items = [item | {_DEPTH: depth} for item in _items(batch, given)]
    except TooSmall as error:
        raise InputError(f"{_items(batch, {})[0]['name']}: {error} Remove it, or lower test.border.") from None
    own_keys = [key for key, value in given.items() if task.test_batch_size == 1 or _is_for_each(value)]
    own_scores = [{key: item[key] for key in own_keys} for item in items]
    if isinstance(H := batch.get("H"), Tensor) and H.ndim == 4:
        for item, target in zip(items, H):
            item[_BLANK] = bool((target == target[:, :1, :1]).all())
    visuals = {}
    if shown or (finite_only and len(items) == 1):
        with task.evaluating():
            visuals = task.current_visuals() or {}
    if finite_only:
        E = getattr(task, "E", None)
        outputs = list(E) if isinstance(E, Tensor) and E.shape[:1] == (len(items),) else [None] * len(items)
        for position, (item, output) in enumerate(zip(items, outputs)):
            # Neither says it alone: a network may mask with infinity, and a metric be undefined for a sample.
            scores = [value for name, value in item.items() if not is_perfect(name, value)] if spoilt else None
            if not is_finite([output, None if position else visuals.get("E"), scores]):
                item[_FAILED] = True
    if shown and isinstance(task, ShowsClips):
        frames = {name: frame.nan_to_num().permute(1, 2, 0).numpy() for name, frame in task.frames_to_save().items()}
        to_save = {name: depth.from_unit(frame) for name, frame in frames.items()}
        return items, own_scores, {**_in_motion(visuals), _FRAMES: to_save}
    pictures = as_pictures(visuals) if shown else {}
    if "E" in pictures:
        pictures[_RESULT] = _at_full_depth(visuals, pictures["E"], depth)
    return items, own_scores, pictures


def _in_motion(visuals: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """The middle frames of the clips that are as long as `E`. A single frame is a picture."""
    length = len(visuals["E"])
    clips = {name: clip for name, clip in visuals.items() if len(clip) == length}
    numbers = range(max(length - _FRAMES_SHOWN, 0) // 2, length)[:_FRAMES_SHOWN]
    frames = [as_pictures({name: clip[number] for name, clip in clips.items()}) for number in numbers]
    return frames[0] if length == 1 else {name: np.stack([frame[name] for frame in frames]) for name in clips}


def _at_full_depth(visuals: Mapping[str, Any], shown: np.ndarray, depth: Depth) -> np.ndarray:
    """`E` with as many bands as the target has, or else the input. Any other planes are no part of an image."""
    E, like = visuals["E"], visuals.get("H", visuals.get("L"))
    has_all = isinstance(like, Tensor) and like.ndim == 3 and len(like) == len(E)
    values = E[: len(E) if has_all else min(len(E), shown.shape[2])].detach().float().nan_to_num().cpu()
    limits = depth.limits(like.detach().float().cpu().numpy()) if isinstance(like, Tensor) else (0, 1)
    return depth.from_unit(values.permute(1, 2, 0).numpy(), limits) if has_all or depth != EIGHT_BITS else shown


def stills(visuals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With its middle frame in place of each clip."""
    return {name: shown[len(shown) // 2] if shown.ndim == 4 else shown for name, shown in visuals.items()}


def side_by_side(visuals: Mapping[str, np.ndarray], side: int | None = _PANEL_SIDE) -> np.ndarray:
    """The pictures in a row at one size, as RGB. `side` keeps that much of their middle, at full resolution."""
    visuals = stills(visuals)
    height, width = max((picture.shape[:2] for picture in visuals.values()), key=np.prod)
    top, left = (max(length - (side or length), 0) // 2 for length in (height, width))
    panels = []
    for picture in visuals.values():
        picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST).reshape(height, width, -1)
        panel = np.broadcast_to(picture, (height, width, 3))[top : height - top, left : width - left]
        panels.append(np.pad(panel, ((0, 0), (0, 4), (0, 0)), constant_values=255))
    return np.concatenate(panels, axis=1)[:, :-4]


def _items(batch: Any, scores: Mapping[str, Any]) -> list[Item]:
    """One item for each sample, from scores that hold one value for each sample or one for all."""
    batch = batch_as_dict(batch)
    names = next((batch[key] for key in _NAME_KEYS if key in batch), None)
    names = names if names is not None else [""] * len(next(iter(batch.values())))
    items: list[Item] = [{"name": Path(str(name)).name if name else ""} for name in names]
    for key, value in scores.items():
        value = value.detach().cpu() if isinstance(value, Tensor) else value
        for item, own in zip(items, value if _is_for_each(value) else [value] * len(items), strict=True):
            item[key] = (own.clone() if own.ndim else own.item()) if isinstance(own, Tensor) else own
    return items


def _is_for_each(score: Any) -> bool:
    return isinstance(score, list) or (isinstance(score, Tensor) and score.ndim > 0)


def _unique(name: str, seen: Counter[str]) -> str:
    """Files of one stem in several folders must not share a picture. A sample without a name gets its number."""
    name = name or str(seen.total())
    path = Path(name)
    seen[path.stem.lower()] += 1
    count = seen[path.stem.lower()]
    return name if count == 1 else f"{path.stem}~{count}{path.suffix}"


def as_pictures(visuals: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The tensors that are images, as h x w x C in 8 bit. Planes after the image, such as a noise map, are cut off."""
    images = {name: value for name, value in visuals.items() if isinstance(value, Tensor) and value.ndim == 3}
    bands = max((len(image) for name, image in images.items() if name != "L"), default=3)

    def shown(image: Tensor) -> Tensor:
        if bands == 2 and len(image) >= 2 and len(images.get("H", ())) == 2:  # as red and green
            return torch.cat([image[:2], torch.zeros_like(image[:1])])
        return image[: 1 if len(image) < 3 or (bands == 1 and len(image) != 3) else 3]

    return {
        name: tensor2uint(shown(image).nan_to_num()).reshape(*image.shape[1:], -1) for name, image in images.items()
    }

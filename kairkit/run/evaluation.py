"""Scoring a test set with a task's hooks, shared between the ranks with each sample counted once."""

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from kairkit.core import ranks
from kairkit.engine.transfers import batch_as_dict
from kairkit.media.arrays import tensor2uint
from kairkit.run.task import ScoredTask

Item = dict[str, Any]
PictureSink = Callable[[str, Mapping[str, np.ndarray]], None]

_NAME_KEYS = ("L_path", "H_path", "path", "name")
_PANEL_SIDE = 384


class Interrupted(Exception):
    """A stop was asked for before the test set was through."""


@dataclass
class Result:
    items: list[Item] = field(default_factory=list)
    """For each sample its `name` and scores."""
    summary: dict[str, Any] = field(default_factory=dict)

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
        return _pictures(self.summary)


def evaluate(
    task: ScoredTask,
    rounds: Iterable[Mapping[str, Any] | None],
    *,
    pictures: int | None = 0,
    sink: PictureSink = lambda name, visuals: None,
    stopping: Callable[[], bool] = bool,
) -> dict[str, Result]:
    """The results of G, and of E if there is one. `sink` gets G's first `pictures` visuals, on rank 0."""
    results = {label: Result() for label in ("G", "E") if label == "G" or hasattr(task, "netE")}
    if "E" in results:  # only rank 0's average has seen the statistics that are saved
        ranks.copy_from_main(task.netE.buffers())
    seen: Counter[str] = Counter()
    rank, world_size = ranks.get_dist_info()
    for turn, batch in enumerate(rounds):
        items, visuals = {}, {}
        for label in results:
            if batch is None:
                break
            with torch.no_grad(), task.average_in_place() if label == "E" else nullcontext():
                task.feed_data(batch)
                task.test()
                items[label] = _items(batch, task.current_scores())
                if label == "G" and (pictures is None or turn * world_size + rank < pictures):
                    visuals = _pictures(task.current_visuals() or {})
        for items, visuals, stop in ranks.all_gather((items, visuals, stopping())):  # noqa: B020
            if stop:
                raise Interrupted
            for position, item in enumerate(items.get("G", [])):
                name = _unique(item["name"] or str(len(results["G"].items)), seen)
                for label, result in results.items():
                    result.items.append({**items[label][position], "name": name})
                if position == 0 and visuals and rank == 0:
                    sink(name, visuals)
    for result in results.values():
        result.summary = task.summarize_scores(result.items)
    return results


def side_by_side(visuals: Mapping[str, np.ndarray], side: int | None = _PANEL_SIDE) -> np.ndarray:
    """The pictures in a row at one size, as RGB. `side` keeps that much of their middle, at full resolution."""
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
        for_each = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        for item, own in zip(items, value if for_each else [value] * len(items), strict=True):
            item[key] = (own.clone() if own.ndim else own.item()) if isinstance(own, Tensor) else own
    return items


def _unique(name: str, seen: Counter[str]) -> str:
    """Files of one stem in several folders must not share a picture."""
    path = Path(name)
    seen[path.stem.lower()] += 1
    count = seen[path.stem.lower()]
    return name if count == 1 else f"{path.stem}~{count}{path.suffix}"


def _pictures(visuals: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The tensors that are images, as h x w x C in 8 bit. Planes after the image, such as a noise map, are cut off."""
    images = {name: value for name, value in visuals.items() if isinstance(value, Tensor) and value.ndim == 3}
    grey = all(len(image) == 1 for name, image in images.items() if name != "L") and len(images) > 1
    kept = {name: image[: 1 if len(image) < 3 or (grey and len(image) != 3) else 3] for name, image in images.items()}
    return {name: tensor2uint(image.nan_to_num()).reshape(*image.shape[1:], -1) for name, image in kept.items()}

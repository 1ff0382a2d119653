"""Labelled clips: videos or folders of frames, listed in a CSV file or sorted into class folders."""

import logging
import random
import re
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from kairkit.core.errors import InputError, some
from kairkit.core.files import user_path
from kairkit.media.clips import FOLDER, LABEL, NAME, ClipFinder, SamplingOptions, list_clips
from kairkit.media.csv_files import Row, read_csv, read_text
from kairkit.media.drawing import stretch
from kairkit.media.patches import WHOLE
from kairkit.media.preparation import PreparationOptions, preparation_of
from kairkit.media.video import choose_frames, count_frames, frame_size, read_frames

from .dataset_base import FileDataset, FileOptions, Sample, Size, reading
from .dataset_classes import class_sizes, list_classes

_MOST_CLASSES = 100_000

logger = logging.getLogger("train")

_PREVIEW_WIDTH = 192


class ClipsOptions(FileOptions, PreparationOptions, SamplingOptions):
    dataroot: str
    """The folder of the clips. Without `labels`, it holds one folder for each class."""
    labels: str | None = None
    """A CSV file with `Video_name`, `Action_labels` and, if the clips lie in subfolders, `Video_category`."""
    classes: list[str] | None = None
    """The class names in order. By default the lines of `classes.txt` beside `labels`, or the sorted folder names."""
    flip: bool = False
    """Training: mirror half of the clips. Their features are cached too."""


class DatasetClips(FileDataset):
    """A sample names frames and holds no pixels, since a task that has their features in the cache needs none.

    `frames` counts among every `frame_step`th frame of the clip at `path`. It is padded beyond its `length`.
    """

    Options = ClipsOptions
    options: ClipsOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        trained_on = opt.get("meta") or {}
        self.sampling = SamplingOptions.read(trained_on.get("sampling")).inherited_by(opt)
        preparation = preparation_of(opt)
        if trained_on.get("preparation", preparation) != preparation:
            raise InputError(f"clips are prepared as in training: {trained_on['preparation']}. Leave these keys out.")

        classes = self._class_names(trained_on.get("classes"))
        if self.options.labels:
            self.items, classes = self._read_labels(self.options.labels, classes)
        else:
            paths, labels, classes = list_classes(self.options.dataroot, classes, lister=list_clips)
            self.items = list(zip(paths, labels or ()))
        if self.training:
            _check_classes(classes, {label for _, label in self.items})
        self.items = [self.items[item] for item in self.usable_items()]
        self.meta: dict[str, Any] = {
            "classes": classes,
            "preparation": preparation,
            "sampling": self.sampling.model_dump(),
        }
        if self.training:
            self.meta["class_sizes"] = class_sizes(self.items, classes)

    def _class_names(self, trained_on: list[str] | None) -> list[str] | None:
        """Those of the training. A set that lists others would mean something else by the same numbers."""
        listed, source = self.options.classes, "classes"
        if not listed and self.options.labels:
            file = user_path(self.options.labels).parent / "classes.txt"
            if file.is_file():
                listed, source = [line.strip() for line in read_text(file).rstrip().splitlines()], str(file)
        if listed and trained_on and trained_on not in (listed, _numbered(len(trained_on))):
            raise InputError(
                f"{source} lists {some(listed, 10)}, but the model's classes are {some(trained_on, 10)}. "
                "Give both sets the same `classes`, in the order of the labels' numbers."
            )
        return trained_on or listed

    def _read_labels(self, path: str, classes: list[str] | None) -> tuple[list[tuple[str, int]], list[str]]:
        parse = partial(_parse, ClipFinder(self.options.dataroot), classes)
        items = read_csv(path, (NAME, LABEL), parse, optional=(FOLDER,))
        return items, classes or _numbered(1 + max(label for _, label in items))

    @cached_property
    def targets(self) -> list[int]:
        return [label for _, label in self.items]

    @property
    def n_items(self) -> int:
        return len(self.items)

    def files(self, item: int) -> list[str]:
        return [self.items[item][0]]

    def decode(self, path: str) -> np.ndarray:
        """The numbers of the frames to choose from."""
        return np.arange(reading(count_frames, path, self.sampling.frame_step))

    def measure(self, path: str) -> Size:
        return reading(frame_size, path)

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        path, label = self.items[item]
        frames = choose_frames(len(images[0]), self.sampling.segments, at_random=self.training)
        return {
            "path": path,
            "frame_step": self.sampling.frame_step,
            "frames": torch.tensor(frames + [0] * (self.sampling.segments - len(frames))),
            "length": len(frames),
            "flip": self.training and self.options.flip and random.random() < 0.5,
            "label": label,
        }

    def preview(self, sample: Sample) -> Sample:
        """A sample only names its frames."""
        chosen = sample["frames"][: sample["length"]].tolist()
        with closing(read_frames(sample["path"], sample["frame_step"])) as frames:
            found = {n: frame for n, frame in enumerate(islice(frames, max(chosen) + 1)) if n in chosen}
        height, width = found[chosen[0]].shape[:2]
        size = max(1, _PREVIEW_WIDTH * height // width), _PREVIEW_WIDTH
        L = torch.stack([WHOLE.tensor(stretch(found[number], size)) for number in chosen])
        return {"L": L.flip(-1) if sample["flip"] else L, "path": sample["path"], "label": sample["label"]}


def _parse(finder: ClipFinder, classes: list[str] | None, row: Row) -> tuple[str, int]:
    text = row.cells[LABEL]
    try:
        number = float(re.sub(r",(?!\d{3}$)", ".", text))  # a spreadsheet may write 3 as 3.0 or 3,00
    except ValueError:
        number = -1
    if number < 0 or number % 1:
        raise ValueError(f'{LABEL} should be a whole number from 0, not "{text}".')
    label, count = int(number), len(classes) if classes else _MOST_CLASSES
    if label >= count:
        raise ValueError(f"{LABEL} is {label}, but the classes are 0 to {count - 1}. Mend it, or list all `classes`.")
    return finder.find(row), label


def _numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _check_classes(classes: list[str], used: set[int]) -> None:
    if len(used) < 2:
        raise InputError(f'all its clips are of one class, "{classes[min(used)]}". Check dataroot and labels.')
    if not all(classes) or len(set(classes)) < len(classes):
        raise InputError(f"each class needs a name of its own, but they are: {some(classes, 20)}. See classes.txt.")
    if unused := [name for label, name in enumerate(classes) if label not in used]:
        logger.warning(f"These classes have no training clip (labels count from 0): {some(unused)}")

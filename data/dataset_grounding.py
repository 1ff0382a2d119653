"""Images with a phrase and the box that it means: the rows of a CSV file in ZSGNet's layout, or synthetic scenes."""

import ast
import logging
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pydantic
import torch
from pydantic import Field, PositiveInt

from kairkit.core.cache import cached_array, file_key
from kairkit.core.errors import InputError
from kairkit.core.folders import IMAGE_SUFFIXES, suffix_of
from kairkit.core.seed import derive_seed
from kairkit.media.arrays import tensor2uint
from kairkit.media.csv_files import Row, read_csv
from kairkit.media.drawing import draw_boxes, stretch
from kairkit.media.imageio import upright_turn
from kairkit.media.patches import WHOLE
from kairkit.media.words import split_words

from . import scenes
from .boxes import Box, BoxFormat, fit_box, parse_box, turn_box
from .dataset_base import FileDataset, FileOptions, Sample, Size

_UNTURNED = (False, 1, 1)

logger = logging.getLogger("train")


class GroundingOptions(FileOptions):
    dataroot: str | None = None
    """The folder of the images."""
    labels: str | None = None
    """The CSV file, with the columns `img_id`, `bbox` and `query`."""
    box_format: BoxFormat = "xyxy"
    """What the four numbers of `bbox` are, in pixels. ZSGNet's files are `xyxy`, and COCO's own boxes `xywh`."""
    box_frame: Literal["upright", "stored"] | None = None
    """For photos that EXIF turns: whether boxes refer to the photo as viewers show it, or to its stored pixels. By
    default `upright`, with a notice for such photos."""
    resize_img: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """Images are stretched to this side, or height and width. By default as in training, or else 300."""
    shift: float = Field(0, ge=0, le=0.5)
    """In training, move each image by up to this share of its sides, keeping the box inside."""
    synthetic_scenes: PositiveInt | None = None
    """Without `dataroot` and `labels`, draw this many scenes of shapes. Test scenes are not among the training ones."""

    @pydantic.model_validator(mode="after")
    def _has_a_source(self) -> "GroundingOptions":
        if not self.labels and (self.dataroot or not self.synthetic_scenes):
            raise ValueError("labels: is required: the CSV file with img_id, bbox and query.")
        if self.labels and not self.dataroot:
            raise ValueError("dataroot: is required: the folder of the images that `labels` names.")
        return self


@dataclass(frozen=True)
class _Entry:
    number: int
    where: str
    path: str
    box: Box
    phrases: tuple[str, ...]


class DatasetGrounding(FileDataset):
    """A sample holds `image`, stretched; `query`; and `box` (x1, y1, x2, y2) and `size` in the original's pixels.

    Of a row with several phrases, training draws one and testing takes each. Samples with equal `image_key` have
    equal images; those that are moved or synthetic have no such key.
    """

    Options = GroundingOptions
    options: GroundingOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        trained_on = opt.get("meta") or {}
        size = self.options.resize_img or trained_on.get("resize_img") or 300
        self.size: Size = (size, size) if isinstance(size, int) else (size[0], size[1])
        self.entries: list[_Entry] = []
        self._turns: dict[str, tuple[bool, int, int]] = {}
        if self.options.labels:
            self._read_entries(self.options.labels)
        elif trained_on and not trained_on.get("synthetic"):
            raise InputError("the training set is real, but this one is synthetic. Set its dataroot and labels too.")
        else:
            logger.info(f"With no dataroot and labels, {self.options.phase} is {self.n_items:,} synthetic scenes.")
        words = {word for entry in self.entries for phrase in entry.phrases for word in split_words(phrase)}
        self.meta = {
            "vocabulary": sorted(words or scenes.WORDS),
            "resize_img": list(self.size),
            "synthetic": not self.entries,
        }

    def _read_entries(self, labels: str) -> None:
        if not os.path.isdir(str(self.options.dataroot)):
            raise InputError(f"dataroot: there is no folder {os.path.abspath(str(self.options.dataroot))}.")
        self.entries = read_csv(labels, ("img_id", "bbox", "query"), self._parse)
        if not self.training:
            self.entries = [replace(entry, phrases=(phrase,)) for entry in self.entries for phrase in entry.phrases]
        self.entries = [self.entries[item] for item in self.usable_items()]

    def _parse(self, row: Row) -> _Entry:
        name = row.cells["img_id"].replace("\\", "/")
        path = os.path.join(str(self.options.dataroot), name)
        if suffix_of(name) not in IMAGE_SUFFIXES and not os.path.isfile(path):
            path += ".jpg"  # Flickr30k's are bare numbers
        if not self.options.skip_unreadable and not os.path.isfile(path):
            raise ValueError(f'there is no image {path}. Check dataroot, or set "skip_unreadable": true.')
        box = parse_box(row.cells["bbox"], self.options.box_format)
        return _Entry(row.number, row.where, path, box, _parse_phrases(row.cells["query"]))

    @property
    def n_items(self) -> int:
        return len(self.entries) or self.options.synthetic_scenes or 0

    def files(self, item: int) -> Sequence[str]:
        return [self.entries[item].path] if self.entries else []

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        if not self.entries:
            return None
        entry = self.entries[item]
        self._upright_box(entry, sizes[0])
        if self.options.box_frame is None and self._turn(entry.path) != _UNTURNED:
            return (
                f"{entry.path} is turned by its EXIF data, and its boxes are taken to refer to the upright photo. "
                'Set box_frame to "upright" to confirm that, or to "stored" if they refer to the stored pixels.'
            )
        return None

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        if self.entries:
            entry, (original,) = self.entries[item], images
            number, name, phrase = entry.number, os.path.basename(entry.path), random.choice(entry.phrases)
            box = self._upright_box(entry, original.shape[:2])
            image = cached_array(f"stretched {self.size}|{file_key(entry.path)}", lambda: stretch(original, self.size))
        else:
            scene = scenes.make_scene(derive_seed("scene", self.options.phase, item))
            number, name, phrase, box = item, f"synthetic_{item}", scene.phrase, scene.target.box
            original = scene.draw()
            image = stretch(original, self.size)
        size = original.shape[:2]
        key = {"image_key": f"{self.size}|{self.entries[item].path}"} if self.entries else {}
        if self.training and self.options.shift:
            image, box = _shift(image, box, size, self.options.shift)
            key = {}
        return {
            "image": torch.tensor(image).permute(2, 0, 1) / 255,
            "query": phrase,
            "box": torch.tensor(box, dtype=torch.float32),
            "size": torch.tensor(size),
            "id": number,
            "name": name,
            **key,
        }

    def preview(self, sample: Sample) -> Sample:
        """The image as the network gets it, with its box."""
        (height, width), size = sample["size"].tolist(), sample["image"].shape[1:]
        box = [edge * factor for edge, factor in zip(sample["box"].tolist(), [size[1] / width, size[0] / height] * 2)]
        picture = draw_boxes(tensor2uint(sample["image"]), size, sample["query"], {"true": box})
        return {"image": WHOLE.tensor(picture), "name": sample["name"]}

    def _turn(self, path: str) -> tuple[bool, int, int]:
        if path not in self._turns:
            self._turns[path] = upright_turn(path)
        return self._turns[path]

    def _upright_box(self, entry: _Entry, size: Size) -> Box:
        box = turn_box(entry.box, self._turn(entry.path), *size) if self.options.box_frame == "stored" else entry.box
        if fitted := fit_box(box, *size):
            return fitted
        keys = "box_format" if self._turn(entry.path) == _UNTURNED else "box_format and box_frame (EXIF turns it)"
        raise InputError(
            f"{entry.where}: the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) reaches outside "
            f"{entry.path}, which is {size[1]} wide and {size[0]} high. Mend it, or check {keys}."
        )


def _parse_phrases(text: str) -> tuple[str, ...]:
    """From one phrase, or a list of them as Python writes it."""
    phrases: Any = [text]
    if re.match(r"""\[\s*(u?['"]|\]$)""", text):
        try:
            phrases = ast.literal_eval(text)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            phrases = None
        if not isinstance(phrases, list) or not all(isinstance(phrase, str) for phrase in phrases):
            raise ValueError(f"query should be a phrase, or a list such as ['a dog', 'the pet'], not {text[:80]}")
    if not phrases or not all(map(split_words, phrases)):
        raise ValueError(f"the query {text} has a phrase without words. Fill it in, or remove it.")
    return tuple(" ".join(phrase.replace("_", " ").split()) for phrase in phrases)


def _shift(image: np.ndarray, box: Box, size: Size, share: float) -> tuple[np.ndarray, Box]:
    """Move the stretched image by whole pixels, repeating its edge, and the box with it."""
    moves = []
    for axis, (start, end) in enumerate(((box[1], box[3]), (box[0], box[2]))):
        length, scale = image.shape[axis], image.shape[axis] / size[axis]
        back, forth = (int(min(room * scale, share * length)) for room in (start, size[axis] - end))
        move = random.randint(-back, forth)
        image = image.take(np.arange(length) - move, axis, mode="clip")
        moves.append(move / scale)
    down, right = moves
    return image, (box[0] + right, box[1] + down, box[2] + right, box[3] + down)

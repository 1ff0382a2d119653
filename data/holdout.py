"""Keeping test files apart from training: one folder split by its files' names, and a check for any that are shared."""

import hashlib
import logging
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kairkit.core.errors import some
from kairkit.core.seed import derive_seed
from kairkit.stream.identity import excerpt, places_of

from .dataset_base import even_spread
from .select_dataset import DATASETS

_MARKED = 32
_GOLDEN = (math.sqrt(5) - 1) / 2
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)

logger = logging.getLogger("train")


def held_out(files: Mapping[str, tuple[int, str]], share: float) -> set[str]:
    """From each file's class and name, about `share` of each class. A class of two or more is on both sides."""
    members = defaultdict(list)
    for file, (label, name) in files.items():
        members[label].append((_place(name), file))
    chosen: set[str] = set()
    for ranked in map(sorted, members.values()):
        count = min(max(sum(place < share for place, _ in ranked), 1), len(ranked) - 1)
        chosen.update(file for _, file in ranked[:count])
    return chosen


def _place(name: str) -> float:
    """In [0, 1), by a hash. Steps of the golden ratio spread numbered files evenly, which chance would not."""
    stem = os.path.splitext(unicodedata.normalize("NFC", name).replace("\\", "/"))[0]
    before, number, after = found.groups() if (found := _LAST_NUMBER.fullmatch(stem)) else (stem, "0", "")
    return (derive_seed("holdout", before, after) % 2**32 / 2**32 + int(number) * _GOLDEN) % 1


def completed_block(blocks: Mapping[str, Any], name: str) -> Any:
    """The block of this name. A test set on the training set's own files is the share that training holds out."""
    block, train = blocks[name], blocks.get("train") or {}
    if name == "train" or not all(DATASETS.built_in(b.get("dataset_type")) == "classes" for b in (block, train)):
        return block

    def taking(*keys: str) -> Any:
        return type(block)(block, **{key: train[key] for key in keys if train.get(key) and not block.get(key)})

    split = taking("label_columns", "labels", "holdout")
    return split if _places(split) == _places(train) else taking("label_columns")


def marks_of(files: Sequence[str]) -> list[list[Any]]:
    """The size and a digest of a few training files, by which a test set knows them in any folder."""
    return [[size, _digest(file)] for file in even_spread(files, _MARKED) if (size := _size(file))]


def warn_of_training_files(files: Sequence[str], marks: Sequence[Sequence[Any]]) -> None:
    sizes, digests = ({mark[part] for mark in marks} for part in (0, 1))
    if marks and (seen := [file for file in files if _size(file) in sizes and _digest(file) in digests]):
        logger.warning(
            f"This test set has files that training has seen, such as {some(seen, 2)}, so its scores are too high. To "
            "test on a share of the training folder, set datasets.train.dataroot and datasets.train.holdout too."
        )


def _size(file: str) -> int | None:
    return os.path.getsize(file) if os.path.isfile(file) else None  # a database's entry is none


def _digest(file: str) -> str:
    return hashlib.sha256(excerpt(file)).hexdigest()[:16]


def _places(block: Mapping[str, Any]) -> list[str]:
    return sorted(map(os.path.realpath, places_of(block)))

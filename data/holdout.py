"""Splitting one set of files into those for training and those held out, by their names alone."""

import logging
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from kairkit.core.errors import some
from kairkit.core.seed import derive_seed
from kairkit.stream.identity import places_of

from .select_dataset import DATASETS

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


def with_holdout(blocks: Mapping[str, Any], name: str) -> Any:
    """The block of this name. A test set on the training set's own files is the share that training holds out."""
    block, train = blocks[name], blocks.get("train") or {}
    if name == "train" or not all(DATASETS.built_in(b.get("dataset_type")) == "classes" for b in (block, train)):
        return block
    inherited = {key: train.get(key) for key in ("labels", "label_columns", "holdout") if block.get(key) is None}
    split = type(block)(block, **inherited)
    return split if train.get("holdout") and _places(split) == _places(train) else block


def warn_of_shared_files(train_set: Any, test_sets: Mapping[str, Any]) -> None:
    """For sets with classes. A restorer may well be tested on the photos that it trains on, with other noise."""
    for name, test_set in test_sets.items():
        if shared := sorted(_labelled_files(test_set) & _labelled_files(train_set)):
            logger.warning(
                f"datasets.{name} has {len(shared):,} files that training sees too, so its scores will be too high: "
                f"{some(shared, 2)}. To split one folder, set datasets.train.holdout."
            )


def _labelled_files(dataset: Any) -> set[str]:
    if not all(hasattr(dataset, name) for name in ("targets", "n_items", "files")):
        return set()
    return {os.path.abspath(path) for item in range(dataset.n_items) for path in dataset.files(item)}


def _places(block: Mapping[str, Any]) -> list[str]:
    return sorted(map(os.path.realpath, places_of(block)))

"""Noticing that a run is validated on clips that it trains on."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from kairkit.core.errors import InputError, some
from kairkit.media.arrays import to_float

from .dataset_base import even_spread
from .dataset_video import VideoDataset
from .select_dataset import DATASETS
from .video_sources import Clip

_MOST_COMPARED = 100
_THUMBNAIL = (8, 8)
_ALIKE = 0.04  # a mean difference that blur, noise or a little motion stays under, and another scene does not

logger = logging.getLogger("train")


def warn_of_shared_clips(blocks: Mapping[str, Any], test_sets: Mapping[str, Any]) -> None:
    """A name alone is no proof, as many sets number their clips from 0. So namesakes are looked at."""
    videos = {name: dataset for name, dataset in test_sets.items() if isinstance(dataset, VideoDataset)}
    if not videos or not issubclass(kind := _class_of(blocks["train"]), VideoDataset):
        return
    trained_on = {clip.name: clip for clip in kind.list_clips(kind.Options.read(blocks["train"]))}
    shared = []
    for name, dataset in videos.items():
        namesakes = even_spread([clip for clip in dataset.clips if clip.name in trained_on], _MOST_COMPARED)
        if alike := [clip.name for clip in namesakes if _look_alike(dataset, clip, trained_on[clip.name])]:
            shared.append(f"datasets.{name} ({some(alike)})")
    if shared:
        logger.warning(
            f"The training set has clips of {' and '.join(shared)}, so their scores will be too high. Leave them out "
            "of datasets.train: move them, or set its meta_info_file, or for REDS its val_partition."
        )


def _class_of(block: Mapping[str, Any]) -> type:
    kind = DATASETS.resolve(block["dataset_type"])
    return kind if isinstance(kind, type) else type(kind)  # a user's may be a function


def _look_alike(dataset: VideoDataset, tested: Clip, trained_on: Clip) -> bool:
    """By their first or their middle frames, whatever their sizes."""

    def thumbnail(clip: Clip, share: float) -> np.ndarray:
        (frame,) = dataset.decode_all([clip.frames[int(share * len(clip.frames))]])
        return to_float(cv2.resize(frame, _THUMBNAIL, interpolation=cv2.INTER_AREA))

    for share in (0.5, 0):
        with suppress(InputError):  # its own set names a frame that it needs
            if np.abs(thumbnail(tested, share) - thumbnail(trained_on, share)).mean() < _ALIKE:
                return True
    return False

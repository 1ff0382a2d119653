"""Noisy images without targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import PositiveInt

from kairkit.media.patches import View, pad_to

from .dataset_base import Sample, Size
from .dataset_l import DatasetL, LOptions
from .sources import FlipOptions


class NoisyOptions(LOptions, FlipOptions):
    unused_keys = LOptions.unused_keys - {"H_size"}

    H_size: PositiveInt = 64
    """The side of a training patch."""


class DatasetNoisy(DatasetL):
    """L is a patch of the file in training, and otherwise all of it."""

    Options = NoisyOptions
    cuts_patches = True

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        if opt.get("dataroot_H"):
            self._notice(
                f'dataroot_H ({opt["dataroot_H"]}) is not used: the dataset type "noisy" reads dataroot_L alone.'
            )

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        (height, width), side = sizes[0], self.options.H_size
        if self.training and min(height, width) < side:
            path = self.paths_L[item]
            return f"{path} is {width}x{height}, smaller than the patch of {side}, and is padded by mirroring."
        return None

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        if not self.training:
            return super().make_sample(item, images)
        view, side = View.draw(self.options.flip_modes), self.options.H_size
        return {"L": view.tensor(view.cut(pad_to(images[0], side), side)), "L_path": str(self.paths_L[item])}

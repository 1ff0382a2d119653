"""Inputs without targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import PositiveInt

from kairkit.media.patches import WHOLE

from .dataset_base import FileDataset, FileOptions, LumaOptions, Roots, Sample
from .sources import SourceOptions, list_singles


class LOptions(SourceOptions, LumaOptions):
    unused_keys = FileOptions.unused_keys | {"dataroot_H", "H_size"}

    dataroot_L: Roots
    """The folder of inputs, an LMDB database, or a list of them."""
    n_channels: PositiveInt = 3
    """Images are read as grey (1), as RGB (3), or with so many bands. Taken from the top level."""


class DatasetL(FileDataset):
    """L is the whole image, in either phase."""

    Options = LOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.n_channels = self.options.n_channels
        self.paths_L = self.all_pages(list_singles(self.options.dataroot_L, self.options, side=-1))
        self.paths_L = [self.paths_L[item] for item in self.usable_items()]

    @property
    def n_items(self) -> int:
        return len(self.paths_L)

    def files(self, item: int) -> list[str]:
        return [self.paths_L[item]]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        path = self.paths_L[item]
        return {"L": WHOLE.tensor(images[0]), "L_path": str(path), **self.depth_of(path, images[0])}

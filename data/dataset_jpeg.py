"""Removing JPEG artefacts."""

import random
from collections.abc import Mapping
from typing import Annotated, Any

import cv2
import numpy as np
import pydantic
from pydantic import PositiveInt

from kairkit.degradations.operations import jpeg_round_trip
from kairkit.media.arrays import single2uint, to_float
from kairkit.media.color import rgb2ycbcr
from kairkit.media.imageio import require_bands
from kairkit.media.patches import WHOLE, View, Window, pad_to

from .dataset_base import Sample
from .dataset_restoration import RestorationDataset, SyntheticOptions

_BLOCK = 8

Quality = Annotated[int, pydantic.Field(ge=0, le=100)]


class JPEGOptions(SyntheticOptions):
    H_size: PositiveInt = 128
    """The side of a training patch."""
    quality_factor: Quality = 40
    """The JPEG quality in training."""
    quality_factor_test: Quality = 40
    """The JPEG quality in testing. It does not follow `quality_factor`."""
    is_color: bool = False
    """Colour samples instead of grey ones. This type does not go by `n_channels`."""


class DatasetJPEG(RestorationDataset):
    """L is H after JPEG compression."""

    Options = JPEGOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.quality_factor: int = self.options.quality_factor
        self.quality_factor_test: int = self.options.quality_factor_test
        self.is_color: bool = self.options.is_color

    @property
    def read_channels(self) -> int | None:
        return 3 if self.training or self.options.is_color else None  # a grey test file is scored as it is

    def decode(self, path: str) -> np.ndarray:
        image = super().decode(path)
        require_bands(path, image.shape[2], 3)
        return image

    def depth_of(self, path: str, image: np.ndarray) -> Sample:
        return {}  # JPEG has 8 bits, and so has the target

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        # A block more than the patch is compressed, so that the patch can lie off the grid.
        side = self.patch_size + _BLOCK
        clean = view.cut(pad_to(H, side), side) if self.training else H
        clean = clean if clean.dtype == np.uint8 else single2uint(to_float(clean))
        if not self.is_color and clean.shape[2] == 3:
            full_range = self.training and random.random() < 0.5
            clean = (cv2.cvtColor(clean, cv2.COLOR_RGB2GRAY) if full_range else rgb2ycbcr(clean))[..., None]
        clean = view.turn(clean)
        compressed = jpeg_round_trip(clean, self.quality_factor if self.training else self.quality_factor_test)
        window = self._offset_patch() if self.training else WHOLE.window(clean, side)
        return {"L": WHOLE.tensor(window.cut(compressed)), "H": WHOLE.tensor(window.cut(clean))}

    def _offset_patch(self) -> Window:
        limit = 0 if random.random() < 0.5 else _BLOCK
        return Window(random.randint(0, limit), random.randint(0, limit), self.patch_size, self.patch_size)

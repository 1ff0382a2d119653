"""Pairs of images of the same size."""

from typing import Annotated

import numpy as np
import pydantic

from kairkit.media.patches import View

from .dataset_base import Roots, Sample
from .dataset_restoration import PairedOptions, RestorationDataset


class PlainOptions(PairedOptions):
    dataroot_L: Annotated[Roots, pydantic.Field(min_length=1)]
    """The folder of inputs, or a list of folders."""


class DatasetPlain(RestorationDataset):
    """L and H are both read from files."""

    Options = PlainOptions

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        assert L is not None
        window = view.window(H, self.patch_size)
        return {"L": view.tensor(window.cut(L)), "H": view.tensor(window.cut(H))}

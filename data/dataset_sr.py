"""Super-resolution, from bicubic reductions or from pairs of files."""

import numpy as np
import pydantic
from pydantic import PositiveInt

from kairkit.degradations.operations import reduce_window
from kairkit.media.patches import View

from .dataset_base import Roots, Sample
from .dataset_restoration import PairedOptions, RestorationDataset, RestorationOptions, require_multiple


class ScaledOptions(RestorationOptions):
    scale: PositiveInt = 4
    """How many times larger the clean image is than the input. Taken from the top level."""
    H_size: PositiveInt = 96
    """The side of a training patch, in pixels of the clean image. A multiple of `scale`."""

    @property
    def reduction(self) -> int:
        return self.scale

    @pydantic.model_validator(mode="after")
    def _scale_divides_patch(self) -> "ScaledOptions":
        if self.training:
            require_multiple(self.H_size, self.scale, f"the scale, {self.scale}")
        return self


class SROptions(ScaledOptions, PairedOptions):
    dataroot_L: Roots | None = None
    """The folder of inputs, or a list of folders. Without it they are made by MATLAB's bicubic resize."""


class DatasetSR(RestorationDataset):
    """L is read from its file, or is the unrounded bicubic reduction of H."""

    Options = SROptions

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        window = view.window(H, self.patch_size // self.sf, self.sf)
        small = reduce_window(H, window, self.sf) if L is None else window.cut(L)
        return {"L": view.tensor(small), "H": view.tensor(window.scaled(self.sf).cut(H))}

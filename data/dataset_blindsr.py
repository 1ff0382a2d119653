"""Super-resolution of real photos, trained on BSRGAN's random degradations."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from kairkit.degradations.bsrgan import bsrgan, bsrgan_plus, sharpen
from kairkit.media.arrays import to_float
from kairkit.media.patches import WHOLE, View, sample_rng

from .dataset_base import Sample
from .dataset_restoration import RestorationDataset, SyntheticOptions


class BlindSROptions(SyntheticOptions):
    scale: PositiveInt = 4
    """How many times larger the clean image is than the input. Taken from the top level."""
    n_channels: Literal[3] = 3
    """Must be 3: the degradations work in colour. Taken from the top level."""
    lq_patchsize: PositiveInt = 64
    """The side of the input patch, in either phase."""
    H_size: NonNegativeInt = 0
    """The side of the crop that is degraded in training. At least `lq_patchsize` times `scale`, which 0 stands for."""
    degradation_type: Literal["bsrgan", "bsrgan_plus"] = "bsrgan"
    """BSRGAN's degradation, or its mix with Real-ESRGAN's two rounds."""
    shuffle_prob: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.1
    """For `bsrgan_plus`: how often all operations run in random order."""
    use_sharp: bool = False
    """For `bsrgan_plus`: sharpen the clean image first."""

    @property
    def reduction(self) -> int:
        return self.scale

    @property
    def patch_size(self) -> int:
        return self.H_size - self.H_size % self.scale or self.lq_patchsize * self.scale

    @pydantic.model_validator(mode="after")
    def _crop_holds_patch(self) -> "BlindSROptions":
        if self.training and self.H_size and self.H_size < (least := self.lq_patchsize * self.scale):
            raise ValueError(
                f"H_size: {self.H_size} is less than lq_patchsize {self.lq_patchsize} times the scale {self.scale}. "
                f"Raise it to {least}, or lower lq_patchsize"
            )
        return self


class DatasetBlindSR(RestorationDataset):
    """L is a randomly degraded patch. A test sample is a patch too, the same for its image at every access."""

    Options = BlindSROptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.lq_patchsize: int = self.options.lq_patchsize
        self.degradation_type: str = self.options.degradation_type
        self.shuffle_prob: float = self.options.shuffle_prob
        self.use_sharp: bool = self.options.use_sharp

    @property
    def min_side(self) -> int:
        return self.patch_size if self.training else self.lq_patchsize * self.sf

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        rng = sample_rng() if self.training else np.random.default_rng(view.seed)
        clean = to_float(view.turn(view.cut(H, self.patch_size)))
        if self.degradation_type == "bsrgan":
            small = bsrgan(clean, rng, self.sf)
        else:
            clean = sharpen(clean) if self.use_sharp else clean
            small = bsrgan_plus(clean, rng, self.sf, self.shuffle_prob)
        window = View(rng.random(), rng.random()).window(small, self.lq_patchsize)
        return {"L": WHOLE.tensor(window.cut(small)), "H": WHOLE.tensor(window.scaled(self.sf).cut(clean))}

    def view_of(self, item: int) -> View:
        view = super().view_of(item)._replace(seed=item)
        if self.training and "face" in Path(self.paths_H[item]).stem:
            upright = [mode for mode in (0, 4) if mode in self.options.flip_modes]
            return view._replace(mode=random.choice(upright))
        return view

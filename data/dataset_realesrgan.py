"""Super-resolution of real photos, trained on Real-ESRGAN's random degradations."""

import dataclasses
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kairkit.core.seed import derive_seed
from kairkit.degradations.realesrgan import Degradation, KernelKind, Odds
from kairkit.degradations.sharpening import sharpen
from kairkit.media.arrays import to_float
from kairkit.media.patches import WHOLE, View, Window, sample_rng

from .dataset_base import Sample
from .dataset_restoration import RestorationDataset, SyntheticOptions, require_multiple

_KERNEL_PROB = [0.45, 0.25, 0.12, 0.03, 0.12, 0.03]
_CROP_OVER_PATCH = 400 / 256


def _rising(ends: list[float]) -> list[float]:
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"should be [least, greatest] (found {ends})")
    return ends


def _some_weight(weights: list[float]) -> list[float]:
    if not any(weights):
        raise ValueError("needs a weight above 0")
    return weights


_RISING = pydantic.AfterValidator(_rising)
Chance = Annotated[float, pydantic.Field(ge=0, le=1)]
Weights = Annotated[list[NonNegativeFloat], pydantic.AfterValidator(_some_weight)]
Span = Annotated[list[NonNegativeFloat], _RISING]
PositiveSpan = Annotated[list[PositiveFloat], _RISING]
Factors = Annotated[list[Annotated[float, pydantic.Field(gt=0, le=8)]], _RISING]
Qualities = Annotated[list[Annotated[float, pydantic.Field(ge=1, le=100)]], _RISING]


class RealESRGANOptions(SyntheticOptions):
    unused_keys = SyntheticOptions.unused_keys - {"use_rot"} | {"blur_kernel_size", "blur_kernel_size2", "queue_size"}

    scale: PositiveInt = 4
    """How many times larger the clean image is than the input. Taken from the top level."""
    n_channels: Literal[1, 3] = 3
    """Images are read as grey (1) or as RGB (3). Taken from the top level."""
    H_size: PositiveInt | None = None  # type: ignore[assignment]
    """The side of a training patch, in pixels of the clean image. By default 256, less what `scale` does not divide."""
    crop_size: PositiveInt | None = None
    """The side of the crop that is degraded, and from which the patch is then cut. By default 400 for a patch of 256,
    and in proportion for others."""
    use_hflip: bool = True
    """Flip half of the training samples left to right."""
    use_rot: bool = False
    """Flip half of them top to bottom, and transpose half."""
    gt_usm: bool = True
    """Sharpen the training targets. A test set's never are."""
    source_usm: bool | None = None
    """Make the input from the sharpened image. By default only if the target is sharpened."""
    test_seed: NonNegativeInt = 0
    """With the name of a test image, this decides its degradation."""

    blur_prob: Chance = 1
    """How often the first round blurs."""
    kernel_list: list[KernelKind] = list(get_args(KernelKind))
    """The kinds of blur."""
    kernel_prob: Weights = _KERNEL_PROB
    """A weight for each kind of blur."""
    sinc_prob: Chance = 0.1
    """How often a ringing filter takes the place of the blur."""
    blur_sigma: PositiveSpan = [0.2, 3]
    """The blur's width in pixels, from least to greatest."""
    betag_range: PositiveSpan = [0.5, 4]
    """The exponent of a `generalized` blur. It lies between 1 and one of these ends."""
    betap_range: PositiveSpan = [1, 2]
    """Likewise for a `plateau`."""
    resize_prob: Weights = [0.2, 0.7, 0.1]
    """Weights for enlarging, reducing and keeping the size."""
    resize_range: Factors = [0.15, 1.5]
    """The strongest reduction and enlargement."""
    gaussian_noise_prob: Chance = 0.5
    """How often the noise is Gaussian, and not Poisson."""
    gray_noise_prob: Chance = 0.4
    """How often all channels get the same noise."""
    noise_range: Span = [1, 30]
    """The deviation of Gaussian noise, on the 0-255 scale."""
    poisson_scale_range: Span = [0.05, 3]
    """The factor on Poisson noise."""
    jpeg_range: Qualities = [30, 95]
    """JPEG's quality."""

    second_blur_prob: Chance = 0.8
    """How often the second round blurs."""
    kernel_list2: list[KernelKind] = list(get_args(KernelKind))
    """`kernel_list` in the second round."""
    kernel_prob2: Weights = _KERNEL_PROB
    """`kernel_prob` in the second round."""
    sinc_prob2: Chance = 0.1
    """`sinc_prob` in the second round."""
    blur_sigma2: PositiveSpan = [0.2, 1.5]
    """`blur_sigma` in the second round."""
    betag_range2: PositiveSpan = [0.5, 4]
    """`betag_range` in the second round."""
    betap_range2: PositiveSpan = [1, 2]
    """`betap_range` in the second round."""
    resize_prob2: Weights = [0.3, 0.4, 0.3]
    """`resize_prob` in the second round."""
    resize_range2: Factors = [0.3, 1.2]
    """`resize_range` in the second round, as factors on the input's final size."""
    gaussian_noise_prob2: Chance = 0.5
    """`gaussian_noise_prob` in the second round."""
    gray_noise_prob2: Chance = 0.4
    """`gray_noise_prob` in the second round."""
    noise_range2: Span = [1, 25]
    """`noise_range` in the second round."""
    poisson_scale_range2: Span = [0.05, 2.5]
    """`poisson_scale_range` in the second round."""
    jpeg_range2: Qualities = [30, 95]
    """`jpeg_range` in the second round."""
    final_sinc_prob: Chance = 0.8
    """How often the result gets a ringing filter."""

    @property
    def reduction(self) -> int:
        return self.scale

    @property
    def patch_size(self) -> int:
        return self.H_size or max(256 - 256 % self.scale, self.scale)

    @property
    def crop_side(self) -> int:
        """In pixels of the input."""
        if self.crop_size:
            return self.crop_size // self.scale
        return math.ceil(self.patch_size // self.scale * _CROP_OVER_PATCH)

    def odds(self, ending: Literal["", "2"]) -> Odds:
        keys = {field.name: field.name + ending for field in dataclasses.fields(Odds)}
        keys |= {"blur_prob": "second_blur_prob"} if ending else {}
        return Odds(**{name: getattr(self, key) for name, key in keys.items()})

    @pydantic.model_validator(mode="after")
    def _keys_agree(self) -> "RealESRGANOptions":
        for ending, odds in (("", self.odds("")), ("2", self.odds("2"))):
            if len(odds.kernel_prob) != len(odds.kernel_list):
                raise ValueError(f"kernel_prob{ending}: needs one weight for each kind in kernel_list{ending}")
            if len(odds.resize_prob) != 3:
                raise ValueError(f"resize_prob{ending}: needs three weights: to enlarge, to reduce and to keep")
        if self.training:
            require_multiple(self.patch_size, self.scale, f"the scale {self.scale}")
            if self.crop_size and (self.crop_size % self.scale or self.crop_size < self.patch_size):
                raise ValueError(
                    f"crop_size: should be a multiple of the scale {self.scale}, and at least H_size {self.patch_size}"
                )
        return self


class DatasetRealESRGAN(RestorationDataset):
    """A test sample is a whole image, degraded in the same way at every access."""

    Options = RealESRGANOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self._odds = self.options.odds(""), self.options.odds("2")

    def view_of(self, item: int) -> View:
        if not self.training:
            path = self.paths_H[item]
            return WHOLE._replace(seed=derive_seed(self.options.test_seed, Path(path).stem, getattr(path, "number", 0)))
        return View.draw()._replace(mode=random.choice(self.options.flip_modes))

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        options = self.options
        rng = sample_rng() if self.training else np.random.default_rng(view.seed)
        patch = View(rng.random(), rng.random(), whole=view.whole)
        clean = to_float(view.turn(self._crop(view, H).scaled(self.sf).cut(H)))
        sharp_target = options.gt_usm and self.training
        sharp_source = sharp_target if options.source_usm is None else options.source_usm
        sharp = sharpen(clean) if sharp_target or sharp_source else clean
        degradation = Degradation.draw(*self._odds, options.final_sinc_prob, rng)
        small = degradation.apply(sharp if sharp_source else clean, self.sf, rng)
        window = patch.window(small, self.L_size)
        target = window.scaled(self.sf).cut(sharp if sharp_target else clean)
        return {"L": WHOLE.tensor(window.cut(small)), "H": WHOLE.tensor(target)}

    def _crop(self, view: View, H: np.ndarray) -> Window:
        """In pixels of the input. An image that is smaller than the crop is taken whole."""
        sides = H.shape[0] // self.sf, H.shape[1] // self.sf
        height, width = (side if view.whole else min(side, self.options.crop_side) for side in sides)
        return Window(
            int(view.down * (sides[0] - height + 1)), int(view.across * (sides[1] - width + 1)), height, width
        )

"""Blur, decimation and noise, with the kernel, the scale and the level as further inputs."""

import math
import random
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeInt, PositiveInt

from kairkit.core.seed import derive_seed
from kairkit.degradations.kernels import random_motion_kernel, random_shifted_gaussian, usrnet_test_kernel
from kairkit.degradations.operations import blur_and_decimate
from kairkit.media.arrays import augment_img
from kairkit.media.patches import WHOLE, View, sample_rng

from .dataset_base import Sample
from .dataset_restoration import RestorationDataset, SyntheticOptions, require_multiple
from .noise import add_noise


class USRNetOptions(SyntheticOptions):
    H_size: PositiveInt = 96
    """The side of a training patch, in pixels of the clean image. A multiple of each of `scales`."""
    scales: Annotated[list[PositiveInt], pydantic.Field(min_length=1)] = [1, 2, 3, 4]
    """The scales in training. Each batch takes one."""
    sigma_max: NonNegativeInt = 25
    """Noise levels in training are whole numbers below this, on the 0-255 scale."""
    sf_validation: PositiveInt = 3
    """The scale in testing."""
    kernel_path: str | None = None
    """A MATLAB file of test kernels. By default KAIR's kernels_12.mat, else the formula of its first kernel."""
    kernel_index: NonNegativeInt = 0
    """Which of that file's kernels to test with, counting from 0."""

    @property
    def reduction(self) -> int:
        return 1 if self.training else self.sf_validation

    @pydantic.model_validator(mode="after")
    def _scales_divide_patch(self) -> "USRNetOptions":
        if self.training:
            require_multiple(self.H_size, math.lcm(*self.scales), f"each of the scales {self.scales}")
        return self


class DatasetUSRNet(RestorationDataset):
    """Besides L and H, a sample has the kernel `k`, the scale `sf` and the noise level over 255, `sigma`."""

    Options = USRNetOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.scales: list[int] = self.options.scales
        self.sigma_max: int = self.options.sigma_max
        self.sf_validation: int = self.options.sf_validation
        if not self.training:
            self.kernel = usrnet_test_kernel(self.options.kernel_path, self.options.kernel_index)
        self._batch_scale = self.scales[0]
        self._accesses: int | None = 0  # None once `set_step` marks the batches

    def set_step(self, seed: int, step: int) -> None:
        self._batch_scale = self.scales[derive_seed(seed, "scale", step) % len(self.scales)]
        self._accesses = None

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        scale, kernel, level = self._draw() if self.training else (self.sf, self.kernel, 0)
        clean = augment_img(view.cut(H, self.patch_size), view.mode)
        small = WHOLE.tensor(blur_and_decimate(clean, kernel, scale))
        return {
            "L": add_noise(small, level, self.training),
            "H": WHOLE.tensor(clean),
            "k": torch.from_numpy(kernel.astype(np.float32, order="C"))[None],
            "sigma": torch.full((1, 1, 1), level / 255),
            "sf": scale,
        }

    def _draw(self) -> tuple[int, np.ndarray, int]:
        """A training sample's scale, kernel and noise level."""
        if self._accesses is not None:  # a plain DataLoader: a batch is so many accesses in a row
            if self._accesses % (self.opt.get("dataloader_batch_size") or 1) == 0:
                self._batch_scale = random.choice(self.scales)
            self._accesses += 1
        if random.random() < 0.5:
            kernel = random_motion_kernel(sample_rng())
        else:
            kernel = augment_img(random_shifted_gaussian(sample_rng()), random.randrange(8))
        return self._batch_scale, kernel, 0 if random.random() < 1 / 9 else random.randrange(self.sigma_max or 1)

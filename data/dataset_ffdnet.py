"""Gaussian denoising, with the level as a second input."""

import numpy as np
import torch
from pydantic import NonNegativeFloat

from kairkit.media.patches import View

from .dataset_base import Sample
from .dataset_restoration import SyntheticOptions
from .noise import Levels, NoisyDataset, add_noise


class FFDNetOptions(SyntheticOptions):
    sigma: Levels = [0, 75]
    """The range that each training sample's noise level is drawn from, on the 0-255 scale, or one level."""
    sigma_test: NonNegativeFloat = 25
    """The noise level in testing."""


class DatasetFFDNet(NoisyDataset):
    """L is H with Gaussian noise, and C (1 x 1 x 1) its level over 255."""

    Options = FFDNetOptions

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        clean, level = view.tensor(view.cut(H, self.patch_size)), self.noise_level()
        return {"L": add_noise(clean, level, self.training), "H": clean, "C": torch.full((1, 1, 1), level / 255)}

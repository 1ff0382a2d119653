"""Gaussian denoising, where the network is not told the level."""

import numpy as np
from pydantic import NonNegativeFloat

from kairkit.media.patches import View

from .dataset_base import Sample
from .dataset_restoration import SyntheticOptions
from .noise import Levels, NoisyDataset, add_noise


class DnCNNOptions(SyntheticOptions):
    sigma: Levels = 25
    """The noise level in training, on the 0-255 scale. A range [lowest, highest] trains a blind denoiser."""
    sigma_test: NonNegativeFloat | None = None
    """The noise level in testing. By default `sigma`, or the middle of its range."""


class DatasetDnCNN(NoisyDataset):
    """L is H with Gaussian noise."""

    Options = DnCNNOptions

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        clean = view.tensor(view.cut(H, self.patch_size))
        return {"L": add_noise(clean, self.noise_level(), self.training), "H": clean}

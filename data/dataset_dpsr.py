"""Super-resolution of noisy inputs, with the noise level as a plane of the input."""

import random

import numpy as np
from pydantic import NonNegativeFloat

from kairkit.degradations.operations import reduce_window
from kairkit.media.patches import View, with_planes

from .dataset_base import Sample
from .dataset_restoration import SyntheticOptions
from .dataset_sr import ScaledOptions
from .noise import Levels, NoisyDataset, add_noise


class DPSROptions(ScaledOptions, SyntheticOptions):
    sigma: Levels = [0, 50]
    """The range of the noise level in training, on the 0-255 scale. One sample in ten has no noise."""
    sigma_test: NonNegativeFloat = 0
    """The noise level in testing."""


class DatasetDPSR(NoisyDataset):
    """L is the bicubic reduction of H with Gaussian noise, followed by a plane of its level over 255."""

    Options = DPSROptions

    def noise_level(self) -> float:
        return 0.0 if self.training and random.random() < 0.1 else super().noise_level()

    def blur_kernel(self, view: View) -> tuple[np.ndarray | None, list[float]]:
        """The blur before the reduction, and the numbers that describe it to the network."""
        return None, []

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        window = view.window(H, self.patch_size // self.sf, self.sf)
        kernel, code = self.blur_kernel(view)
        level = self.noise_level()
        noisy = add_noise(view.tensor(reduce_window(H, window, self.sf, kernel)), level, self.training)
        return {"L": with_planes(noisy, [*code, level / 255]), "H": view.tensor(window.scaled(self.sf).cut(H))}

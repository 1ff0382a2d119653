"""Gaussian denoising, with the level as a plane of the input (FDnCNN, DRUNet)."""

import numpy as np

from kairkit.media.patches import View, with_planes

from .dataset_base import Sample
from .dataset_ffdnet import FFDNetOptions
from .noise import NoisyDataset, add_noise


class DatasetFDnCNN(NoisyDataset):
    """L is H with Gaussian noise, followed by a plane of its level over 255."""

    Options = FFDNetOptions

    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        clean, level = view.tensor(view.cut(H, self.patch_size)), self.noise_level()
        return {"L": with_planes(add_noise(clean, level, self.training), [level / 255]), "H": clean}

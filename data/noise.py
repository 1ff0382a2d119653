"""Gaussian noise, and the frame of the datasets that add it. Levels are on the 0-255 scale."""

import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat

from .dataset_restoration import RestorationDataset


def _rising(levels: Any) -> Any:
    if isinstance(levels, list) and (len(levels) != 2 or levels[0] > levels[1]):
        raise ValueError(f"should be one level or a range [lowest, highest] (found {levels})")
    return levels


Levels = Annotated[NonNegativeFloat | list[NonNegativeFloat], pydantic.AfterValidator(_rising)]
"""One noise level, or a range to draw from."""


def add_noise(image: torch.Tensor, level: float, training: bool) -> torch.Tensor:
    """The image plus white noise, unclipped: new noise in training, else the field behind KAIR's published scores."""
    if training:
        return torch.randn_like(image).mul_(level / 255).add_(image)
    channels, height, width = image.shape
    field = np.random.RandomState(0).normal(0, level / 255, (height, width, channels))
    return (image + torch.from_numpy(field).permute(2, 0, 1)).float().contiguous()


def _level_in_testing(sigma: float | Sequence[float], sigma_test: float | None) -> float:
    return float(np.mean(sigma)) if sigma_test is None else sigma_test


class NoisyDataset(RestorationDataset):
    """A dataset with the options `sigma` and `sigma_test`."""

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.sigma = self.options.sigma
        self.sigma_test = _level_in_testing(self.options.sigma, self.options.sigma_test)

    @classmethod
    def in_testing(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Whether a denoiser is told the level or not, it gets the same noise."""
        kept = super().in_testing(given)
        levels = (kept.pop(key, cls.Options.model_fields[key].default) for key in ("sigma", "sigma_test"))
        kept["sigma_test"] = _level_in_testing(*levels)
        return kept if "scale" in cls.Options.model_fields else {**kept, "dataset_type": "dncnn"}

    @property
    def sigma(self) -> float | Sequence[float]:
        return self._sigma

    @sigma.setter
    def sigma(self, levels: float | Sequence[float]) -> None:
        self._sigma = levels
        self.sigma_min, self.sigma_max = levels if isinstance(levels, Sequence) else (levels, levels)

    @property
    def meta(self) -> dict[str, Any]:
        return {"sigma": [self.sigma_min, self.sigma_max], "sigma_test": self.sigma_test}

    def noise_level(self) -> float:
        return random.uniform(self.sigma_min, self.sigma_max) if self.training else self.sigma_test

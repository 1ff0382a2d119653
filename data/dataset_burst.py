"""Several noisy shots of each scene: real ones from a folder, or a clean image with synthetic noise."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from kairkit.core.errors import InputError, some
from kairkit.core.seed import derive_seed
from kairkit.media.bursts import list_bursts, require_one_size
from kairkit.media.listing import list_images
from kairkit.media.patches import WHOLE, View, sample_rng

from .dataset_base import FileDataset, FileOptions, Roots, Sample, Size


class BurstOptions(FileOptions):
    dataroot: Roots
    """Clean images. With the noise `real`, a folder of aligned frames for each scene."""
    dataroot_H: Roots | None = None
    """With the noise `real`: a clean image for each scene, named after its folder. Needed for PSNR."""
    N: PositiveInt = 2
    """Frames in a burst. Of a longer real burst, training draws this many and testing takes the first."""
    H_size: PositiveInt = 32
    """Side of the training patches."""
    noise_type: Literal["g", "msg", "ll", "real"] = "g"
    """Gaussian; Gaussian with a level drawn for each burst; low light (photon and read noise); or the files' own."""
    sigma: NonNegativeFloat = 10
    """`g`: the noise level, on the 0-255 scale."""
    sigma_range: tuple[NonNegativeFloat, NonNegativeFloat] = (0, 50)
    """`msg`: the lowest and the highest level."""
    photons: PositiveFloat = pydantic.Field(30, le=1e12)
    """`ll`: the mean number of photons that a white pixel collects in each channel."""
    read_noise: NonNegativeFloat = 0.25
    """`ll`: the standard deviation of the sensor's own noise, in photons."""

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> "BurstOptions":
        if self.dataroot_H and self.noise_type != "real":
            raise ValueError('dataroot_H: goes with the noise_type "real". Clean images to be noised go in dataroot.')
        if self.sigma_range[0] > self.sigma_range[1]:
            raise ValueError(f"sigma_range: should be [lowest, highest] (found {list(self.sigma_range)})")
        return self


def _gaussian(frames: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    return frames + rng.standard_normal(frames.shape, np.float32) * (sigma / 255)


def _low_light(frames: np.ndarray, options: BurstOptions, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(rng.poisson(frames * options.photons), options.read_noise) / options.photons


# Nothing is clipped: a noisy target teaches the clean image only if its noise has the mean zero.
_NOISES: dict[str, Callable[[np.ndarray, BurstOptions, np.random.Generator], np.ndarray]] = {
    "g": lambda frames, options, rng: _gaussian(frames, options.sigma, rng),
    "msg": lambda frames, options, rng: _gaussian(frames, rng.uniform(*options.sigma_range), rng),
    "ll": _low_light,
}


class DatasetBurst(FileDataset):
    """A sample has the frames `L`, N x 3 x h x w, and the clean image `H` if there is one. Test noise is fixed."""

    Options = BurstOptions
    options: BurstOptions
    cuts_patches = True

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.real = self.options.noise_type == "real"
        self.scenes = self._real_scenes() if self.real else [[path] for path in self.list_pages(self.options.dataroot)]
        self.scenes = [self.scenes[item] for item in self.usable_items()]
        self.meta = {"frames": self.options.N}

    @property
    def n_items(self) -> int:
        return len(self.scenes)

    def files(self, item: int) -> Sequence[str]:
        """The frames, then the clean image."""
        return self.scenes[item]

    def inspect(self, item: int, sizes: list[Size]) -> None:
        require_one_size(self.files(item), sizes)
        if self.training and min(sizes[0]) < self.options.H_size:
            # Mirroring would repeat real noise, which the network could then tell from its neighbours.
            raise InputError(
                f"{self.files(item)[0]} measures {sizes[0][1]} x {sizes[0][0]} pixels, too few for a patch of "
                f"{self.options.H_size}. Lower H_size."
            )

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        options, first = self.options, self.files(item)[0]
        view = View.draw() if self.training else WHOLE

        def patch(image: np.ndarray) -> torch.Tensor:
            return view.tensor(view.cut(image, options.H_size))

        if self.real:
            sample = self.depth_of(self.files(item)[-1], images[-1])
            sample |= {"H": patch(images.pop())} if options.dataroot_H else {}
            frames = random.sample(images, options.N) if self.training else images[: options.N]
            return {"L": torch.stack([patch(frame) for frame in frames]), **sample, "path": str(Path(first).parent)}
        H = patch(images[0])
        rng = sample_rng() if self.training else np.random.default_rng(derive_seed("burst", item))
        L = _NOISES[options.noise_type](np.broadcast_to(H.numpy(), (options.N, *H.shape)), options, rng)
        sample = {"L": torch.from_numpy(np.ascontiguousarray(L, np.float32)), "H": H, "path": str(first)}
        return sample | self.depth_of(first, images[0])

    def _real_scenes(self) -> list[list[str]]:
        options, scenes = self.options, list_bursts(self.options.dataroot)
        if short := [folder for folder, frames in scenes.items() if len(frames) < options.N]:
            raise InputError(f"There are fewer than N = {options.N} frames in {some(short, 3)}. Lower N, or add some.")
        if not options.dataroot_H:
            return list(scenes.values())
        references = list_images(options.dataroot_H)
        clean = {Path(path).stem: path for path in references}
        if len(clean) < len(references) or len({folder.name for folder in scenes}) < len(scenes):
            raise InputError("Scenes find their clean images by name, so no two of either may share one. Rename them.")
        if lacking := [folder.name for folder in scenes if folder.name not in clean]:
            raise InputError(f"dataroot_H has no image named after the scene {some(lacking, 3)}.")
        return [[*frames, clean[folder.name]] for folder, frames in scenes.items()]

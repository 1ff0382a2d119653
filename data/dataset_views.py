"""Several random views of each image, for contrastive learning."""

import random
from collections.abc import Mapping
from typing import Annotated, Any

import cv2
import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat

from kairkit.media.arrays import to_float, white_of
from kairkit.media.preparation import PreparationOptions, preparation_of, prepare

from . import distortions
from .dataset_base import FileDataset, FileOptions, Roots, Sample
from .dataset_classes import Shares, list_classes

Chance = Annotated[float, pydantic.Field(ge=0, le=1)]
Turn = Annotated[float, pydantic.Field(ge=0, le=0.5)]

_TINY_BYTES = 16_384  # the shared cache passes these over, yet decoding one costs more than its views
_TINY_IMAGES = 60_000


class ViewsOptions(FileOptions, PreparationOptions):
    dataroot: Roots
    """A folder of images, or several. Training ignores class folders; a test set needs them for `knn_top1`."""
    views: int = pydantic.Field(2, ge=2)
    """Training: views of each image."""
    crop_area: Shares = (0.08, 1.0)
    """Training: the least and the largest share of the image that a view shows."""
    flip: bool = True
    """Training: mirror half of the views."""
    jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, Turn] = (0.4, 0.4, 0.4, 0.1)
    """Training: how far brightness, contrast, saturation and hue may change."""
    jitter_prob: Chance = 0.8
    """Training: the chance that they change."""
    grey_prob: Chance = 0.2
    """Training: the chance that a view loses its colour."""
    blur_prob: Chance = 0.5
    """Training: the chance of a Gaussian blur, with a sigma of 0.1 to 2."""


class DatasetViews(FileDataset):
    """In training `L` is V x 3 x h x w. In testing it is the image's centre, with a `label` if there are classes."""

    Options = ViewsOptions
    options: ViewsOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self._tiny: dict[str, np.ndarray] = {}
        self.paths, labels, classes = list_classes(self.options.dataroot, flat=True, lister=self.list_pages)
        self.labels = dict(zip(self.paths, labels)) if labels and len(classes) > 1 else {}  # one class always wins
        self.paths = [self.paths[item] for item in self.usable_items()]
        self.meta: dict[str, Any] = {"images": len(self.paths), "preparation": preparation_of(opt)}

    @property
    def n_items(self) -> int:
        return len(self.paths)

    def files(self, item: int) -> list[str]:
        return [self.paths[item]]

    def decode(self, path: str) -> np.ndarray:
        if (image := self._tiny.get(path)) is None:
            image = super().decode(path)
            if image.nbytes < _TINY_BYTES and len(self._tiny) < _TINY_IMAGES:
                self._tiny[path] = image
        return image

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        path = self.paths[item]
        if not self.training:
            label = {"label": self.labels[path]} if self.labels else {}
            return {"L": prepare(images[0], self.meta["preparation"]), **label, "L_path": str(path)}
        views = np.array([cv2.split(self.view(images[0])) for _ in range(self.options.views)])
        return {"L": torch.from_numpy(to_float(views)), "L_path": str(path)}

    def view(self, image: np.ndarray) -> np.ndarray:
        """One random view in 8 bits, where OpenCV is fastest."""
        options = self.options
        window = distortions.random_window(image.shape[0], image.shape[1], options.crop_area)
        view = distortions.resize(window.cut(image), options.image_size, cubic=options.interpolation == "bicubic")
        if view.dtype != np.uint8:
            view = cv2.convertScaleAbs(view.clip(0), alpha=255 / white_of(view.dtype))
        if options.flip and random.random() < 0.5:
            view = cv2.flip(view, 1)
        if random.random() < options.jitter_prob:
            view = distortions.jitter(view, *options.jitter)
        if random.random() < options.grey_prob:
            view = distortions.to_grey(view)
        if random.random() < options.blur_prob:
            view = distortions.blur(view, random.uniform(0.1, 2))
        return view

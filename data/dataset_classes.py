"""Images sorted into one folder for each class."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
from torch import Tensor

from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import patiently
from kairkit.core.folders import is_litter
from kairkit.media.listing import list_images
from kairkit.media.preparation import (
    PreparationOptions,
    centre_square,
    preparation_of,
    prepare,
    to_pixels,
    to_unit_range,
)

from .dataset_base import FileDataset, FileOptions, Roots, Sample

Share = Annotated[float, pydantic.Field(gt=0, le=1)]

logger = logging.getLogger("train")


class Listing(NamedTuple):
    paths: list[str]
    labels: list[int] | None
    """Each file's index in `classes`. None for a flat folder."""
    classes: list[str]


def list_classes(
    roots: str | Sequence[str],
    classes: Sequence[str] | None = None,
    *,
    flat: bool = False,
    lister: Callable[[str], list[str]] = list_images,
) -> Listing:
    """The files under `roots`, each labelled by the topmost folder that it lies in.

    Args:
        classes: The training set's classes, which then decide the labels. By default the sorted folder names.
        flat: Accept files outside any class folder, and then give no labels.
        lister: Lists one root.
    """
    roots = [roots] if isinstance(roots, str) else roots
    folder_of: dict[str, str | None] = {}
    for root in roots:
        for path in lister(root):
            folder, separator, _ = path[len(root) :].lstrip("/" + os.sep).partition(os.sep)
            folder_of[path] = folder if separator else None
    if not folder_of:
        raise InputError("The list of folders is empty. Name at least one.")
    if loose := [path for path, folder in folder_of.items() if folder is None]:
        if flat:
            return Listing(list(folder_of), None, [])
        raise InputError(
            f"These files have no class: {some(loose, 3)}. dataroot must hold one folder for each class, "
            "with every file inside one of them."
        )

    found = {str(folder) for folder in folder_of.values()}
    if not classes:
        classes = sorted(found)
        folders = (path for root in roots for path in map(Path, patiently(os.scandir, root)) if path.is_dir())
        if empty := sorted(str(path) for path in folders if path.name not in found and not is_litter(path.name)):
            logger.warning(f"These folders hold nothing to read, so they are no classes: {some(empty)}")
    if unknown := sorted(found - set(classes)):
        hint = did_you_mean(unknown[0], classes, f"Its classes are {some(classes, 10)}.")
        raise InputError(f"{some(roots)} has folders of classes that the model does not know: {some(unknown)}.{hint}")
    index = {name: label for label, name in enumerate(classes)}
    return Listing(list(folder_of), [index[str(folder)] for folder in folder_of.values()], list(classes))


class ClassesOptions(FileOptions, PreparationOptions):
    dataroot: Roots
    """A folder, or several, with one folder of images for each class."""
    classes: list[str] | None = None
    """The class names in the order of the network's outputs, for weights that do not hold them. By default the sorted
    names of the training set's folders."""
    crop: Literal["resized", "padded", "centre"] = "resized"
    """Training: a random part resized to `image_size`; the evaluation's crop, shifted by up to an eighth of its side
    with mirrored borders; or the evaluation's crop."""
    crop_area: tuple[Share, Share] = (0.08, 1.0)
    """Training, `resized`: the least and the largest share of the image."""
    flip: bool = True
    """Training: mirror half of the images."""
    auto_augment: Literal["trivial", "rand"] | None = None
    """Training: also apply TrivialAugment or RandAugment."""
    erase: float = pydantic.Field(0, ge=0, le=1)
    """Training: the chance that a random rectangle is blacked out."""

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> "ClassesOptions":
        if self.crop_area[0] > self.crop_area[1]:
            raise ValueError("crop_area: write the least share first.")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes: names a class twice.")
        return self


class DatasetClasses(FileDataset):
    """`L` is RGB in [0, 1], and `label` its index in `meta["classes"]`."""

    Options = ClassesOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        trained_on = (opt.get("meta") or {}).get("classes")
        if trained_on and self.options.classes not in (None, trained_on):
            raise InputError(f"classes: differ from those of the training, {some(trained_on)}. Leave this key out.")
        paths, labels, classes = list_classes(
            self.options.dataroot, trained_on or self.options.classes, lister=self.list_pages
        )
        if self.training and len(classes) < 2:
            raise InputError(f'dataroot: holds just one class, "{classes[0]}". Name the folder above the classes.')
        self.items = list(zip(paths, labels or ()))
        self.items = [self.items[item] for item in self.usable_items()]
        self.meta: dict[str, Any] = {"classes": classes, "preparation": preparation_of(opt)}
        self.augmentations = _augmentations(self.options) if self.training else []

    @staticmethod
    def meta_of(block: Mapping[str, Any]) -> dict[str, Any]:
        """A training set's `meta`, for foreign weights, which bring none. Its images need not be here."""
        options = ClassesOptions.read({**block, "dataroot": block.get("dataroot") or []}, where="datasets.train")
        roots = [options.dataroot] if isinstance(options.dataroot, str) else options.dataroot
        at_hand = roots and all(map(os.path.isdir, roots))
        classes = options.classes or (list_classes(roots).classes if at_hand else None)
        return {"preparation": preparation_of(block)} | ({"classes": classes} if classes else {})

    @property
    def n_items(self) -> int:
        return len(self.items)

    def files(self, item: int) -> list[str]:
        return [self.items[item][0]]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        path, label = self.items[item]
        L = self._augment(to_pixels(images[0])) if self.training else prepare(images[0], self.meta["preparation"])
        return {"L": L, "label": label, "L_path": str(path)}

    def _augment(self, pixels: Tensor) -> Tensor:
        if self.options.crop != "resized":
            pixels = centre_square(pixels, self.meta["preparation"])
        for augmentation in self.augmentations:
            pixels = augmentation(pixels)
        return to_unit_range(pixels)


def _augmentations(options: ClassesOptions) -> list[Callable[[Tensor], Tensor]]:
    from torchvision.transforms import v2

    size, mode = options.image_size, v2.InterpolationMode(options.interpolation)
    crops = {
        "resized": v2.RandomResizedCrop(size, options.crop_area, interpolation=mode),
        "padded": v2.RandomCrop(size, size // 8, padding_mode="reflect"),
    }
    policies = {"trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment}
    chosen = [
        crops.get(options.crop),
        v2.RandomHorizontalFlip() if options.flip else None,
        policies[options.auto_augment](interpolation=v2.InterpolationMode.BILINEAR) if options.auto_augment else None,
        v2.RandomErasing(options.erase) if options.erase else None,
    ]
    return [augmentation for augmentation in chosen if augmentation is not None]

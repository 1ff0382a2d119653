"""Images with a class each, by their folders or by a CSV file."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
from torch import Tensor

from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import patiently
from kairkit.core.folders import is_litter
from kairkit.media.imageio import file_of
from kairkit.media.listing import list_images
from kairkit.media.preparation import (
    PreparationOptions,
    centre_square,
    preparation_of,
    prepare,
    to_pixels,
    to_unit_range,
)

from .class_labels import read_labels
from .dataset_base import FileDataset, FileOptions, Roots, Sample
from .holdout import held_out, marks_of, warn_of_training_files


def _rising(shares: tuple[float, float]) -> tuple[float, float]:
    if shares[0] > shares[1]:
        raise ValueError("write the least share first.")
    return shares


Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Shares = Annotated[tuple[Share, Share], pydantic.AfterValidator(_rising)]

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
    roots = _as_list(roots)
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


def class_sizes(items: Sequence[tuple[str, int]], classes: Sequence[str]) -> list[int]:
    return np.bincount([label for _, label in items], minlength=len(classes)).tolist()


def _as_list(roots: str | Sequence[str]) -> Sequence[str]:
    return [roots] if isinstance(roots, str) else roots


class ClassesOptions(FileOptions, PreparationOptions):
    dataroot: Roots
    """A folder, or several, with one folder of images for each class. With `labels`, the folder of the images."""
    labels: str | None = None
    """A CSV file with a row for each image: its path under `dataroot`, and its class."""
    label_columns: tuple[str, str] = ("file", "class")
    """The headings of those two columns."""
    holdout: float | None = pydantic.Field(None, gt=0, lt=1)
    """The share of each class that training leaves out, and that a test set with the same `dataroot` takes. A file's
    name decides its side, so new files move no others."""
    classes: list[str] | None = None
    """The class names in the order of the network's outputs, for weights that do not hold them. By default the sorted
    names that the training set has."""
    crop: Literal["resized", "padded", "centre"] = "resized"
    """Training: a random part resized to `image_size`; the evaluation's crop, shifted by up to an eighth of its side
    with mirrored borders; or the evaluation's crop."""
    crop_area: Shares = (0.08, 1.0)
    """Training, `resized`: the least and the largest share of the image."""
    flip: bool = True
    """Training: mirror half of the images."""
    auto_augment: Literal["trivial", "rand"] | None = None
    """Training: also apply TrivialAugment or RandAugment."""
    erase: float = pydantic.Field(0, ge=0, le=1)
    """Training: the chance that a random rectangle is blacked out."""

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> "ClassesOptions":
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes: names a class twice.")
        if self.labels and not isinstance(self.dataroot, str) and self.dataroot:
            raise ValueError("labels: needs one folder as dataroot, and no list.")
        return self


class DatasetClasses(FileDataset):
    """`L` is RGB in [0, 1], `label` its index in `meta["classes"]`, and `file` its path under `dataroot`."""

    Options = ClassesOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        trained_on = (opt.get("meta") or {}).get("classes")
        if trained_on and self.options.classes not in (None, trained_on):
            raise InputError(f"classes: differ from those of the training, {some(trained_on)}. Leave this key out.")
        self.items, classes = self._list(trained_on or self.options.classes)
        self.meta: dict[str, Any] = {"classes": classes, "preparation": preparation_of(opt)}
        if share := self.options.holdout:
            self.items = self._own_side(share, set(classes))
            self.meta["holdout"] = share
        self.items = [self.items[item] for item in self.usable_items()]
        files = list(dict.fromkeys(file_of(page) for page, _ in self.items))
        if self.training:
            self.meta |= {"class_sizes": (sizes := class_sizes(self.items, classes)), "files_seen": marks_of(files)}
            logger.info(f"Classes: {some((f'{name} ({size:,})' for name, size in zip(classes, sizes)), 20)}")
        else:
            warn_of_training_files(files, (opt.get("meta") or {}).get("files_seen") or ())
        self.augmentations = _augmentations(self.options) if self.training else []

    @staticmethod
    def meta_of(block: Mapping[str, Any]) -> dict[str, Any]:
        """A training set's `meta`, for foreign weights, which bring none. Its images need not be here."""
        options = ClassesOptions.read({**block, "dataroot": block.get("dataroot") or []}, where="datasets.train")
        roots, classes = _as_list(options.dataroot), options.classes
        if not classes and roots and all(map(os.path.isdir, roots)):
            labels = options.labels
            classes = read_labels(labels, roots[0], options.label_columns)[1] if labels else list_classes(roots).classes
        return {"preparation": preparation_of(block)} | ({"classes": classes} if classes else {})

    def _list(self, classes: list[str] | None) -> tuple[list[tuple[str, int]], list[str]]:
        """Each page with its label, and the classes."""
        options = self.options
        if options.labels:
            names, classes = read_labels(options.labels, options.dataroot, options.label_columns, classes)
            index, pages = {name: label for label, name in enumerate(classes)}, self.pages_of(list(names))
            items = [(page, index[name]) for own, name in zip(pages, names.values()) for page in own]
        else:
            paths, labels, classes = list_classes(options.dataroot, classes, lister=self.list_pages)
            items = list(zip(paths, labels or ()))
        if self.training and len(classes) < 2:
            if options.labels:
                raise InputError(f'labels: has just one class, "{classes[0]}". Check the column that holds them.')
            raise InputError(f'dataroot: holds just one class, "{classes[0]}". Name the folder above the classes.')
        return items, classes

    def _own_side(self, share: float, classes: set[str]) -> list[tuple[str, int]]:
        """A class's folder is no part of a name, so that a file keeps its side when its label is corrected."""
        if share > (trained_with := (self.opt.get("meta") or {}).get("holdout") or 1):
            raise InputError(f"holdout: is {share}, but training held out {trained_with}, and has seen the others.")
        files = {}
        for page, label in self.items:
            folder, _, rest = (name := self._under_root(file_of(page))).partition("/")
            files[file_of(page)] = label, rest if folder in classes else name
        held = held_out(files, share)
        if self.training:
            logger.info(f"{len(held):,} of {len(files):,} files are held out, for a test set with the same dataroot.")
        return [item for item in self.items if (file_of(item[0]) in held) != self.training]

    def _under_root(self, path: str) -> str:
        roots = (root for root in _as_list(self.options.dataroot) if path.startswith(os.path.join(root, "")))
        return path[len(next(roots, "")) :].replace(os.sep, "/").lstrip("/")

    @cached_property
    def targets(self) -> list[int]:
        return [label for _, label in self.items]

    @property
    def n_items(self) -> int:
        return len(self.items)

    def files(self, item: int) -> list[str]:
        return [self.items[item][0]]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        path, label = self.items[item]
        L = self._augment(to_pixels(images[0])) if self.training else prepare(images[0], self.meta["preparation"])
        return {"L": L, "label": label, "L_path": str(path), "file": self._under_root(str(path))}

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

"""The frame of the restoration datasets: a clean image H, and an input L that is read or made from it."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pydantic
from pydantic import PositiveInt

from kairkit.core.errors import InputError
from kairkit.media.patches import WHOLE, View, pad_to

from .dataset_base import FileDataset, LumaOptions, Roots, Sample, Size
from .pairing import PairBy, common_size, pair_pages
from .sources import FlipOptions, SourceOptions, list_both, list_singles


class RestorationOptions(SourceOptions, FlipOptions):
    dataroot_H: Roots
    """The folder of clean images, an LMDB database, or a list of them."""
    n_channels: PositiveInt = 3
    """Images are read as grey (1), as RGB (3), or with so many bands. Taken from the top level."""
    H_size: PositiveInt = 64
    """The side of a training patch, in pixels of the clean image."""

    @property
    def patch_size(self) -> int:
        return self.H_size

    @property
    def reduction(self) -> int:
        """Clean images are cut to a multiple of this, and inputs from files are this many times smaller."""
        return 1


class SyntheticOptions(RestorationOptions):
    """For types that make their own inputs."""

    dataroot_L: Roots | None = None
    """Must be null: this type makes its own inputs."""

    @pydantic.field_validator("dataroot_L")
    @classmethod
    def _is_not_ignored(cls, roots: Roots | None) -> None:
        if roots:
            raise ValueError(
                "would be ignored, since this dataset type makes its inputs from dataroot_H. To use these images, "
                'set dataset_type to "plain" (same size) or "sr" (smaller inputs); otherwise set dataroot_L to null'
            )


class PairedOptions(RestorationOptions, LumaOptions):
    """For types that can read their inputs."""

    pair_by: PairBy = "name"
    """Match inputs to clean images by file name, or by position in the sorted folders as KAIR does."""
    filename_tmpl: str | None = None
    """An input's name without its ending, with `{}` for its clean image's: `{}x4`. Other inputs are left out."""
    trim_H: bool = False
    """Cut a clean image to what its input covers from the top left, even if it is larger than by rounding."""

    @pydantic.field_validator("filename_tmpl")
    @classmethod
    def _has_one_gap(cls, template: str) -> str:
        if not re.fullmatch(r"[^{}/\\]*\{\}[^{}/\\]*", template):
            raise ValueError(f'should be a name with {{}} in it once, such as "{{}}x4" (found "{template}")')
        return template


def require_multiple(H_size: int, multiple: int, of_what: str, key: str = "H_size") -> None:
    """For a validator: refuse a patch size that would not reduce to whole pixels."""
    if remainder := H_size % multiple:
        nearest = " or ".join(str(size) for size in (H_size - remainder, H_size - remainder + multiple) if size)
        raise ValueError(f"{key}: {H_size} is not a multiple of {of_what}. Use {nearest}")


class RestorationDataset(FileDataset):
    """A subclass defines `degrade`. The images that it gets are aligned, and in training large enough for a patch."""

    Options: ClassVar[type[RestorationOptions]] = SyntheticOptions
    cuts_patches = True

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.n_channels = self.options.n_channels
        self.sf: int = self.options.reduction
        self.patch_size: int = self.options.patch_size
        self.L_size = self.patch_size // self.sf
        self.paths_H: list[str]
        self.paths_L: list[str] | None = None
        options = self.options
        if self.training and options.use_hflip is None and not options.use_rot:
            self._notice("use_rot has no effect by itself, as in KAIR. Set use_hflip beside it.")
        if options.dataroot_L:
            pair_by: PairBy = getattr(options, "pair_by", "name")
            template = getattr(options, "filename_tmpl", None)
            files_H, files_L = list_both(options.dataroot_H, options.dataroot_L, options, pair_by, template)
            self.paths_H, self.paths_L = pair_pages(self.pages_of(files_H), self.pages_of(files_L))
        else:
            self.paths_H = self.all_pages(list_singles(options.dataroot_H, options))
        usable = self.usable_items()
        self.paths_H = [self.paths_H[item] for item in usable]
        self.paths_L = self.paths_L and [self.paths_L[item] for item in usable]

    @classmethod
    def in_testing(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Of the options that are `given`, what makes the test samples. Where that is equal, scores can be compared."""
        return {key: value for key, value in given.items() if key not in ("H_size", *FlipOptions.model_fields)}

    @abstractmethod
    def degrade(self, view: View, H: np.ndarray, L: np.ndarray | None) -> Sample:
        """The sample's tensors for this view of the whole images. L is given if `dataroot_L` is."""

    @property
    def min_side(self) -> int:
        """H is padded to this size."""
        return self.patch_size if self.training else 0

    def view_of(self, item: int) -> View:
        return View.draw(self.options.flip_modes) if self.training else WHOLE

    @property
    def n_items(self) -> int:
        return len(self.paths_H)

    def files(self, item: int) -> list[str]:
        return [self.paths_H[item], self.paths_L[item]] if self.paths_L else [self.paths_H[item]]

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        (height, width), path = sizes[0], self.paths_H[item]
        side = min(self._shared_size(item, sizes)) * self.sf
        if side == 0:
            raise InputError(f"{path} is {width}x{height}, too small to reduce by {self.sf}. Remove it.")
        if side < self.min_side:
            return f"{path} is {width}x{height}, smaller than the patch of {self.min_side}, and is padded by mirroring."
        if self.paths_L and any(high != low * self.sf for high, low in zip(*sizes)):
            rows, columns = self._shared_size(item, sizes)
            return (
                f"{path} is {width}x{height} and its input {self.paths_L[item]} is {sizes[1][1]}x{sizes[1][0]}. "
                f"They are cropped at the bottom and right, the input to {columns}x{rows}."
            )
        return None

    def make_sample(self, item: int, images: list[np.ndarray], view: View | None = None) -> Sample:
        height, width = self._shared_size(item, [image.shape[:2] for image in images])
        H = pad_to(images[0][: height * self.sf, : width * self.sf], self.min_side)
        L = pad_to(images[1][:height, :width], self.min_side // self.sf) if self.paths_L else None
        paths = self.files(item)
        sample = self.degrade(view or self.view_of(item), H, L)
        return {**sample, "L_path": str(paths[-1]), "H_path": str(paths[0]), **self.depth_of(paths[0], images[0])}

    def _shared_size(self, item: int, sizes: list[Size]) -> Size:
        """L's size, once both images are cut to whole pixels of it."""
        if self.paths_L:
            trim = getattr(self.options, "trim_H", False)
            return common_size(self.paths_H[item], sizes[0], self.paths_L[item], sizes[1], self.sf, trim)
        return sizes[0][0] // self.sf, sizes[0][1] // self.sf

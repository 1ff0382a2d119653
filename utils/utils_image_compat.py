"""Helpers that only KAIR's scripts use, which reach them through `utils_image`."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np

from utils.utils_color import bgr2ycbcr
from utils.utils_errors import InputError, import_extra
from utils.utils_files import StrPath
from utils.utils_folders import list_images
from utils.utils_imageio import read_image, write_image

__all__ = [
    "channel_convert",
    "get_timestamp",
    "imshow",
    "imssave",
    "mkdir",
    "mkdir_and_rename",
    "mkdirs",
    "patches_from_image",
    "split_imageset",
    "surf",
]

_CHANNEL_CONVERSIONS = {
    (3, "gray"): lambda img: cv2.cvtColor(img, cv2.COLOR_BGR2GRAY)[..., None],
    (3, "y"): lambda img: bgr2ycbcr(img)[..., None],
    (1, "RGB"): lambda img: cv2.cvtColor(img, cv2.COLOR_GRAY2BGR),
}


def get_timestamp() -> str:
    return datetime.now().strftime("%y%m%d-%H%M%S")


def mkdir(path: StrPath) -> None:
    os.makedirs(path, exist_ok=True)


def mkdirs(paths: StrPath | Iterable[StrPath]) -> None:
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        mkdir(path)


def mkdir_and_rename(path: StrPath) -> None:
    """Make an empty folder, moving any earlier one aside."""
    if os.path.exists(path):
        os.rename(path, f"{Path(path)}_archived_{get_timestamp()}")
    mkdir(path)


def channel_convert(in_c: int, tar_type: str, img_list: list[np.ndarray]) -> list[np.ndarray]:
    """BGR to "gray" or "y", or grey to "RGB". Any other request returns the list as it is."""
    convert = _CHANNEL_CONVERSIONS.get((in_c, tar_type))
    return [convert(img) for img in img_list] if convert else img_list


def patches_from_image(img: np.ndarray, p_size: int = 512, p_overlap: int = 64, p_max: int = 800) -> list[np.ndarray]:
    """Overlapping squares, row by row, if both sides exceed `p_max`. Otherwise the image alone."""
    if min(img.shape[:2]) <= p_max:
        return [img]
    tops, lefts = ([*range(0, side - p_size, p_size - p_overlap), max(0, side - p_size)] for side in img.shape[:2])
    return [img[top : top + p_size, left : left + p_size] for top in tops for left in lefts]


def imssave(imgs: Iterable[np.ndarray], img_path: StrPath) -> None:
    path = Path(img_path)
    for index, img in enumerate(imgs):
        write_image(path.with_name(f"{path.stem}_{index:04d}.png"), img)


def split_imageset(
    original_dataroot: StrPath,
    taget_dataroot: StrPath,
    n_channels: int = 3,
    p_size: int = 512,
    p_overlap: int = 96,
    p_max: int = 800,
) -> None:
    """Cut a folder's images into patches. Training does not need this: it crops from a cache."""
    by_stem: dict[str, str] = {}
    for path in list_images(original_dataroot):
        if (other := by_stem.setdefault(Path(path).stem, path)) != path:
            raise InputError(f"The patches of {path} would overwrite those of {other}. Rename one of them.")
    for path in by_stem.values():
        patches = patches_from_image(read_image(path, n_channels), p_size, p_overlap, p_max)
        imssave(patches, Path(taget_dataroot, Path(path).name))


def imshow(
    x: np.ndarray, title: str | None = None, cbar: bool = False, figsize: tuple[float, float] | None = None
) -> None:
    pyplot = import_extra("matplotlib.pyplot", "plot", "imshow")
    figure, axes = pyplot.subplots(figsize=figsize)
    shown = axes.imshow(np.squeeze(x), cmap="gray", interpolation="nearest")
    axes.set_title(title or "")
    if cbar:
        figure.colorbar(shown)
    pyplot.show()


def surf(Z: np.ndarray, cmap: str = "rainbow", figsize: tuple[float, float] | None = None) -> None:
    pyplot = import_extra("matplotlib.pyplot", "plot", "surf")
    _, axes = pyplot.subplots(figsize=figsize, subplot_kw={"projection": "3d"})
    rows, columns = np.indices(Z.shape[:2])
    axes.plot_surface(columns, rows, Z.reshape(rows.shape), cmap=cmap)
    pyplot.show()

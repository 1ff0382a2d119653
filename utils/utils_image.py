"""KAIR's `utils_image`: reading, writing, converting and scoring images in a script.

Arrays are h x w x C and tensors (N x) C x h x w. No function changes its argument.
"""

import os
import random
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np
import torch

from kairkit.core.errors import InputError, import_extra
from kairkit.core.files import StrPath
from kairkit.core.folders import IMAGE_SUFFIXES, suffix_of
from kairkit.core.lending import lent_names
from kairkit.media.arrays import INVERSE_MODE as INVERSE_MODE
from kairkit.media.arrays import augment_img as augment_img
from kairkit.media.arrays import augment_img_tensor as augment_img_tensor
from kairkit.media.arrays import imread_uint as imread_uint
from kairkit.media.arrays import single2tensor3 as single2tensor3
from kairkit.media.arrays import single2uint as single2uint
from kairkit.media.arrays import tensor2single as tensor2single
from kairkit.media.arrays import tensor2uint as tensor2uint
from kairkit.media.arrays import to_float as to_float
from kairkit.media.arrays import uint2tensor3 as uint2tensor3
from kairkit.media.color import bgr2ycbcr as bgr2ycbcr
from kairkit.media.color import rgb2ycbcr as rgb2ycbcr
from kairkit.media.color import ycbcr2rgb as ycbcr2rgb
from kairkit.media.imageio import read_image, write_image
from kairkit.media.listing import list_images
from kairkit.media.resize import imresize as imresize
from kairkit.media.resize import imresize_np as imresize_np
from kairkit.metrics.pictures import calculate_psnr as calculate_psnr
from kairkit.metrics.pictures import calculate_psnrb as calculate_psnrb
from kairkit.metrics.pictures import calculate_ssim as calculate_ssim

__getattr__ = lent_names(__name__)


def get_image_paths(dataroot: StrPath | Iterable[StrPath] | None) -> list[str] | None:
    return None if dataroot is None else list_images(dataroot)


def is_image_file(filename: StrPath) -> bool:
    return suffix_of(filename) in IMAGE_SUFFIXES


def read_img(path: StrPath) -> np.ndarray:
    """float32 in [0, 1], in BGR order."""
    return to_float(read_image(path, None)[..., ::-1])


def imsave(img: np.ndarray, img_path: StrPath) -> None:
    """Write RGB or grey. Types other than uint8 and uint16 are taken to be on the 0-255 scale."""
    if img.dtype not in (np.uint8, np.uint16):
        if not np.isfinite(img).all():
            raise InputError(f"Cannot write {img_path}: the image holds NaN or infinite values.")
        img = np.clip(img, 0, 255).round().astype(np.uint8)
    channels_last = img.ndim == 3 and img.shape[2] <= 4
    write_image(img_path, img if channels_last else np.atleast_2d(img.squeeze()))


imwrite = imsave


def uint2single(img: np.ndarray) -> np.ndarray:
    return np.divide(img, 255, dtype=np.float32)


def uint162single(img: np.ndarray) -> np.ndarray:
    return np.divide(img, 65535, dtype=np.float32)


def single2uint16(img: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(img, 0, 1) * np.float32(65535)).astype(np.uint16)


def single2tensor4(img: np.ndarray) -> torch.Tensor:
    return single2tensor3(img)[None]


def uint2tensor4(img: np.ndarray) -> torch.Tensor:
    return uint2tensor3(img)[None]


def tensor2single3(img: torch.Tensor) -> np.ndarray:
    return np.atleast_3d(tensor2single(img))


def todevice(x_list: Iterable[torch.Tensor], device: torch.device | str | None = None) -> list[torch.Tensor]:
    """The tensors on `device`, by default a CUDA device if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return [tensor.to(device) for tensor in x_list]


augment_img_np3 = augment_img
augment_img_tensor4 = augment_img_tensor


def augment_imgs(img_list: Iterable[np.ndarray], hflip: bool = True, rot: bool = True) -> list[np.ndarray]:
    """The same random flips and transpose for all the arrays."""
    for allowed, mode in ((hflip, 4), (rot, 2), (rot, 1)):
        if allowed and random.random() < 0.5:
            img_list = [augment_img(img, mode) for img in img_list]
    return list(img_list)


def modcrop(img_in: np.ndarray, scale: int) -> np.ndarray:
    """A copy of the largest top-left part whose sides `scale` divides."""
    h, w = img_in.shape[:2]
    return img_in[: h - h % scale, : w - w % scale].copy()


def shave(img_in: np.ndarray, border: int = 0) -> np.ndarray:
    h, w = img_in.shape[:2]
    return img_in[border : h - border, border : w - border].copy()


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

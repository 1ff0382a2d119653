"""Number formats, layouts and flips, and every other name that scripts expect of `utils_image`.

Arrays are h x w x C and tensors (N x) C x h x w. No function changes its argument.
"""

import random
from collections.abc import Iterable

import numpy as np
import torch

from utils.utils_color import bgr2ycbcr as bgr2ycbcr
from utils.utils_color import rgb2ycbcr as rgb2ycbcr
from utils.utils_color import ycbcr2rgb as ycbcr2rgb
from utils.utils_errors import InputError
from utils.utils_files import StrPath
from utils.utils_folders import IMAGE_SUFFIXES, list_images, suffix_of
from utils.utils_image_compat import *  # noqa: F403
from utils.utils_imageio import read_image, write_image
from utils.utils_metrics import calculate_psnr as calculate_psnr
from utils.utils_metrics import calculate_psnrb as calculate_psnrb
from utils.utils_metrics import calculate_ssim as calculate_ssim
from utils.utils_resize import imresize as imresize
from utils.utils_resize import imresize_np as imresize_np

# mode -> (transpose, then flip top to bottom, flip left to right)
_AUGMENTATIONS = {
    0: (False, False, False),
    1: (True, False, False),
    2: (False, True, False),
    3: (True, False, True),
    4: (False, False, True),
    5: (True, True, False),
    6: (False, True, True),
    7: (True, True, True),
}
INVERSE_MODE = (0, 1, 2, 5, 4, 3, 6, 7)


def get_image_paths(dataroot: StrPath | Iterable[StrPath] | None) -> list[str] | None:
    return None if dataroot is None else list_images(dataroot)


def is_image_file(filename: StrPath) -> bool:
    return suffix_of(filename) in IMAGE_SUFFIXES


def imread_uint(path: StrPath, n_channels: int = 3) -> np.ndarray:
    """h x w x `n_channels` in uint8, to which a 16-bit file is scaled."""
    image = read_image(path, n_channels)
    return image if image.dtype == np.uint8 else single2uint(to_float(image))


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


def to_float(array: np.ndarray) -> np.ndarray:
    """uint8 or uint16 to float32 in [0, 1]."""
    return np.divide(array, np.iinfo(array.dtype).max, dtype=np.float32)


def uint2single(img: np.ndarray) -> np.ndarray:
    return np.divide(img, 255, dtype=np.float32)


def uint162single(img: np.ndarray) -> np.ndarray:
    return np.divide(img, 65535, dtype=np.float32)


def single2uint(img: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(img, 0, 1) * np.float32(255)).astype(np.uint8)


def single2uint16(img: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(img, 0, 1) * np.float32(65535)).astype(np.uint16)


def single2tensor3(img: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(img).transpose(2, 0, 1).astype(np.float32, order="C"))


def single2tensor4(img: np.ndarray) -> torch.Tensor:
    return single2tensor3(img)[None]


def uint2tensor3(img: np.ndarray) -> torch.Tensor:
    return single2tensor3(img).div_(255)


def uint2tensor4(img: np.ndarray) -> torch.Tensor:
    return uint2tensor3(img)[None]


def tensor2single(img: torch.Tensor) -> np.ndarray:
    """h x w x C, or h x w for grey, unclipped."""
    planes = img.detach().squeeze(tuple(range(img.ndim - 2)))  # an image one pixel high keeps that axis
    return (planes.permute(1, 2, 0) if planes.ndim == 3 else planes).float().cpu().numpy().copy()


def tensor2single3(img: torch.Tensor) -> np.ndarray:
    return np.atleast_3d(tensor2single(img))


def tensor2uint(img: torch.Tensor) -> np.ndarray:
    return single2uint(tensor2single(img))


def augment_img(img: np.ndarray, mode: int = 0) -> np.ndarray:
    """One of the eight flips and quarter turns of the first two axes, as a view. `INVERSE_MODE[mode]` undoes it."""
    transpose, flip_rows, flip_columns = _AUGMENTATIONS[mode]
    return (img.swapaxes(0, 1) if transpose else img)[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]


def augment_img_tensor(img: torch.Tensor, mode: int = 0) -> torch.Tensor:
    """`augment_img` on the last two axes of a tensor."""
    transpose, *flips = _AUGMENTATIONS[mode]
    axes = [axis for axis, flip in zip((-2, -1), flips) if flip]
    return (img.transpose(-2, -1) if transpose else img).flip(axes).contiguous()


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

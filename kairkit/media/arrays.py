"""Number formats, layouts and flips. Arrays are h x w x C and tensors (N x) C x h x w; no function changes one."""

import numpy as np
import torch

from kairkit.core.files import StrPath
from kairkit.media.imageio import read_image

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


def imread_uint(path: StrPath, n_channels: int = 3) -> np.ndarray:
    """h x w x `n_channels` in uint8, to which a 16-bit file is scaled."""
    return to_uint8(read_image(path, n_channels))


def to_float(array: np.ndarray) -> np.ndarray:
    """uint8 or uint16 to float32 in [0, 1]. Floats are on that scale already."""
    return np.divide(array, white_of(array.dtype), dtype=np.float32)


def to_uint8(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.uint8 else single2uint(to_float(array))


def white_of(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def single2uint(img: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(img, 0, 1) * np.float32(255)).astype(np.uint8)


def single2tensor3(img: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(img).transpose(2, 0, 1).astype(np.float32, order="C"))


def uint2tensor3(img: np.ndarray) -> torch.Tensor:
    return single2tensor3(img).div_(255)


def tensor2single(img: torch.Tensor) -> np.ndarray:
    """h x w x C, or h x w for grey, unclipped."""
    planes = img.detach().squeeze(tuple(range(img.ndim - 2)))  # an image one pixel high keeps that axis
    return (planes.permute(1, 2, 0) if planes.ndim == 3 else planes).float().cpu().numpy().copy()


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

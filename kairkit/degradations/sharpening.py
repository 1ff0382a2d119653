"""The unsharp mask with which BSRGAN and Real-ESRGAN sharpen their targets. It spares smooth areas."""

import cv2
import numpy as np
import torch
from torch import Tensor

_TAPS, _SIGMA, _WEIGHT, _THRESHOLD = 51, 8, 0.5, 10


def sharpen(image: np.ndarray) -> np.ndarray:
    """float32 in [0, 1], h x w x C."""
    residual = image - _smoothed(image)
    mask = _smoothed((np.abs(residual) * 255 > _THRESHOLD).astype(np.float32))
    return image + mask * ((image + _WEIGHT * residual).clip(0, 1) - image)


@torch.no_grad()
def sharpen_batch(images: Tensor) -> Tensor:
    """The same for N x C x h x w, on their device."""
    down, across = (_smoothing_matrix(side, images) for side in images.shape[-2:])
    residual = images - down @ images @ across.T
    mask = down @ (residual.abs() * 255 > _THRESHOLD).to(images.dtype) @ across.T
    return images.lerp((images + _WEIGHT * residual).clamp(0, 1), mask)


def _smoothed(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (_TAPS, _TAPS), _SIGMA).reshape(image.shape)


def _smoothing_matrix(side: int, like: Tensor) -> Tensor:
    """side x side. It mirrors at the ends as often as need be, which torch's padding cannot."""
    offsets, places = torch.arange(_TAPS, device=like.device) - _TAPS // 2, torch.arange(side, device=like.device)
    period = max(2 * side - 2, 1)
    sources = (places[:, None] + offsets) % period
    reads = torch.minimum(sources, period - sources)[..., None] == places  # side x taps x side
    return (-offsets.to(like.dtype).square() / (2 * _SIGMA**2)).softmax(0) @ reads.to(like.dtype)

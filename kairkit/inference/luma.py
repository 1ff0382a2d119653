"""Photos for a model that was trained on the Y of YCbCr, by the dataset key `luma`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kairkit.inference.pictures import Restore
from kairkit.media.color import rgb2ycbcr, ycbcr2rgb


def takes_luma(opt: Mapping[str, Any]) -> bool:
    """By the weights or the training set. Without a training set, by any test set."""
    datasets = opt.get("datasets") or {}
    blocks = [datasets["train"]] if datasets.get("train") else datasets.values()
    return any((block or {}).get("luma") for block in (opt.get("meta"), *blocks))


def through_luma(restore: Restore) -> Restore:
    """From RGB to RGB: `restore` gets Y, and Cb and Cr are only resized."""

    def restore_rgb(L: torch.Tensor) -> torch.Tensor:
        planes = _as_batch(rgb2ycbcr(_as_image(L), only_y=False))
        Y = restore(planes[:, :1].contiguous()).detach().float().cpu()
        chroma = F.interpolate(planes[:, 1:], Y.shape[-2:], mode="bicubic")
        return _as_batch(ycbcr2rgb(_as_image(torch.cat([Y, chroma], 1))))

    return restore_rgb


def _as_image(batch: torch.Tensor) -> np.ndarray:
    return batch[0].permute(1, 2, 0).numpy()


def _as_batch(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)[None]

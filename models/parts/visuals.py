"""Finding the input, the result and the target among the visuals of a project built on KAIR."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NAMES = {
    "L": ("L", "LR", "LQ", "input", "noisy"),
    "E": ("E", "SR", "result", "output", "out", "pred", "restored", "denoised"),
    "H": ("H", "GT", "HR", "HQ", "target", "clean"),
}


def as_pictures(visuals: Any) -> dict[str, Any]:
    """Images as C x h x w, from a batch of one, a bare plane or an array. Other entries stay as they are."""
    return {str(name): _picture(value) for name, value in visuals.items()} if isinstance(visuals, Mapping) else {}


def _picture(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim in (2, 3) and (value.dtype == np.uint8 or value.dtype.kind == "f"):
        image = torch.from_numpy(value.astype(np.float32)) / (255 if value.dtype == np.uint8 else 1)
        value = image.permute(2, 0, 1) if image.ndim == 3 and image.shape[2] <= 4 < len(image) else image
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 4 and len(value) == 1:
        return value[0].detach().cpu()
    return (value[None] if value.ndim == 2 and min(value.shape) > 1 else value).detach().cpu()


def with_usual_names(visuals: dict[str, Any]) -> dict[str, Any]:
    """With the first pair, or else the result alone, under `L`, `E` and `H` in place of their own names."""
    first = next(iter(scored_pairs(visuals)), None) or _by_role(visuals)
    others = {name: value for name, value in visuals.items() if not any(value is shown for shown in first.values())}
    return {**first, **others}


def scored_pairs(visuals: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """`E` and `H`, with `L` if there is one. Without them one for each view, such as `EL` and `HL` of a stereo pair."""
    endings = [name[1:] for name in visuals if name.startswith("E")]
    views = [_images({role: visuals.get(role + ending) for role in _NAMES}) for ending in endings]
    pairs = [view for view in (_images({role: visuals.get(role) for role in _NAMES}), *views) if {"E", "H"} <= {*view}]
    if pairs:
        return pairs[:1] if {"E", "H"} <= visuals.keys() else pairs
    return [named] if {"E", "H"} <= {*(named := _by_role(visuals))} else []


def span_beyond_unit(target: Any) -> str | None:
    """Such as "-1 to 1", for a clean image that cannot be meant to lie in [0, 1]."""
    if not isinstance(target, Tensor) or not (target.min() < -0.25 or target.max() > 1.5):
        return None
    return f"{float(target.min()):.3g} to {float(target.max()):.3g}"


def _by_role(visuals: Mapping[str, Any]) -> dict[str, Tensor]:
    images = {name.lower(): image for name, image in _images(visuals).items()}
    found = {role: [images[name.lower()] for name in names if name.lower() in images] for role, names in _NAMES.items()}
    return {role: candidates[0] for role, candidates in found.items() if candidates}


def _images(visuals: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in visuals.items() if isinstance(value, Tensor) and value.ndim == 3}

"""From the names in `test.metrics` to scores, and which way each is better."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kairkit.config.registry import Registry
from kairkit.core.errors import InputError
from kairkit.media.color import rgb2ycbcr
from kairkit.media.depth import EIGHT_BITS, Depth
from kairkit.metrics.pictures import JPEG_BLOCK, SSIM_WINDOW, calculate_psnr, calculate_psnrb, calculate_ssim


@dataclass(frozen=True)
class PictureMetric:
    score: Callable[[np.ndarray, np.ndarray, int], float]
    """Of the estimate and the target, h x w (x C) on the 0-255 scale, and the border."""
    higher_is_better: bool | None
    on_y: bool = False
    smallest: int = 0
    """The least side, inside the border, for which it is defined."""


PSNR = PictureMetric(calculate_psnr, True)
SSIM = PictureMetric(calculate_ssim, True, smallest=SSIM_WINDOW)
PSNR_Y = PictureMetric(calculate_psnr, True, on_y=True)
SSIM_Y = PictureMetric(calculate_ssim, True, on_y=True, smallest=SSIM_WINDOW)
PSNRB = PictureMetric(calculate_psnrb, True, smallest=2 * JPEG_BLOCK)

METRICS = Registry(
    "metric", {name: f"{__name__}:{name.upper()}" for name in ("psnr", "ssim", "psnr_y", "ssim_y", "psnrb")}
)


_depths: ContextVar[Sequence[Depth]] = ContextVar("depths", default=(EIGHT_BITS,))


@contextmanager
def scored_at(*depths: Depth) -> Iterator[None]:
    """The depth of the targets, for any hook that scores within the block. Only a description takes several."""
    token = _depths.set(depths or (EIGHT_BITS,))
    try:
        yield
    finally:
        _depths.reset(token)


def scoring_depths() -> Sequence[Depth]:
    return _depths.get()


def figure_name(name: str) -> str:
    """What logs and tables call a metric: `mae` for `mine.py:mae`."""
    return name.rpartition(":")[2]


def metric_named(name: str) -> PictureMetric:
    found = METRICS.resolve(name)
    return found if isinstance(found, PictureMetric) else _users_metric(found)


def image_scores(
    E: torch.Tensor,
    H: torch.Tensor,
    *,
    border: int = 0,
    names: Iterable[str] = ("psnr", "ssim"),
    y_rounded: bool = True,
) -> dict[str, float]:
    """Score the estimate E against H, both C x h x w in [0, 1], at 8 bits or as `scored_at` says.

    Scores of Y are left out unless the images are RGB, and SSIM and PSNR-B if the images are too small for them.
    An estimate that is not finite scores NaN. MATLAB and KAIR round Y to 8 bit; SwinIR's tables do not.
    """
    finite = bool(E.isfinite().all())
    depth = scoring_depths()[0]
    images = [_to_8_bit(E), _to_8_bit(H)] if depth == EIGHT_BITS else _at_depth(E, H, depth)
    side = max(0, min(H.shape[1:]) - 2 * border)
    lumas: list[np.ndarray] = []
    scores = {}
    for name in names:
        metric = metric_named(name)
        if side < metric.smallest or (metric.on_y and len(H) != 3):
            continue
        if metric.on_y and not lumas:
            lumas = [
                rgb2ycbcr(image) if y_rounded and depth == EIGHT_BITS else 255 * rgb2ycbcr(image / 255)
                for image in images
            ]
        estimate, target = lumas if metric.on_y else images
        scores[figure_name(name)] = metric.score(estimate, target, border) if finite else math.nan
    return scores


def _to_8_bit(image: torch.Tensor) -> np.ndarray:
    return image.detach().float().clamp(0, 1).mul_(255).round_().byte().permute(1, 2, 0).cpu().numpy()


def _at_depth(E: torch.Tensor, H: torch.Tensor, depth: Depth) -> list[np.ndarray]:
    """As their files would hold them, on the scale of 0 to 255."""
    estimate, target = (image.detach().float().nan_to_num().permute(1, 2, 0).cpu().numpy() for image in (E, H))
    stored = (depth.from_unit(image, depth.limits(target)) for image in (estimate, target))
    return [(levels.astype(np.float64) - depth.black) * (255 / depth.span) for levels in stored]


@functools.lru_cache(maxsize=32)  # a class may load a network
def _users_metric(found: Any) -> PictureMetric:
    """From a class or a function of two tensors, 1 x C x h x w in [0, 1], as torch's losses and torchmetrics are."""
    function = found() if isinstance(found, type) else found
    if isinstance(function, torch.nn.Module):
        function.eval()

    def score(estimate: np.ndarray, target: np.ndarray, border: int) -> float:
        inner = (
            image[border : image.shape[0] - border, border : image.shape[1] - border] for image in (estimate, target)
        )
        value = function(
            *(torch.from_numpy(image).permute(2, 0, 1)[None].float().contiguous() / 255 for image in inner)
        )
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"test.metrics: {getattr(found, '__name__', found)} must give a single number.") from None

    return PictureMetric(score, getattr(function, "higher_is_better", None), smallest=1)

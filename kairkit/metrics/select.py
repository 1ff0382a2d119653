"""From the names in `test.metrics` to scores, and which way each is better."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from kairkit.config.registry import Registry
from kairkit.config.schema import Options
from kairkit.core.errors import InputError
from kairkit.media.color import rgb2ycbcr
from kairkit.media.depth import EIGHT_BITS, Depth
from kairkit.metrics import perceptual
from kairkit.metrics.niqe import BLOCK, calculate_niqe
from kairkit.metrics.pictures import (
    JPEG_BLOCK,
    SSIM_WINDOW,
    calculate_psnr,
    calculate_psnrb,
    calculate_ssim,
    calculate_ssim_3d,
)


class PerceptualOptions(Options):
    """What the perceptual scores are taken with."""

    lpips_net: Literal["alex", "vgg"] = "alex"
    """The backbone of `lpips`: AlexNet or VGG16. Their figures differ."""
    lpips_path: str | None = None
    """A file or an address with torchvision's weights for that backbone. By default they are downloaded."""
    dists_path: str | None = None
    """Likewise with VGG16's, for `dists`."""
    niqe_path: str | None = None
    """A `.npz` or `.mat` file with another model of pristine images for `niqe`. By default the published one."""


@dataclass(frozen=True)
class PictureMetric:
    score: Callable[..., float | None]
    """Of the estimate and the target, h x w (x C) on the 0-255 scale, and the border. None without texture."""
    higher_is_better: bool | None
    on_y: bool = False
    smallest: int = 0
    """The least side, inside the border, for which it is defined."""
    needs_target: bool = True
    """If not, `score` may get None for it."""
    is_for_photos: bool = False
    """Whether it is defined for grey and RGB alone."""
    takes_options: bool = False
    """Whether `score` also takes the `PerceptualOptions` and a device."""
    longest: int = 0
    """The least that the longer side may be."""
    needs_texture: bool = False

    def suits(self, shape: Sequence[int], border: int, has_target: bool) -> bool:
        shorter, longer = (max(0, side - 2 * border) for side in sorted(shape[1:]))
        has_bands = shape[0] == 3 or not (self.on_y or (self.is_for_photos and shape[0] != 1))
        return (
            has_bands and shorter >= self.smallest and longer >= self.longest and (has_target or not self.needs_target)
        )

    def describe_needs(self) -> str:
        needs = ["a target"] * self.needs_target + ["RGB"] * self.on_y + ["grey or RGB"] * self.is_for_photos
        size = f"at least {self.smallest} x {self.longest or self.smallest} pixels inside the border"
        size += ", with some texture" * self.needs_texture
        return ", and ".join(needs + [size] * (self.smallest > 1))


def _ms_ssim(estimate: np.ndarray, target: np.ndarray, border: int) -> float:
    return perceptual.ms_ssim(*_tensors((estimate, target), border))


def _lpips(estimate: np.ndarray, target: np.ndarray, border: int, options: PerceptualOptions, device: Any) -> float:
    return perceptual.lpips(_tensors((estimate, target), border, device), options.lpips_net, options.lpips_path)


def _dists(estimate: np.ndarray, target: np.ndarray, border: int, options: PerceptualOptions, device: Any) -> float:
    return perceptual.dists(_tensors((estimate, target), border, device), options.dists_path)


def _niqe(estimate: np.ndarray, target: None, border: int, options: PerceptualOptions, _: Any) -> float | None:
    return calculate_niqe(estimate, border, options.niqe_path)


PSNR = PictureMetric(calculate_psnr, True)
SSIM = PictureMetric(calculate_ssim, True, smallest=SSIM_WINDOW)
PSNR_Y = PictureMetric(calculate_psnr, True, on_y=True)
SSIM_Y = PictureMetric(calculate_ssim, True, on_y=True, smallest=SSIM_WINDOW)
SSIM_3D = PictureMetric(calculate_ssim_3d, True, smallest=1)
SSIM_3D_Y = replace(SSIM_3D, on_y=True)
PSNRB = PictureMetric(calculate_psnrb, True, smallest=2 * JPEG_BLOCK)
MS_SSIM = PictureMetric(_ms_ssim, True, smallest=16 * SSIM_WINDOW)
LPIPS = PictureMetric(_lpips, False, smallest=32, is_for_photos=True, takes_options=True)
DISTS = replace(LPIPS, score=_dists)
NIQE = replace(LPIPS, score=_niqe, smallest=BLOCK, longest=2 * BLOCK, needs_target=False, needs_texture=True)

_NAMES = ("psnr", "ssim", "psnr_y", "ssim_y", "ssim_3d", "ssim_3d_y", "psnrb", "ms_ssim", "lpips", "dists", "niqe")
METRICS = Registry("metric", {name: f"{__name__}:{name.upper()}" for name in _NAMES})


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
    H: torch.Tensor | None,
    *,
    border: int = 0,
    names: Iterable[str] = ("psnr", "ssim"),
    y_rounded: bool = True,
    options: PerceptualOptions | None = None,
    device: torch.device | None = None,
    borders: Mapping[str, int] | None = None,
    quantize: bool = True,
) -> dict[str, float]:
    """Score the estimate E against H, both C x h x w in [0, 1], at 8 bits or as `scored_at` says.

    A metric is left out if the images are too small for it, have other bands, or lack the target that it needs.
    An estimate that is not finite scores NaN. MATLAB and KAIR round Y to 8 bit; SwinIR's tables do not.
    `borders` has those of single metrics. Without `quantize`, nothing is rounded or clipped.
    """
    like = E if H is None else H
    shaved = {name: (borders or {}).get(figure_name(name), border) for name in names}
    metrics = {
        name: metric for name in shaved if (metric := metric_named(name)).suits(like.shape, shaved[name], H is not None)
    }
    if not metrics or not E.isfinite().all():
        return dict.fromkeys(map(figure_name, metrics), math.nan)
    depth = scoring_depths()[0]
    if quantize:
        images = [_to_8_bit(E), _to_8_bit(like)] if depth == EIGHT_BITS else _at_depth(E, like, depth)
    else:
        images = [255 * image.detach().permute(1, 2, 0).cpu().double().numpy() for image in (E, like)]
    lumas: list[np.ndarray] = []
    scores = {}
    for name, metric in metrics.items():
        if metric.on_y and not lumas:
            lumas = [
                rgb2ycbcr(image) if y_rounded and image.dtype == np.uint8 else 255 * rgb2ycbcr(image / 255)
                for image in images
            ]
        estimate, target = lumas if metric.on_y else images
        further = (options or PerceptualOptions(), device) if metric.takes_options else ()
        if (score := metric.score(estimate, None if H is None else target, shaved[name], *further)) is not None:
            scores[figure_name(name)] = score
    return scores


def _tensors(images: Iterable[np.ndarray], border: int, device: torch.device | None = None) -> list[torch.Tensor]:
    """1 x C x h x w in [0, 1], without the border."""
    inner = (image[border : image.shape[0] - border, border : image.shape[1] - border] for image in images)
    return [(torch.from_numpy(image).permute(2, 0, 1)[None].float().contiguous() / 255).to(device) for image in inner]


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

    needs_target = getattr(function, "needs_target", True)

    def score(estimate: np.ndarray, target: np.ndarray, border: int) -> float:
        value = function(*_tensors((estimate, target) if needs_target else (estimate,), border))
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"test.metrics: {getattr(found, '__name__', found)} must give a single number.") from None

    return PictureMetric(score, getattr(function, "higher_is_better", None), smallest=1, needs_target=needs_target)

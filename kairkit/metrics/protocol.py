"""Scoring pictures by the papers' protocol."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator
from torch import Tensor

from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError, some
from kairkit.media.depth import EIGHT_BITS
from kairkit.media.resize import imresize
from kairkit.metrics.select import METRICS, PerceptualOptions, figure_name, image_scores, metric_named, scoring_depths

Metric = Annotated[str, METRICS]

_CLIPPED = "clipped_target"


class TestOptions(PerceptualOptions):
    __test__ = False

    metrics: list[Metric] | None = None
    """The scores to take. By default PSNR and SSIM, of Y too for colour, and PSNR-B for `jpeg` data. Built in are
    `psnr`, `ssim`, `psnr_y`, `ssim_y`, `ssim_3d`, `ssim_3d_y`, `psnrb`, `ms_ssim`, `lpips`, `dists` and `niqe`; one
    of your own is `file.py:Name`."""
    border: NonNegativeInt | None = None
    """Pixels left out on each side. By default `scale` for super-resolution, else 0."""
    borders: dict[str, NonNegativeInt] = {}
    """Another border for single metrics, such as `{"niqe": 4}`."""
    quantize: bool = True
    """Score the output as its file would hold it. If false it is neither clipped nor rounded."""
    y_rounded: bool = True
    """Round Y to 8 bit, as MATLAB and KAIR do. SwinIR's tables do not. Deeper images' Y is never rounded."""
    x8: bool = False
    """Average the output over the eight flips and quarter turns."""
    tile: NonNegativeInt | None = None
    """Side of the tiles in input pixels. By default only what would not fit in memory is tiled; 0: nothing is."""
    tile_overlap: NonNegativeInt | None = None
    """Pixels that a tile sees beyond each of its sides. By default the network's reach."""
    pad_to: PositiveInt = 1
    """Mirror each input at the bottom and right to a multiple of this, for a network of your own that needs it."""
    sigma: NonNegativeFloat | None = None
    """With `--input`: the photos' noise level (0 to 255), for networks that are told it."""
    kernel_path: str | None = None
    """With `--input`: a MATLAB file with the photos' blur kernel, for USRNet. By default a Gaussian."""

    @field_validator("metrics")
    @classmethod
    def _have_their_own_names(cls, names: list[str]) -> list[str]:
        figures = ["name", *map(figure_name, set(names))]  # a sample's scores stand beside its name
        if twice := [figure for figure in figures if figures.count(figure) > 1]:
            raise ValueError(f'the name "{twice[0]}" is taken. Rename your metric')
        return names

    @model_validator(mode="after")
    def _borders_are_of_metrics(self) -> "TestOptions":
        if others := sorted(self.borders.keys() - set(map(figure_name, self.metrics or METRICS.entries))):
            raise ValueError(f"borders: {others[0]} is not among test.metrics")
        return self


def score_visuals(
    visuals: Mapping[str, Any], opt: Mapping[str, Any], device: torch.device | None = None
) -> dict[str, float]:
    """The scores of `E`, against `H` if there is one. Outside training also the input's PSNR: the figure to beat."""
    E, H, L = (value if isinstance(value := visuals.get(name), Tensor) and value.ndim == 3 else None for name in "EHL")
    if E is None:
        return {}
    if H is not None:
        require_same_shape(E, H)
    options = TestOptions.read(opt.get("test"), where="test")
    score = partial(
        image_scores,
        border=border_of(options, opt),
        borders=options.borders,
        y_rounded=options.y_rounded,
        quantize=options.quantize,
    )
    scores = score(E, H, names=_metrics(options, opt), options=options, device=device)
    if not opt.get("is_train") and L is not None and H is not None and len(L) >= len(H):
        L, factor = L[: len(H)], H.shape[-1] // L.shape[-1]  # without planes such as a noise map
        L = imresize(L, factor) if factor > 1 else L
        if L.shape == H.shape:
            before = score(L, H, names=("psnr", "psnr_y"))
            scores.update({f"{'bicubic' if factor > 1 else 'input'}_{name}": value for name, value in before.items()})
    return scores


def with_losses(
    visuals: Mapping[str, Any], losses: Mapping[str, Any], opt: Mapping[str, Any], device: torch.device
) -> dict[str, Any]:
    """`score_visuals`, then the losses. They come first, and so decide, if the target is no picture in [0, 1]."""
    scores: dict[str, Any] = score_visuals(visuals, opt, device)
    H = visuals.get("H")
    if scores and isinstance(H, Tensor) and H.ndim == 3 and EIGHT_BITS in scoring_depths():
        least, most = F.adaptive_avg_pool2d(H.float(), 4).aminmax()  # noise averages out
        if (least < -0.25 or most > 1.25) and (opt.get("test") or {}).get("quantize") is not False:
            scores = {**losses, **scores, _CLIPPED: f"{H.min():.3g} to {H.max():.3g}"}
    return {**scores, **losses}


def higher_is_better(figure: str, opt: Mapping[str, Any]) -> bool | None:
    """What the metric of this name says. None for any other figure."""
    names = (opt.get("test") or {}).get("metrics") or ()
    chosen = {figure_name(name): name for name in names if is_reference(str(name)) or name in METRICS.entries}
    if figure not in chosen:
        return metric_named(figure).higher_is_better if figure in METRICS.entries else None
    higher = metric_named(chosen[figure]).higher_is_better
    if higher is None and "loss" not in figure and "error" not in figure:
        raise InputError(
            f"test.metrics: {figure} decides what is best, and does not say which way is better. "
            "Give it the attribute higher_is_better, or set train.best_mode."
        )
    return higher


def notices_of_missing_scores(items: Sequence[Mapping[str, Any]], opt: Mapping[str, Any]) -> Iterator[str]:
    """Of clipped targets, and of metrics that are asked for by name. A user's task may mean others by that key."""
    if clipped := next((item for item in items if _CLIPPED in item), None):
        yield (
            f"The target of {clipped['name']} spans {clipped[_CLIPPED]}, but the scores of pictures clip to [0, 1], so "
            "they are wrong. Set test.quantize to false, or give the task its own current_scores()."
        )
    names = test.get("metrics") if isinstance(test := opt.get("test"), Mapping) else None
    for name in (name for name in (names if isinstance(names, list) else ()) if str(name) in METRICS.entries):
        if lacking := [item["name"] for item in items if name not in item]:
            yield f"{name} is left out for {some(lacking, 3)}, as it needs {metric_named(name).describe_needs()}."


def is_psnr(figure: str) -> bool:
    """Also `psnr_y`, `noisy_psnr` and the like."""
    return "psnr" in figure.lower()


def is_perfect(figure: str, value: Any) -> bool:
    """Whether this is the PSNR of two equal images."""
    return isinstance(value, float) and value == math.inf and is_psnr(figure)


def require_same_shape(E: Tensor, H: Tensor) -> None:
    """torch would broadcast one channel over three without a word."""
    if E.shape != H.shape:
        given, wanted = (" x ".join(map(str, images.shape[images.ndim > 3 :])) for images in (E, H))
        raise InputError(
            f"netG gives {given}, but the target is {wanted}. "
            "Make `scale`, `n_channels` and the dataset_type agree with netG's scale and output channels."
            + " An interpolating network needs a target of one frame, and any other one for each."
            * (E.ndim == 5)
        )


def describe_protocol(opt: Mapping[str, Any]) -> str:
    options = TestOptions.read(opt.get("test"), where="test")
    depths, channels = scoring_depths(), opt.get("n_channels") or 3
    is_rounded = options.y_rounded and options.quantize and EIGHT_BITS in depths
    y = f"RGB, and for _y {'rounded' if is_rounded else 'unrounded'} Y of YCbCr"
    bands = {1: "grey", 3: y}.get(channels, f"{channels} bands")
    levels = " or ".join(depth.describe() for depth in depths) if options.quantize else "unrounded and unclipped"
    parts = [levels, bands, f"border {border_of(options, opt)}"]
    parts += [f"border {border} for {name}" for name, border in options.borders.items()]
    parts += ["x8 self-ensemble"] * options.x8 + [f"tiles of {options.tile}"] * bool(options.tile)
    parts += [f"lpips with {options.lpips_net}"] * ("lpips" in (options.metrics or ()))
    parts += [f"niqe with {options.niqe_path}"] * bool(options.niqe_path)
    return "; ".join(parts)


def means(items: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Each number's mean over the samples that have it. An infinite PSNR counts only if there is no other."""
    columns = defaultdict(list)
    for item in items:
        for name, value in item.items():
            if isinstance(value, numbers.Real):
                columns[name].append(float(value))
    counted = {name: [v for v in values if not is_perfect(name, v)] or values for name, values in columns.items()}
    return {name: fmean(values) if all(map(math.isfinite, values)) else sum(values) for name, values in counted.items()}


def border_of(options: TestOptions, opt: Mapping[str, Any]) -> int:
    scale = opt.get("scale") or 1
    return options.border if options.border is not None else scale if scale > 1 else 0


def _metrics(options: TestOptions, opt: Mapping[str, Any]) -> list[str]:
    kinds = {str(block.get("dataset_type")).lower() for block in (opt.get("datasets") or {}).values()}
    return (
        [*options.metrics] if options.metrics else ["psnr", "ssim", "psnr_y", "ssim_y"] + ["psnrb"] * ("jpeg" in kinds)
    )

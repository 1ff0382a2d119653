"""Scoring folders of results as `main_test.py` scores a network's outputs."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from kairkit.analysis.score.files import Matched, Sample, list_alone, match
from kairkit.analysis.score.pairing import ending_in
from kairkit.analysis.score.sizes import Size, scored_size
from kairkit.core.backends import backend_of
from kairkit.core.devices import devices_of_process
from kairkit.core.errors import InputError, some
from kairkit.media.arrays import single2tensor3, to_float
from kairkit.media.depth import DataRange, Depth, Unsuited
from kairkit.media.imageio import image_size, open_image, read_image, stored_type
from kairkit.media.naming import named_files
from kairkit.metrics.pictures import TooSmall
from kairkit.metrics.protocol import describe_protocol, is_perfect, means, score_visuals
from kairkit.metrics.select import METRICS, PictureMetric, figure_name, metric_named, scored_at
from kairkit.run.evaluation import Result
from kairkit.run.report.scoreboard import Scored

Options = Mapping[str, Any]

_TWELVE_BITS = 4095

logger = logging.getLogger("train")


def match_folders(sources: Sequence[str], targets: str | None, opt: Options, suffix: str | None) -> list[Matched]:
    """Pair all folders and check the sizes, so that no fault waits for the end of the scoring."""
    chosen = _chosen_metrics(opt)
    needy = [name for name, metric in chosen.items() if metric.needs_target] if chosen else ["psnr"]
    if targets is None:
        if needy:
            raise InputError(f"{some(needy)} cannot be taken without targets. Name them, or give --metrics niqe alone.")
        return [list_alone(source, opt["n_channels"], suffix, len(sources) > 1) for source in sources]
    if not needy:
        logger.info(f"{targets} is taken for the targets, and is not scored. If it holds results, give --no_targets.")
    suffixes = _suffixes(sources, suffix)
    folders = [match(source, targets, opt["n_channels"], own, opt["scale"]) for source, own in zip(sources, suffixes)]
    for folder in folders:
        _require_sizes(folder, opt["scale"])
        for fault in folder.faults():
            logger.warning(f"{folder.source}: {fault}")
    return folders


def score_folder(folder: Matched, opt: Options) -> Scored:
    """A file that cannot be read is named and left out."""
    opt = {**opt, "n_channels": folder.n_channels}
    chosen, result, reader = _chosen_metrics(opt), Result(), _Reader(opt)
    uses_network = any(chosen.get(name) for name in ("lpips", "dists"))
    device = devices_of_process(opt["gpu_ids"], opt["device"])[0] if uses_network else torch.device("cpu")
    for sample in tqdm(folder.samples, desc="scoring", unit="image", leave=False, disable=None):
        try:
            visuals, depth = reader.read(sample)
        except Unsuited:
            raise
        except InputError as error:
            logger.error(str(error))
            result.failed.append(sample.name)
            continue
        try:
            with torch.no_grad(), backend_of(device).scoring(), scored_at(depth):
                result.items.append({**score_visuals(visuals, opt, device), "name": sample.name})
        except TooSmall as error:
            raise InputError(f"{sample.result}: {error} Remove it, or lower --border.") from None
        result.depths += [depth] * (depth not in result.depths)
    result.summary = {**means(result.items), **_lists(folder), "failed": result.failed}
    _require_scores(folder, result, chosen)
    for notice in (*reader.notices(), *result.notices(opt), *_notice_of_copies(result)):
        logger.warning(f"{folder.source}: {notice}")
    with scored_at(*result.depths):
        protocol = describe_protocol(opt)
    metrics = chosen or {name: metric_named(name) for name in result.mean if name in METRICS.entries}
    directions = {name: metric.higher_is_better for name, metric in metrics.items()}
    return Scored(folder.source, "test", result, protocol, directions, missing=folder.missing)


def require_complete(board: Sequence[Scored], remedy: str = "") -> None:
    """A mean over some of the targets is not the benchmark's."""
    lines = [
        f"{scored.source}: {len(lacking):,} of {len(lacking) + len(scored.result.items):,} images are not scored, so "
        f"the mean is not that of the whole set: {some(lacking)}."
        for scored in board
        if (lacking := scored.lacking)
    ]
    if lines:
        raise InputError("\n".join(lines) + remedy)


def _suffixes(sources: Sequence[str], suffix: str | None) -> list[str | None]:
    """Of several folders, the suffix is meant for those that have it."""
    found = [suffix if not suffix or ending_in(suffix, named_files(source)) else None for source in sources]
    return found if any(found) else [suffix] * len(sources)


def _chosen_metrics(opt: Options) -> dict[str, PictureMetric]:
    return {figure_name(name): metric_named(name) for name in opt["test"].get("metrics") or ()}


def _require_sizes(folder: Matched, scale: int) -> None:
    for _, result, target in folder.samples:
        assert target is not None
        try:
            size_E, size_H = (image_size(path, folder.n_channels) for path in (result, target))
        except InputError:  # a damaged file is named when it is read
            continue
        scored_size(result, size_E, target, size_H, scale)


def _lists(folder: Matched) -> dict[str, list[Any]]:
    pairs = [{"name": sample.name, "result": str(sample.result)} for sample in folder.samples]
    return {"missing": folder.missing, "ambiguous": folder.ambiguous, "without_target": folder.strays, "pairs": pairs}


def _require_scores(folder: Matched, result: Result, chosen: Mapping[str, PictureMetric]) -> None:
    if not result.items:
        raise InputError(f"Nothing in {folder.source} is scored, as these cannot be read: {some(result.failed)}.")
    if not result.mean:
        needs = "; ".join(f"{name} needs {metric.describe_needs()}" for name, metric in chosen.items())
        is_grey = folder.n_channels == 1 and any(metric.on_y for metric in chosen.values())
        hint = " They are grey: take psnr and ssim, or read them as RGB with --set n_channels=3" * is_grey
        raise InputError(f"No metric suits the images in {folder.source}: {needs}.{hint}")


def _notice_of_copies(result: Result) -> list[str]:
    """`Result.notices` speaks only of means that are finite."""
    perfect = [figure for figure, value in result.mean.items() if is_perfect(figure, value)]
    return [f"{perfect[0]} is infinite, as every result equals its target."] if perfect else []


class _Reader:
    """Reads a result and its target alike, and notes what it had to bear with."""

    def __init__(self, opt: Options) -> None:
        self.n_channels: int = opt["n_channels"]
        self.data_range: DataRange = opt["data_range"]
        self.scale: int = opt["scale"]
        self._noted: dict[str, list[str]] = defaultdict(list)

    def read(self, sample: Sample) -> tuple[dict[str, torch.Tensor], Depth]:
        """`E` and `H` at their common size, and the target's depth."""
        # A network's floats pass 0 and 1 a little, and are clipped as the protocol says.
        is_float = stored_type(sample.result, self.n_channels).kind == "f"
        E, depth_E = self._image(sample.result, self.data_range or (1 if is_float else None), sample.name)
        if sample.target is None:
            return {"E": _tensor(E, E.shape[:2])}, depth_E
        H, depth = self._image(sample.target, self.data_range, sample.name)
        if depth.dtype != depth_E.dtype:
            text = f"results of {depth_E.describe()} are scaled to their targets' {depth.describe()}"
            self._noted[text].append(sample.name)
        if self._bands(sample.result) == 1 and self._bands(sample.target) == 3:
            self._check_colour(sample, H if self.n_channels == 3 else read_image(sample.target, 3, self.data_range))
        size = scored_size(sample.result, E.shape[:2], sample.target, H.shape[:2], self.scale)
        return {"E": _tensor(E, size), "H": _tensor(H, size)}, depth

    def notices(self) -> list[str]:
        return [f"{text}: {some(dict.fromkeys(names), 3)}." for text, names in self._noted.items()]

    def _image(self, path: str, data_range: DataRange, name: str) -> tuple[np.ndarray, Depth]:
        pixels = read_image(path, self.n_channels, data_range)
        if pixels.dtype == np.uint16 and pixels.max() <= _TWELVE_BITS:
            self._noted[f"files of 16 bits have no value above {_TWELVE_BITS}, and may need data_range"].append(name)
        return pixels, Depth.of(stored_type(path, self.n_channels), data_range)

    def _bands(self, path: str) -> int:
        with open_image(path, self.n_channels, grey_pages=True) as image:
            return image.series[0].bands - image.series[0].has_alpha

    def _check_colour(self, sample: Sample, target: np.ndarray) -> None:
        """For a grey result whose target is saved as RGB."""
        if (target == target[..., :1]).all():
            return
        if self.n_channels != 1:
            raise Unsuited(
                f"{sample.result} is grey, but its target {sample.target} is in colour. Replace it, or score all "
                "images in grey with --set n_channels=1"
            )
        text = "the results are grey, so targets in colour are turned to grey, which is not the Y of YCbCr"
        self._noted[text].append(sample.name)


def _tensor(pixels: np.ndarray, size: Size) -> torch.Tensor:
    return single2tensor3(to_float(pixels[: size[0], : size[1]]))

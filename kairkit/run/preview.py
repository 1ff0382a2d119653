"""A sheet of a dataset's samples, as the task would get them."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from kairkit.core.errors import InputError, did_you_mean
from kairkit.core.files import atomic_write, require_replaceable, user_path
from kairkit.core.folders import suffix_of
from kairkit.media.arrays import tensor2uint
from kairkit.media.depth import SAMPLE_KEY
from kairkit.media.sheet import Cell, draw_sheet
from kairkit.stream.loaders import TestLoader, TrainLoader

MOST_SAMPLES = 256

_MOST_FRAMES = 8
_MARK = ("Software", "kairkit preview")
_PHOTO_KEYS = ("L", "H", "image")


def checked_output(opt: Mapping[str, Any], name: str, n_samples: int, output: str) -> Path:
    if name not in opt["datasets"]:
        hint = did_you_mean(name, opt["datasets"], f"There are: {', '.join(opt['datasets']) or 'none'}.")
        raise InputError(f"{opt['opt_path']}: there is no datasets.{name}.{hint}")
    if not 0 < n_samples <= MOST_SAMPLES:
        raise InputError(f"--count: should be from 1 to {MOST_SAMPLES}, not {n_samples}.")
    if suffix_of(output) != ".png":
        raise InputError(f"--output {output}: the name should end in .png.")
    return require_replaceable(user_path(output), "a preview", _is_preview)


def write_preview(opt: Mapping[str, Any], name: str, dataset: Any, n_samples: int, output: Path) -> int:
    """Of a training set, the first samples of a run with this seed, or with 0. Returns how many are shown."""
    classes = (getattr(dataset, "meta", None) or opt.get("meta") or {}).get("classes")
    shown = getattr(dataset, "preview", lambda sample: sample)
    cells = [_cell(shown(sample), classes, opt) for sample in islice(_samples(opt, name, dataset), n_samples)]
    if not all(cell.pictures for cell in cells):
        raise InputError(
            f"datasets.{name}: its samples hold no picture, as C x h x w or frames x C x h x w. Give "
            f"{type(dataset).__name__} a method preview(sample) that returns a dict with some."
        )
    (notes := PngImagePlugin.PngInfo()).add_text(*_MARK)
    with atomic_write(output, durable=False) as file:
        draw_sheet(cells).save(file, "PNG", pnginfo=notes)
    return len(cells)


def _samples(opt: Mapping[str, Any], name: str, dataset: Any) -> Iterator[Any]:
    block = opt["datasets"][name]
    if name == "train":
        return chain.from_iterable(map(TrainLoader(dataset, block, opt["train"]["manual_seed"] or 0).samples, count(1)))
    return chain.from_iterable(map(TestLoader(dataset, block).samples, range(len(dataset))))


def _cell(sample: Any, classes: list[str] | None, opt: Mapping[str, Any]) -> Cell:
    pictures: dict[str, np.ndarray] = {}
    words = []
    for key, value in _entries(sample):
        if isinstance(value, Tensor) and value.ndim in (3, 4) and (min(value.shape[-2:]) > 1 or key in _PHOTO_KEYS):
            pictures |= _pictures(key, value, opt["n_channels"])
        elif isinstance(value, str) and key != SAMPLE_KEY:
            words.append(PureWindowsPath(value).name if "path" in key else value)  # it splits at either kind of slash
        elif isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
            number, names = float(value), dict(enumerate(classes or ())) if key == "label" else {}
            words.append(str(names.get(int(number), number)) if names else f"{key} {number:.3g}")
    return Cell(pictures, ", ".join(dict.fromkeys(words)))


def _entries(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for inner, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(member, f"{key} {inner}".strip())
    elif isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        yield key, torch.from_numpy(value if value.dtype == np.uint8 else value.astype(np.float32))
    else:
        yield key, value


def _pictures(key: str, tensor: Tensor, n_channels: int) -> dict[str, np.ndarray]:
    """Planes after the image, such as a noise map, are left out. What is not on the scale of photos is stretched."""
    values = tensor.detach().float().nan_to_num() / (255 if tensor.dtype == torch.uint8 else 1)
    low, high = float(values.min()), float(values.max())
    size = "x".join(map(str, tensor.shape[:-3:-1]))
    values = values[..., : 1 if values.shape[-3] < 3 or (n_channels == 1 and values.shape[-3] > 3) else 3, :, :]
    if low < high and (values.min() < -1 or values.max() > 2 or (key not in _PHOTO_KEYS and high < 0.5)):
        values, size = (values - low) / (high - low), f"{low:.2g} to {high:.2g}"
    frames = (
        {f"{key}[{n}]": frame for n, frame in enumerate(values[:_MOST_FRAMES])} if values.ndim == 4 else {key: values}
    )
    return {f"{title}  {size}": np.atleast_3d(tensor2uint(frame)) for title, frame in frames.items()}


def _is_preview(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get(_MARK[0]) == _MARK[1]
    return False

"""Predictions as CSV files."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from kairkit.core.errors import InputError, RunError
from kairkit.core.files import require_replaceable
from kairkit.core.folders import suffix_of
from kairkit.inference.answers import Label
from kairkit.inference.finite import require_finite
from kairkit.inference.request import Request
from kairkit.media.csv_files import format_csv, write_csv
from kairkit.media.depth import DataRange
from kairkit.media.imageio import read_image
from kairkit.media.listing import list_pages
from kairkit.media.preparation import prepare

T = TypeVar("T")

logger = logging.getLogger("train")

_BATCH = 32


def label_of(logits: Tensor, classes: Sequence[str]) -> Label:
    ranked, probabilities = _ranked(logits, classes), dict[str, float]()
    for name, chance in ranked:  # two outputs may share a name, as ImageNet's cranes do
        probabilities[name] = probabilities.get(name, 0.0) + chance
    return Label(*ranked[0], probabilities)


def _ranked(logits: Tensor, classes: Sequence[str]) -> list[tuple[str, float]]:
    require_finite(logits)
    chances, labels = (column.tolist() for column in logits.softmax(0).sort(descending=True, stable=True))
    return [(classes[label], chance) for label, chance in zip(labels, chances)]


def label_images(
    classify: Callable[[Tensor], Tensor],
    request: Request,
    classes: Sequence[str],
    preparation: Mapping[str, Any],
    data_range: DataRange = None,
) -> int:
    """`label_files` for the images that `request` names, prepared as in validation."""

    def read(path: str) -> Tensor:
        return prepare(read_image(path, 3, data_range), preparation)

    return label_files(list_pages(request.input), read, lambda images: classify(torch.stack(images)), request, classes)


def label_files(
    paths: Sequence[str],
    read: Callable[[str], T],
    classify: Callable[[list[T]], Tensor],
    request: Request,
    classes: Sequence[str],
) -> int:
    """Write each file's likeliest classes, or without an output print them. Returns how many files failed.

    `classify` gives the logits of some results of `read`. A file that fails is logged and does not stop the others.
    """
    source, ranks = Path(request.input), range(1, min(len(classes), 5) + 1)
    header = ["file", *(f"{name}_{rank}" if rank > 1 else name for rank in ranks for name in ("class", "probability"))]
    target = None if request.output is None else _predictions_file(Path(request.output))
    rows = []
    for start in tqdm(range(0, len(paths), _BATCH), desc="Labelling", unit="batch", disable=None):
        files, inputs = [], []
        for path in paths[start : start + _BATCH]:
            try:
                inputs.append(read(path))
                files.append(Path(path))
            except InputError as error:
                logger.error(error)
        for file, logits in zip(files, classify(inputs) if inputs else ()):
            try:
                likeliest = _ranked(logits, classes)[: len(ranks)]
            except RunError as error:
                logger.error(f"No class for {file}. {error}")
                continue
            cells = (cell for name, chance in likeliest for cell in (name, round(chance, 6)))
            rows.append([file.relative_to(source).as_posix() if source in file.parents else file.name, *cells])
    if target is None:
        print(format_csv(header, rows).replace("\r\n", "\n"), end="")
    elif rows:
        write_csv(target, header, rows)
        logger.info(f"The classes of {len(rows):,} of {len(paths):,} files are in {target}")
    return len(paths) - len(rows)


def _predictions_file(output: Path) -> Path:
    """`output` itself if it ends in .csv, else a file in that folder. Only earlier predictions are ever replaced."""
    target = output if suffix_of(output) == ".csv" and not output.is_dir() else output / "predictions.csv"
    return require_replaceable(
        target, "predictions", lambda file: file.read_bytes().startswith(b"file,class,probability")
    )

"""An encoder's features: judging them by their nearest neighbours, and writing them to a file."""

import logging
import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from utils.utils_errors import InputError
from utils.utils_files import atomic_write
from utils.utils_folders import list_images
from utils.utils_imageio import read_image
from utils.utils_restore import noting_failure
from utils.utils_task import Request
from utils.utils_transforms import prepare

logger = logging.getLogger("train")

_QUERIES_AT_ONCE = 1024
_IMAGES_AT_ONCE = 64


def knn_accuracy(features: Tensor, labels: Tensor, k: int, temperature: float) -> float:
    """The share of N x D features, in percent, that the `k` nearest of the others vote into the right class.

    A vote weighs exp(cosine / `temperature`). NaN if there are no others, or a feature is not finite.
    """
    if len(features) < 2 or not features.isfinite().all():
        return math.nan
    features, correct = F.normalize(features.float(), dim=1), 0
    for start in range(0, len(features), _QUERIES_AT_ONCE):
        cosines = features[start : start + _QUERIES_AT_ONCE] @ features.T
        cosines.diagonal(start).fill_(-math.inf)  # an image is no neighbour of itself
        nearest = cosines.topk(min(k, len(features) - 1))
        weights = (nearest.values / temperature).softmax(1).cpu()  # a GPU would add the votes in any order
        votes = weights.new_zeros(len(weights), int(labels.max()) + 1)
        votes.scatter_add_(1, labels[nearest.indices.cpu()], weights)
        correct += int((votes.argmax(1) == labels[start : start + _QUERIES_AT_ONCE]).sum())
    return 100 * correct / len(features)


def write_features(encode: Callable[[Tensor], Tensor], request: Request, preparation: Mapping[str, Any]) -> int:
    """Write `features.npz`, with the arrays `files` and `features`. Returns the number of images that failed."""
    if request.output is None:
        raise InputError("--input needs --output, the folder for features.npz.")
    source, target = Path(request.input), Path(request.output, "features.npz")
    if target.parent.is_file():
        raise InputError(f"The output {target.parent} is a file. Name a folder for features.npz.")
    if target.exists() and not _holds_features(target):
        raise InputError(f"{target} exists and is no earlier result. Name another output folder.")
    paths = [Path(path) for path in list_images(source)]
    failed: list[Path] = []
    files, features = [], []
    for start in tqdm(range(0, len(paths), _IMAGES_AT_ONCE), desc="Encoding", unit="batch", disable=None):
        images = []
        for path in paths[start : start + _IMAGES_AT_ONCE]:
            with noting_failure(path, failed):
                images.append(prepare(read_image(path), preparation))
                files.append(path.relative_to(source).as_posix() if source.is_dir() else path.name)
        if images:
            features.append(encode(torch.stack(images)).cpu().numpy())
    if files:
        with atomic_write(target) as file:
            np.savez(file, files=np.array(files), features=np.concatenate(features))
        logger.info(f"The features of {len(files):,} of {len(paths):,} images are in {target}")
    return len(failed)


def _holds_features(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["files.npy", "features.npy"]
    except (OSError, zipfile.BadZipFile):
        return False

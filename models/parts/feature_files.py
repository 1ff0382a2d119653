"""Writing an encoder's features of the user's images to a file."""

import logging
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from kairkit.core.errors import InputError
from kairkit.core.files import atomic_write, patiently, require_replaceable
from kairkit.inference.finite import require_finite
from kairkit.inference.outputs import noting_failure
from kairkit.inference.request import Request
from kairkit.media.depth import DataRange
from kairkit.media.imageio import read_image
from kairkit.media.listing import list_pages
from kairkit.media.preparation import prepare

logger = logging.getLogger("train")

_IMAGES_AT_ONCE = 64


def write_features(
    encode: Callable[[Tensor], Tensor], request: Request, preparation: Mapping[str, Any], data_range: DataRange = None
) -> int:
    """Write `features.npz`, with the arrays `files` and `features`. Returns the number of images that failed."""
    if request.output is None:
        raise InputError("--input needs --output, the folder for features.npz.")
    source = Path(request.input)
    target = require_replaceable(Path(request.output, "features.npz"), "features", _holds_features)
    paths = list_pages(source)
    failed: list[Path] = []
    files, features = [], []
    for start in tqdm(range(0, len(paths), _IMAGES_AT_ONCE), desc="Encoding", unit="batch", disable=None):
        images = {}
        for path in paths[start : start + _IMAGES_AT_ONCE]:
            with noting_failure(Path(path), failed):
                images[Path(path)] = prepare(read_image(path, 3, data_range), preparation)
        for file_path, vector in zip(images, encode(torch.stack([*images.values()])).cpu() if images else ()):
            with noting_failure(file_path, failed):
                require_finite(vector)
                files.append(file_path.relative_to(source).as_posix() if source.is_dir() else file_path.name)
                features.append(vector.numpy())
    if files:
        with atomic_write(target) as file:
            np.savez(file, files=np.array(files), features=np.stack(features))
        logger.info(f"The features of {len(files):,} of {len(paths):,} images are in {target}")
    return len(failed)


def _holds_features(path: Path) -> bool:
    try:
        with patiently(zipfile.ZipFile, path) as archive:
            return archive.namelist() == ["files.npy", "features.npy"]
    except (OSError, zipfile.BadZipFile):
        return False

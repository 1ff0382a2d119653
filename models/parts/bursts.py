"""Denoising the user's own bursts."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, file_name, require_folder, require_replaceable
from kairkit.inference.outputs import is_result, is_up_to_date, noting_failure, write_result
from kairkit.inference.pictures import Restore, restore_picture
from kairkit.inference.transparency import with_hidden_filled
from kairkit.media import held
from kairkit.media.arrays import to_float
from kairkit.media.bursts import list_bursts, require_one_size
from kairkit.media.depth import DataRange, Depth
from kairkit.media.imageio import Picture, stored_type, suffix_for

logger = logging.getLogger("train")


def restore_bursts(
    restore: Restore,
    source: StrPath,
    output: StrPath,
    data_range: DataRange = None,
    *,
    skip_existing: bool = False,
    strip_metadata: bool = False,
) -> int:
    """Write `<output>/<scene>.png` for each scene under `source`, which may be one itself. Returns how many failed.

    `restore` maps 1 x N x 3 x h x w in [0, 1] to 1 x 3 x h x w. A result has the depth and the metadata of its
    scene's first frame, and is a TIFF if that depth needs one.
    """
    source, output = Path(os.path.abspath(source)), Path(os.path.abspath(output))
    if source.is_file():
        raise InputError(f"{source} is a single file. Give the folder of a burst's frames, or a folder of those.")
    scenes = list_bursts(source)
    if output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"The output folder lies in {source}, where results would be taken for frames. Name another.")
    require_folder(output)
    failed: list[Path] = []
    for scene, paths in tqdm(scenes.items(), desc="Denoising", unit="burst", disable=None):
        name = source.name if scene == source else scene.relative_to(source)
        with noting_failure(scene, failed), torch.no_grad():
            target = (output / name).with_name(file_name(Path(name).name, suffix_for(stored_type(paths[0]), 3)))
            require_replaceable(target, "a denoised burst", is_result)
            if not (skip_existing and is_up_to_date(target, *map(Path, paths))):
                result = _merged(restore, [held.to_picture(path, 3, data_range) for path in paths], paths, data_range)
                write_result(target, result.stripped() if strip_metadata else result)
    logger.info(f"Denoised {len(scenes) - len(failed):,} of {len(scenes):,} bursts into {output}")
    return len(failed)


def restore_held_burst(restore: Restore, burst: Any, data_range: DataRange = None) -> Any:
    """One image, of the first frame's kind and type."""
    frames = held.frames_of(burst)
    names = [f"frame {index}" for index in range(len(frames))]
    pictures = [held.to_picture(frame, 3, data_range) for frame in frames]
    return held.like(frames[0], _merged(restore, pictures, names, data_range))


def _merged(restore: Restore, frames: Sequence[Picture], names: Sequence[str], data_range: DataRange) -> Picture:
    require_one_size(names, (frame.pixels.shape[:2] for frame in frames))
    filled = (Picture(frame.pixels if (pixels := with_hidden_filled(frame)) is None else pixels) for frame in frames)
    planes = [to_float(held.rgb_of(frame, data_range, name).transpose(2, 0, 1)) for frame, name in zip(filled, names)]
    burst, first = torch.from_numpy(np.stack(planes)), frames[0]
    depth = Depth.of(first.pixels.dtype, data_range)
    return replace(
        restore_picture(lambda _: restore(burst[None]), replace(first, alpha=None), 3, depth), alpha=first.alpha
    )

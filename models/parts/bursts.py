"""Denoising the user's own bursts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, file_name, require_folder, require_replaceable
from kairkit.inference.outputs import is_result, noting_failure, write_result
from kairkit.inference.pictures import Restore, restore_picture
from kairkit.media import held
from kairkit.media.arrays import to_float
from kairkit.media.bursts import list_bursts, require_one_size
from kairkit.media.imageio import Picture, read_picture

logger = logging.getLogger("train")


def restore_bursts(restore: Restore, source: StrPath, output: StrPath) -> int:
    """Write `<output>/<scene>.png` for each scene under `source`, which may be one itself. Returns how many failed.

    `restore` maps 1 x N x 3 x h x w in [0, 1] to 1 x 3 x h x w. A result has the bit depth and the colour profile
    of its scene's first frame.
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
            _restore_burst(restore, paths, (output / name).with_name(file_name(Path(name).name, ".png")))
    logger.info(f"Denoised {len(scenes) - len(failed):,} of {len(scenes):,} bursts into {output}")
    return len(failed)


def _restore_burst(restore: Restore, paths: list[str], target: Path) -> None:
    require_replaceable(target, "a denoised burst", is_result)
    write_result(target, _merged(restore, [read_picture(path) for path in paths], paths))


def restore_held_burst(restore: Restore, burst: Any) -> Any:
    """One image, of the first frame's kind and type."""
    frames = held.frames_of(burst)
    names = [f"frame {index}" for index in range(len(frames))]
    return held.like(frames[0], _merged(restore, [held.to_picture(frame) for frame in frames], names))


def _merged(restore: Restore, frames: Sequence[Picture], names: Sequence[str]) -> Picture:
    require_one_size(names, (frame.pixels.shape[:2] for frame in frames))
    burst = torch.from_numpy(np.stack([to_float(frame.rgb.transpose(2, 0, 1)) for frame in frames]))
    return restore_picture(lambda _: restore(burst[None]), frames[0], 3)

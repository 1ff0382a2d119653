"""Running a model over photos, so that each result keeps all that its file had and no file is lost."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from kairkit.core.files import StrPath
from kairkit.inference.outputs import noting_failure, plan_results, write_result
from kairkit.inference.pictures import Restore, require_photo_channels, restore_picture
from kairkit.media.imageio import read_picture

logger = logging.getLogger("train")


def restore_files(restore: Restore, source: StrPath, output: StrPath, *, channels: int | None) -> int:
    """Write `restore`'s result for a file, or for each image under a folder, as PNG under the folder `output`.

    `restore` maps 1 x `channels` x h x w in [0, 1] to an image of any size; None means that it takes grey and colour
    alike. A file that fails is logged and does not stop the others. Returns how many failed.
    """
    require_photo_channels(channels)
    targets = plan_results(Path(source), Path(output))
    paths = list(targets)
    failed: list[Path] = []
    writes: list[tuple[Path, Future[None]]] = []

    def finish_writing() -> None:
        while writes:
            path, written = writes.pop()
            with noting_failure(path, failed):
                written.result()

    # One photo is read ahead and one written behind, which bounds the memory.
    with ThreadPoolExecutor(2) as pool, torch.no_grad():
        upcoming = pool.submit(read_picture, paths[0])
        for index, path in enumerate(tqdm(paths, desc="Restoring", unit="image", disable=None), start=1):
            current = upcoming
            if index < len(paths):
                upcoming = pool.submit(read_picture, paths[index])
            with noting_failure(path, failed):
                result = restore_picture(restore, current.result(), channels)
                finish_writing()
                writes.append((path, pool.submit(write_result, targets[path], result)))
        finish_writing()
    logger.info(f"Restored {len(paths) - len(failed):,} of {len(paths):,} images into {output}")
    return len(failed)

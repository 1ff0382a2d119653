"""Running a model over photos, stacks and videos, so that each result keeps what its file had and no file is lost."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from kairkit.core.files import StrPath
from kairkit.core.folders import suffix_of
from kairkit.inference.outputs import (
    kind_of_files,
    noting_failure,
    plan_results,
    result_suffix,
    still_to_do,
    write_result,
    write_stack,
)
from kairkit.inference.pictures import Restore, restore_page
from kairkit.inference.values import made_up_values, values_page
from kairkit.inference.video_files import list_inputs, restore_video
from kairkit.media.containers import is_video
from kairkit.media.depth import DataRange
from kairkit.media.formats.series import ImageFile
from kairkit.media.imageio import open_image
from kairkit.media.listing import list_images
from kairkit.media.picture import Picture

logger = logging.getLogger("train")


def restore_files(
    restore: Restore,
    source: StrPath,
    output: StrPath,
    *,
    channels: int | None,
    data_range: DataRange = None,
    skip_existing: bool = False,
    strip_metadata: bool = False,
    as_values: bool = False,
) -> int:
    """Write `restore`'s result for a file, or for each image and video under a folder, under the folder `output`.

    `restore` maps 1 x `channels` x h x w in [0, 1] to an image of any size; None means that it takes any bands. A file
    that fails is logged and does not stop the others. Returns how many failed. With `as_values`, `restore` gives
    numbers that are written as they are, which no video can hold.
    """
    make_page, like = (values_page, made_up_values(restore, channels)) if as_values else (restore_page, None)
    suffix_for = partial(result_suffix, channels=channels, strip_metadata=strip_metadata, like=like)
    targets = plan_results(Path(source), Path(output), suffix_for, list_images if as_values else list_inputs)
    paths = still_to_do(targets) if skip_existing else list(targets)
    failed: list[Path] = []
    writes: list[tuple[Path, Future[None]]] = []

    def restored(picture: Picture, name: str) -> Picture:
        result = make_page(restore, picture, channels, data_range, name)
        return result.stripped() if strip_metadata else result

    def frame_by_frame(frames: Iterator[Picture]) -> Iterator[Picture]:
        return (restore_page(restore, frame, channels, None, "A video") for frame in frames)

    def read_ahead(path: Path) -> Picture | None:
        if suffix_of(targets[path]) != ".png":
            return None
        with open_image(path, channels) as image:
            image.announce()
            return image.read(described=True)

    def finish_writing() -> None:
        while writes:
            path, written = writes.pop()
            with noting_failure(path, failed):
                written.result()

    # One photo is read ahead and one written behind, which bounds the memory. A TIFF is written page by page.
    with ThreadPoolExecutor(2) as pool, torch.no_grad():
        readings = (pool.submit(read_ahead, path) for path in paths)
        upcoming = next(readings, None)
        for path in tqdm(paths, desc="Restoring", unit="file", disable=None):
            current, upcoming = upcoming, next(readings, None)
            with noting_failure(path, failed):
                if picture := current and current.result():
                    result = restored(picture, str(path))
                    finish_writing()
                    writes.append((path, pool.submit(write_result, targets[path], result)))
                elif is_video(path):
                    restore_video(frame_by_frame, path, targets[path], strip_metadata=strip_metadata)
                else:
                    with open_image(path, channels) as image:
                        image.announce()
                        write_stack(targets[path], image, _pages(image, restored))
        finish_writing()
    logger.info(f"Restored {len(paths) - len(failed):,} of {len(paths):,} {kind_of_files(paths)} into {output}")
    return len(failed)


def _pages(image: ImageFile, restored: Callable[[Picture, str], Picture]) -> Iterator[Picture]:
    if image.n_pages > 1:
        height, width = image.series[0].size
        logger.info(f"{image.path} has {image.n_pages:,} pages, the first of {width}x{height}.")
    firsts = {image.pages_of(number).start for number in range(len(image.series))}
    for page in tqdm(range(image.n_pages), unit="page", leave=False, disable=None if image.n_pages > 1 else True):
        yield restored(image.read(page, described=page in firsts), image.name_of(page))

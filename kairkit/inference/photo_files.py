"""Running a model over photos and stacks, so that each result keeps all that its file had and no file is lost."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from kairkit.core.files import StrPath
from kairkit.core.folders import suffix_of
from kairkit.inference.outputs import noting_failure, plan_results, still_to_do, write_result, write_stack
from kairkit.inference.pictures import Restore, restore_page
from kairkit.media.depth import DataRange
from kairkit.media.formats.series import ImageFile
from kairkit.media.imageio import open_image, suffix_for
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
) -> int:
    """Write `restore`'s result for a file, or for each image under a folder, under the folder `output`.

    `restore` maps 1 x `channels` x h x w in [0, 1] to an image of any size; None means that it takes any bands. A file
    that fails is logged and does not stop the others. Returns how many failed.
    """
    targets = plan_results(Path(source), Path(output), lambda path: _result_suffix(path, channels, strip_metadata))
    paths = still_to_do(targets) if skip_existing else list(targets)
    failed: list[Path] = []
    writes: list[tuple[Path, Future[None]]] = []

    def restored(picture: Picture, name: str) -> Picture:
        result = restore_page(restore, picture, channels, data_range, name)
        return replace(result, metadata=result.metadata.stripped()) if strip_metadata else result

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
        for path in tqdm(paths, desc="Restoring", unit="image", disable=None):
            current, upcoming = upcoming, next(readings, None)
            with noting_failure(path, failed):
                if picture := current and current.result():
                    result = restored(picture, str(path))
                    finish_writing()
                    writes.append((path, pool.submit(write_result, targets[path], result)))
                else:
                    with open_image(path, channels) as image:
                        image.announce()
                        write_stack(targets[path], image, _pages(image, restored))
        finish_writing()
    logger.info(f"Restored {len(paths) - len(failed):,} of {len(paths):,} images into {output}")
    return len(failed)


def _pages(image: ImageFile, restored: Callable[[Picture, str], Picture]) -> Iterator[Picture]:
    if image.n_pages > 1:
        height, width = image.series[0].size
        logger.info(f"{image.path} has {image.n_pages:,} pages, the first of {width}x{height}.")
    firsts = {image.pages_of(number).start for number in range(len(image.series))}
    for page in tqdm(range(image.n_pages), unit="page", leave=False, disable=None if image.n_pages > 1 else True):
        yield restored(image.read(page, described=page in firsts), image.name_of(page))


def _result_suffix(path: Path, channels: int | None, strip_metadata: bool) -> str:
    """A PNG has no pages, no axis of channels and no place on the earth."""
    with open_image(path, channels) as image:
        series = image.series[0]
        has_axes = image.n_pages > 1 or (series.bands > 1 and "C" in series.axes)
        if has_axes or (image.is_georeferenced and not strip_metadata):
            return ".tif"
        return suffix_for(series.dtype, series.bands - series.has_alpha)

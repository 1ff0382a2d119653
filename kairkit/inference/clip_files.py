"""Running a model of clips over videos and folders of frames, so that no file is lost."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import torch
from tqdm import tqdm

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, atomic_path
from kairkit.inference.frames import ClipRestorer, of_one_size, restore_frames
from kairkit.inference.outputs import (
    is_up_to_date,
    name_after,
    noting_failure,
    place_of,
    plan_results,
    result_suffix,
    still_to_do,
    write_picture,
)
from kairkit.inference.video_files import list_inputs, restore_video
from kairkit.media.containers import is_video
from kairkit.media.depth import DataRange, Depth
from kairkit.media.imageio import open_image
from kairkit.media.picture import Picture
from kairkit.media.video import in_natural_order

logger = logging.getLogger("train")


def restore_clip_files(
    restorer: ClipRestorer,
    source: StrPath,
    output: StrPath,
    *,
    data_range: DataRange = None,
    skip_existing: bool = False,
    strip_metadata: bool = False,
) -> int:
    """Write the result for each video under `source`, and for each folder's images as one clip, under `output`.

    A clip that fails is logged and does not stop the others. Returns how many failed.
    """
    source = Path(source)
    suffix_for = partial(result_suffix, channels=3, strip_metadata=strip_metadata)
    targets = plan_results(source, Path(output), suffix_for, list_inputs)
    unfinished = set(still_to_do(targets) if skip_existing else targets)
    clips = _clips(targets, source)
    taken = {place_of(path) for pair in targets.items() for path in pair} if restorer.interpolates else set()
    failed: list[Path] = []
    count = 0
    with torch.no_grad():
        for clip, paths in tqdm(clips.items(), desc="Restoring", unit="clip", disable=None):
            with noting_failure(clip, failed):
                results = [targets[path] for path in paths]
                new = [name_after(result, taken) for result in results[:-1]] if restorer.interpolates else []
                if unfinished.isdisjoint(paths) and all(map(is_up_to_date, new, paths)):
                    continue
                results = [*filter(None, chain.from_iterable(zip_longest(results, new)))]
                count += 1
                if is_video(paths[0]):
                    restore = partial(restore_frames, restorer, data_range=None)
                    restore_video(
                        restore, clip, results[0], interpolates=restorer.interpolates, strip_metadata=strip_metadata
                    )
                else:
                    frames = of_one_size((str(path), _read_frame(path, data_range)) for path in paths)
                    _write_frames(clip, results, restore_frames(restorer, frames, data_range), strip_metadata)
    logger.info(f"Restored {max(count - len(failed), 0):,} of {count:,} clips into {output}")
    return len(failed)


def _clips(paths: Iterable[Path], source: Path) -> dict[Path, list[Path]]:
    """Each video and each folder of images, with its files in order."""
    clips = defaultdict(list)
    for path in map(Path, in_natural_order(map(str, paths))):
        clips[path if is_video(path) or path == source else path.parent].append(path)
    return clips


def _read_frame(path: Path, data_range: DataRange) -> Picture:
    with open_image(path, 3) as image:
        image.announce()
        if image.n_pages > 1:
            raise InputError(f"{path} holds {image.n_pages:,} pages. Give each frame of a clip a file of its own.")
        picture = image.read(described=True)
    Depth.checked(picture.pixels, data_range, path)
    return picture


def _write_frames(clip: Path, targets: Sequence[Path], results: Iterator[Picture], strip_metadata: bool) -> None:
    """They get their names once the last is written, so that no clip is part new and part old."""
    with ExitStack() as written:
        for number, result in enumerate(
            tqdm(results, clip.name, len(targets), leave=False, unit="frame", disable=None)
        ):
            result = result.stripped() if strip_metadata else result
            with open(written.enter_context(atomic_path(targets[number])), "wb") as file:
                write_picture(file, targets[number], result)

"""Finding the videos among the user's files, and running a model over one of them, some frames at a time."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from tqdm import tqdm

from kairkit.core.errors import InputError, some
from kairkit.core.folders import all_files
from kairkit.inference.frames import RestorePictures
from kairkit.inference.outputs import SOFTWARE
from kairkit.media.containers import is_video, pyav
from kairkit.media.listing import images_beside, list_images
from kairkit.media.picture import Picture
from kairkit.media.video_reader import Span, open_video
from kairkit.media.video_writer import write_video

logger = logging.getLogger("train")


def list_inputs(source: Path) -> list[str]:
    """The images under `source`, then the videos. Without PyAV, videos are an error only if there is nothing else."""
    files = all_files(str(source)) if source.is_dir() else [str(source)] * source.is_file()
    if not (videos := list(filter(is_video, files))):
        return list_images(source)
    images = images_beside(source, set(videos)) if source.is_dir() else []
    try:
        pyav()
    except InputError as error:
        if not images:
            raise
        logger.warning(f"Passed over: {some(videos, 3)}. {error}")
        return images
    return images + videos


def restore_video(
    restore: RestorePictures, path: Path, target: Path, *, interpolates: bool = False, strip_metadata: bool = False
) -> None:
    """`restore` gets floats in [0, 1] whatever the model's `data_range`, since a video states its black and white."""
    with open_video(path) as video:
        spans: deque[Span] = deque()  # of the frames that the model has read ahead

        def pictures() -> Iterator[Picture]:
            for (pixels, span), following in pairwise(chain(video, [None])):  # type: ignore[misc]
                middle = (span.start + span.end) / 2
                is_halved = interpolates and following is not None
                spans.extend([Span(span.start, middle), Span(middle, span.end)] if is_halved else [span])
                yield Picture(pixels)

        def results() -> Iterator[tuple[np.ndarray, Span]]:
            total = 2 * video.n_frames - 1 if interpolates else video.n_frames
            for result in tqdm(restore(pictures()), path.name, total, leave=False, unit="frame", disable=None):
                yield result.pixels, spans.popleft()

        write_video(
            target, video, results(), software=SOFTWARE, frames_for_each=1 + interpolates, strip_metadata=strip_metadata
        )

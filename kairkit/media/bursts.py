"""Real bursts on disk: a folder for each scene, holding its aligned frames."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.media.listing import list_images


def list_bursts(roots: StrPath | Iterable[StrPath]) -> dict[Path, list[str]]:
    """Each folder that directly holds images, with those images in order."""
    scenes = defaultdict(list)
    for path in list_images(roots):
        scenes[Path(path).parent].append(path)
    return dict(scenes)


def require_one_size(paths: Iterable[str], sizes: Iterable[tuple[int, ...]]) -> None:
    (first, size), *others = zip(paths, sizes)
    for path, other in others:
        if other != size:
            raise InputError(
                f"{path} measures {other[1]} x {other[0]} pixels, but {first} {size[1]} x {size[0]}. "
                "The images of a burst must be aligned shots of one size, with a folder for each scene."
            )

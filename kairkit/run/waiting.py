"""Files that a run replaces as it goes, while a viewer may hold them for minutes: `run.json` and the best weights.

Until the old file is free, its successor lies in `waiting_to_replace/`. What lies there is always the newer one.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kairkit.core.files import RefusedWrite, files_in, make_folder, patiently, replace_by, sync_to_disk, writing

_WAITING = "waiting_to_replace"

logger = logging.getLogger("train")


def write_or_wait(folder: Path, write_into: Callable[[Path], object]) -> None:
    waiting = folder / _WAITING
    if not patiently(Path.is_dir, waiting):
        with suppress(RefusedWrite, PermissionError):  # the second from a task that writes its files itself
            write_into(folder)
            return
    with writing(waiting):
        make_folder(waiting)
        sync_to_disk(folder)
        write_into(waiting)
    put_in_place(folder)


def put_in_place(folder: Path) -> None:
    """Move what waits to where it belongs. In the order of names, so that no `.state` gets ahead of its weights."""
    waiting = folder / _WAITING
    if not patiently(Path.is_dir, waiting):
        return
    for name in _visible_files(waiting):
        try:
            replace_by(folder / name, waiting / name)
        except OSError as error:
            logger.warning(
                f"{folder / name} is out of date, as it cannot be replaced ({error.strerror}). Close the program that "
                f"holds it. What is newer lies in {waiting}, until a save or a start can put it in place."
            )
            return
    sync_to_disk(folder)
    with suppress(OSError):
        patiently(os.rmdir, waiting)


def newest_files(folder: Path) -> dict[str, Path]:
    """By name, the folder's files or their successors."""
    return {name: place / name for place in (folder, folder / _WAITING) for name in _visible_files(place)}


def successor_of(path: Path) -> Path:
    return path.parent / _WAITING / path.name


def read_newest(path: Path) -> bytes:
    with suppress(FileNotFoundError, NotADirectoryError):
        return patiently(Path.read_bytes, successor_of(path))
    return patiently(Path.read_bytes, path)


def _visible_files(folder: Path) -> list[str]:
    return [path.name for path in files_in(folder) if not path.name.startswith(".")]

"""The one folder lister."""

import logging
import os
from collections import Counter, deque
from collections.abc import Collection, Iterator
from pathlib import Path

from kairkit.core.errors import InputError, nearest, some, suggesting
from kairkit.core.files import StrPath, patiently

logger = logging.getLogger("train")

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
"""The endings that are written, and that frames of a clip have. More are read."""

_LITTER = {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "lost+found", "system volume information"}
_RUN_FOLDER = {"train.log", "models", "options"}


def list_files(root: StrPath, suffixes: Collection[str], *, warn_of: Collection[str] = ()) -> list[str]:
    """The files under `root` that have one of the lower-case `suffixes` in any case, sorted as plain strings.

    Files that end in one of `warn_of` are left out with a warning, since their owner expects them to count.
    """
    wanted, others = sort_files(root, suffixes)
    if unread := [path for path in others if suffix_of(path) in warn_of]:
        logger.warning(f"Left out, as their format cannot be read (convert them to use them): {some(unread, 3)}")
    return wanted


def sort_files(root: StrPath, suffixes: Collection[str], subfolders: bool = True) -> tuple[list[str], list[str]]:
    """What `list_files` gives, and the other files under `root`."""
    root = os.fspath(root)
    if os.path.isfile(root):
        return [root], []
    if not os.path.isdir(root):
        raise InputError(_describe_missing(root))
    wanted: list[str] = []
    others: list[str] = []
    for path in sorted(_walk(root, subfolders)):
        (wanted if suffix_of(path) in suffixes else others).append(path)
    if not wanted:
        endings = Counter(suffix_of(path) or "without an ending" for path in others)
        found = some(f"{count:,} {ending}" for ending, count in endings.most_common())
        if not subfolders:
            raise InputError(f"{root} has no file ending in {some(suffixes, 14)}, and its subfolders are not searched.")
        holds = f"It holds only: {found}" if others else "It is empty, apart from any hidden files"
        raise InputError(f"{root} and its subfolders have no file ending in {some(suffixes, 14)}. {holds}.")
    return wanted, others


def all_files(folder: str) -> list[str]:
    """Without hidden files, and those of runs."""
    return sorted(_walk(folder))


def suffix_of(path: StrPath) -> str:
    return os.path.splitext(path)[1].lower()


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or was left there by the system."""
    return name.startswith(".") or name.lower() in _LITTER


def _walk(root: str, subfolders: bool = True) -> Iterator[str]:
    """Visit each real folder once, under its own name if it has one below `root`, else through the first link."""
    seen = {str(parent) for parent in Path(os.path.realpath(root)).parents}  # a link upwards is a loop too
    folders = deque([root])
    while folders:
        folder = folders.popleft()
        real = os.path.realpath(folder)
        if real in seen or (folder != root and not subfolders):
            continue
        seen.add(real)
        try:
            entries = sorted(patiently(os.scandir, folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
        if folder != root and _RUN_FOLDER.issubset(entry.name for entry in entries):
            continue  # a run kept among its data would, once resumed, train on its own validation pictures
        for entry in entries:
            if is_litter(entry.name):
                continue
            if entry.is_symlink():
                if os.path.isdir(entry.path):
                    folders.append(entry.path)
                else:
                    yield entry.path  # a broken link too, so that the reader names it
            elif entry.is_dir():
                folders.appendleft(entry.path)
            elif entry.is_file():
                yield entry.path


def _describe_missing(root: str) -> str:
    path = Path(os.path.abspath(root))
    looked = "" if os.path.isabs(root) else f" (looked for {path})"
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    close = nearest(path.name, set(siblings) - {path.name}, cutoff=0.75)
    return f"There is no folder or file '{root}'{looked}.{suggesting(close and path.parent / close)}"

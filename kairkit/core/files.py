"""Writing files so that each is whole or absent, and none of the user's is lost."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kairkit.core.errors import InputError, RunError

StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
# What a killed `atomic_write` leaves, and no file of the user's.
PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"
_LONGEST_NAME = 255  # bytes


@contextmanager
def atomic_write(path: StrPath, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write aside and rename. `durable` also survives a power cut, at the cost of two syncs."""
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
        if durable:
            sync_to_disk(path.parent)
    except (OSError, RuntimeError) as error:
        # torch.save hides a full disk behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise RunError(f"Cannot write {path}: {cause.strerror or cause}. Earlier files are untouched.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def file_name(stem: str, ending: str = "") -> str:
    """`stem + ending`. A stem too long for a file system is cut, and told apart by a checksum."""
    raw, room = os.fsencode(stem), _LONGEST_NAME - len(os.fsencode(ending))
    if len(raw) <= room:
        return stem + ending
    return f"{raw[: room - 9].decode(errors='ignore')}~{hashlib.sha256(raw).hexdigest()[:8]}{ending}"


def user_path(path: StrPath) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a user whom the system does not know."""
    if "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} is no path, as it holds a NUL character.")
    return Path(os.path.expanduser(path))


def real_path(path: StrPath) -> Path:
    """Absolute and without links. `Path.resolve` would raise for a link that leads to itself."""
    return Path(os.path.realpath(user_path(path)))


def is_replaceable(path: Path, is_earlier_result: Callable[[Path], object]) -> bool:
    """Whether nothing is at `path`, or only what an earlier run of the same command wrote."""
    return not path.exists() or bool(path.is_file() and is_earlier_result(path))


def require_replaceable(path: Path, content: str, is_earlier_result: Callable[[Path], object]) -> Path:
    require_folder(path.parent)
    if not is_replaceable(path, is_earlier_result):
        raise InputError(
            f"{path} is no earlier result, as it holds something other than {content}. It is kept: name another output."
        )
    return path


def require_folder(output: Path) -> None:
    """Refuse a folder for results that cannot be made, before the work and not after it."""
    if file := next(filter(os.path.isfile, (output, *output.parents)), None):
        raise InputError(f"The output {file} is a file. Name a folder for the results.")


def sync_to_disk(path: StrPath) -> None:
    """Flush a file or a folder's entries, where the system allows it (Windows cannot open a folder)."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(path: StrPath) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()

"""Handling files so that each is whole or absent, none of the user's is lost, and a passing refusal does no harm."""

import hashlib
import io
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from kairkit.core.errors import InputError, RunError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

PARTIAL_SUFFIX = ".partial"
# What a killed `atomic_write` leaves, and no file of the user's.
PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"
_LONGEST_NAME = 255  # bytes
_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5, 1, 1, 1, 1)  # 5 s in all
_MOST_WAITS_IN_VAIN = 3
_refused: dict[tuple[object, str], set[str]] = {}  # by action and ending, the files that were waited for in vain


class RefusedWrite(RunError):
    """Another program holds the file, or this user may not write it."""


def patiently(action: Callable[..., T], path: StrPath, *args: Any, **kwargs: Any) -> T:
    """`action(path, ...)`, tried again for some seconds on a PermissionError, as when a scanner holds the file.

    A lasting refusal stays cheap. A file that was waited for in vain gets a single try until it has worked again, and
    so do all of its kind once there are several, as in a dataset that belongs to someone else.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            result = action(path, *args, **kwargs)
        except PermissionError:
            name, refused = os.fspath(path), _refused.setdefault(_kind(action, path), set())
            if name in refused or len(refused) >= _MOST_WAITS_IN_VAIN or (pause := next(pauses, None)) is None:
                refused.add(name)
                raise
            time.sleep(pause)
        else:
            if _refused:  # this runs for every training sample
                _refused.get(_kind(action, path), set()).discard(os.fspath(path))
            return result


def _kind(action: object, path: StrPath) -> tuple[object, str]:
    return action, os.path.splitext(path)[1]


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn a failure of the disk into one message."""
    try:
        yield
    except RunError:
        raise
    except (OSError, RuntimeError) as error:
        # torch.save hides a full disk behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kind = RefusedWrite if isinstance(cause, PermissionError) else RunError
        raise kind(f"Cannot write {path}: {cause.strerror or cause}. Earlier files are untouched.") from error


@contextmanager
def atomic_write(path: StrPath, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write aside and rename. `durable` also survives a power cut, at the cost of two syncs."""
    path = Path(path)
    with _aside(path) as partial, patiently(_open_aside, path, partial) as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        sync_to_disk(path.parent)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """`atomic_write` for a writer that opens the file itself, and has closed it when the block ends."""
    with _aside(path) as partial:
        patiently(_open_aside, path, partial).close()
        yield partial


@contextmanager
def _aside(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            yield partial
            replace_by(path, partial)
    except BaseException:
        discard(partial)
        raise


def _open_aside(path: Path, partial: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(partial, "wb")


def replace_by(path: Path, successor: Path) -> None:
    patiently(_replace_by, path, successor)


def _replace_by(path: Path, successor: Path) -> None:
    """The arguments are in this order since it is `path` that stays the same from one write to the next."""
    os.replace(successor, path)


def discard(leftover: Path) -> None:
    """Delete a file that does no harm if it stays."""
    with suppress(OSError):
        patiently(os.unlink, leftover)


def discard_partials(folder: Path) -> None:
    """Delete what killed writes have left. Only for a folder in which nobody else writes."""
    with suppress(OSError):
        for path in files_in(folder):
            if path.match(PARTIAL_PATTERN):
                discard(path)


def make_folder(path: Path) -> None:
    patiently(Path.mkdir, path, parents=True, exist_ok=True)


def files_in(folder: Path) -> list[Path]:
    """Sorted, and empty if there is no such folder."""
    return patiently(_files_in, folder)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []


def open_to_read(path: StrPath) -> BinaryIO:
    return cast(BinaryIO, patiently(open, path, "rb"))


class _PatientFile(io.FileIO):
    """Windows refuses even an open file's writes while another program has locked a part of it."""

    def write(self, data: Any) -> int:
        return patiently(self._write, self.name, data)

    def _write(self, _name: str, data: Any) -> int:
        return super().write(data)


def open_to_append(path: StrPath) -> io.TextIOWrapper:
    """For text that is written line by line."""
    return io.TextIOWrapper(io.BufferedWriter(patiently(_PatientFile, path, "a")), "utf-8", "backslashreplace")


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
    return not path.exists() or bool(path.is_file() and patiently(is_earlier_result, path))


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
    """Flush a file or a folder's entries, where the system allows it (Windows syncs only what is open to write)."""
    if os.name != "posix":
        return
    with suppress(OSError):
        descriptor = patiently(os.open, path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(path: StrPath) -> str:
    digest = hashlib.sha256()
    with open_to_read(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()

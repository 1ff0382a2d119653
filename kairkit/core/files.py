"""Writing files so that each is whole or absent."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kairkit.core.errors import RunError

StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"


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

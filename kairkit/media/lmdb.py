"""Images in an LMDB database. Each has the path that its file would have in a folder: `set.lmdb/0001.png`."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from kairkit.core.errors import InputError, import_extra
from kairkit.core.files import StrPath, open_to_read

LIST_NAME = "meta_info.txt"

_DATA = "data.mdb"
_INSIDE = re.compile(r"(.*\.lmdb)[/\\]+(.+)", re.IGNORECASE)
_one_at_a_time = threading.Lock()  # a process may not open a database twice


def is_lmdb(folder: StrPath) -> bool:
    return os.path.normpath(folder).lower().endswith(".lmdb") and os.path.isfile(os.path.join(folder, _DATA))


def require_readable(folder: str) -> None:
    with _reading(folder):
        pass


def names_in(folder: str) -> list[str]:
    """A file's name for each key."""
    with _reading(folder) as transaction:
        return [f"{os.fsdecode(key)}.png" for key in transaction.cursor().iternext(values=False)]


def stored_in(path: str) -> str:
    """The file on disk that holds this image."""
    return os.path.join(record[0], _DATA) if (record := _record(path)) else path


def open_stored(path: str) -> BinaryIO:
    """The image's bytes, from a database or from a file of their own."""
    if not (record := _record(path)):
        return open_to_read(path)
    folder, key = record
    with _reading(folder) as transaction:
        if (data := transaction.get(os.fsencode(key))) is None:
            raise InputError(f'{folder} has no image under the key "{key}".')
    return io.BytesIO(data)


def _record(path: str) -> tuple[str, str] | None:
    if (match := _INSIDE.fullmatch(path)) and is_lmdb(match[1]):
        return match[1], os.path.splitext(match[2])[0].replace(os.sep, "/")
    return None


@contextmanager
def _reading(folder: str) -> Iterator[Any]:
    """Opening costs far less than decoding, and leaves nothing open when a worker is forked. Nothing is written."""
    lmdb = import_extra("lmdb", "lmdb", f"Reading {folder}")
    try:
        with (
            _one_at_a_time,
            lmdb.open(folder, readonly=True, lock=False, readahead=False, create=False) as database,
            database.begin() as transaction,
        ):
            pages = database.info()["last_pgno"] + 1
            if os.path.getsize(os.path.join(folder, _DATA)) < pages * database.stat()["psize"]:
                raise InputError(f"{folder} is cut off. Copy it again.")  # reading past the end would kill the process
            yield transaction
    except lmdb.Error as error:
        raise InputError(f"Cannot read the database {folder}: it is damaged, or in use ({error}).") from None

"""Text files that list images: on each line a path, or a target's and its input's, and perhaps a shape."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from kairkit.core.errors import InputError
from kairkit.core.files import open_to_read, user_path
from kairkit.core.text import decode

MAX_BYTES = 512 << 20
MAX_LINE = 8192

# What may follow the paths: a shape such as `(480,480,3)`, a level of compression, a comment.
_END = re.compile(r"""(?:[\s,;"]+(?:\([^()]*\)|\[[^\[\]]*\]))?[\d\s,;x"]*(?:#.*)?""")


class Entry(NamedTuple):
    paths: tuple[str, ...]
    line: int


def read_list(path: str, suffixes: Collection[str]) -> list[Entry]:
    """In the file's order. A path ends with one of `suffixes`, so it may hold spaces, dots and commas."""
    endings = "|".join(map(re.escape, suffixes))
    name = rf"""["']?([^\0]+?(?:{endings}))["']?(?=[\s,;]|$)"""
    first, rest = re.compile(name, re.IGNORECASE), re.compile(rf"[\s,;]+{name}", re.IGNORECASE)
    entries: list[Entry] = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", _text(path))), 1):
        if not line.strip(",;") or line.startswith("#"):
            continue
        found, match = [], len(line) <= MAX_LINE and first.match(line)
        while match:
            found.append(os.path.normpath(match[1].strip().replace("\\", "/")))
            if _END.fullmatch(line, match.end()):
                break
            match = len(found) < 2 and rest.match(line, match.end())
        if not match:
            raise InputError(
                f"{path}, line {number}: should be an image's path with its ending, such as `0001.png`, "
                f"`0001.png (480,480,3)` or `gt/1.png, lq/1.png`, but is {line[:80]!r}."
            )
        if entries and len(found) != len(entries[0].paths):
            raise InputError(
                f"{path}, line {number}: has {'a pair' if len(found) == 2 else 'one image'}, unlike line "
                f"{entries[0].line}. List pairs on all lines, or on none."
            )
        entries.append(Entry(tuple(found), number))
    if not entries:
        raise InputError(f"{path} lists no images.")
    return entries


def _text(path: str) -> str:
    try:
        with open_to_read(user_path(path)) as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise InputError(f"{path}: a list of images may hold {MAX_BYTES >> 20} MB. Is this the right file?")
            return decode(file.read(MAX_BYTES)).content
    except OSError as error:
        raise InputError(f"Cannot read the list {path}: {error.strerror}.") from None

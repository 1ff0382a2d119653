"""Text files that list images or clips, one on each line."""

import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kairkit.core.errors import InputError
from kairkit.core.files import open_to_read, user_path
from kairkit.core.text import decode

MAX_BYTES = 512 << 20
MAX_LINE = 8192

# What may follow the paths: a shape such as `(480,480,3)`, a level of compression, a comment.
_END = re.compile(r"""(?:[\s,;"]+(?:\([^()]*\)|\[[^\[\]]*\]))?[\d\s,;x"]*(?:#.*)?""")

_GAP = r"""[\s,;"']+"""
_SHAPE = r"(?:\([^()]*\)|\[[^\[\]]*\]|\d+x\d+(?:x\d)?)"
# The look-behind starts a match only at the start of a gap, which keeps the search linear.
_CLIP_FIELDS = re.compile(rf"""(?<![\s,;"']){_GAP}(\d{{1,9}})(?:{_GAP}{_SHAPE}(?:{_GAP}(\d{{1,18}}))?)?$""")


class Entry(NamedTuple):
    paths: tuple[str, ...]
    line: int


class ClipEntry(NamedTuple):
    name: str
    n_frames: int | None
    first: int
    """The number of the first frame."""
    line: int
    text: str
    """The whole line, as `take 2` may be a name without a count."""


def read_list(path: str, suffixes: Collection[str]) -> list[Entry]:
    """In the file's order. A path ends with one of `suffixes`, so it may hold spaces, dots and commas."""
    endings = "|".join(map(re.escape, suffixes))
    name = rf"""["']?([^\0]+?(?:{endings}))["']?(?=[\s,;]|$)"""
    first, rest = re.compile(name, re.IGNORECASE), re.compile(rf"[\s,;]+{name}", re.IGNORECASE)
    entries: list[Entry] = []
    for number, line in _lines(path):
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


def read_clip_list(path: str) -> list[ClipEntry]:
    """In the file's order. A line is a name, then perhaps a count of frames, a shape and the first frame's number."""
    entries = []
    for number, line in _lines(path):
        text = re.split(r"\s#(?:\s|$)", line)[0].strip(" \t\xa0,;\"'")
        fields = _CLIP_FIELDS.search(text[:MAX_LINE])
        name = text[: fields.start()] if fields else text
        if not name or len(line) > MAX_LINE or "\0" in line or re.search(r"\d[,;]\s*\d\)", name):
            raise InputError(
                f"{path}, line {number}: should be a clip's name, alone or with its count of frames, shape and first "
                f"number, as in `city 100 (720,1280,3) 0`, but is {line[:80]!r}."
            )
        count, first = (int(fields[1]), int(fields[2] or 0)) if fields else (None, 0)
        entries.append(ClipEntry(name, count, first, number, text))
    if not entries:
        raise InputError(f"{path} lists no clips.")
    return entries


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """With their numbers, and without those that are blank or comments."""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", _text(path))), 1):
        if line.strip(",;") and not line.startswith("#"):
            yield number, line


def _text(path: str) -> str:
    try:
        with open_to_read(user_path(path)) as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise InputError(f"{path}: a list may hold {MAX_BYTES >> 20} MB. Is this the right file?")
            return decode(file.read(MAX_BYTES)).content
    except OSError as error:
        raise InputError(f"Cannot read the list {path}: {error.strerror}.") from None

"""What the name of an image's file says: which picture it is, of which side of a pair, and at what scale."""

import os
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from kairkit.media.listing import list_images

TARGET_WORDS = "h|hr|hq|gt|groundtruth|clean|target|sharp|mean|ref|reference|label|orig|original|high|norain"
_INPUT_WORDS = "l|lr|lq|noisy|noise|input|blur|blurry|blurred|real|degraded|low|rain|bicubic"
SIDE_WORDS = f"{TARGET_WORDS}|{_INPUT_WORDS}"
_SIDE = re.compile(rf"(?<![a-z])(?:({TARGET_WORDS})|{_INPUT_WORDS})(?:x\d\d?)?(?![a-z])")
# A word that tells the side, or a scale: x2, 4x, and DIV2K's x4d and x4m.
MARKER = rf"(?<![a-z])(?:{SIDE_WORDS})(?:x\d\d?)?(?![a-z])|x\d\d?[dmw]?(?![a-z\d])|(?<![a-z\d])\d\d?x(?![a-z\d])"
_ANY_MARKER = re.compile(MARKER)
_LAST_MARKER = re.compile(rf"[-_. ]*(?:{MARKER})$")
_LAST_SCALE = re.compile(r"[-_. ]?x\d\d?$")
_SEPARATORS = re.compile(r"[-_. ]+")


class NamedFile(NamedTuple):
    path: str
    root: int
    folders: tuple[str, ...]
    stem: str

    @classmethod
    def under(cls, root: str, path: str, number: int = 0) -> "NamedFile":
        relative = path.removeprefix(root) or os.path.basename(path)  # a root may be a single file
        relative = unicodedata.normalize("NFC", relative)  # macOS stores accents apart
        *folders, name = relative.lstrip(os.sep).split(os.sep)
        return cls(path, number, tuple(folders), name.rpartition(".")[0])


def named_files(roots: str | Sequence[str], subfolders: bool = True) -> list[NamedFile]:
    numbered = enumerate([roots] if isinstance(roots, str) else roots)
    return [NamedFile.under(root, path, number) for number, root in numbered for path in list_images(root, subfolders)]


def side_of(name: str) -> str | None:
    """H or L, by the last word that tells in a path without its ending."""
    words = _SIDE.findall(name.lower())
    if not words:
        return "L" if _LAST_SCALE.search(name.lower()) else None
    return "H" if words[-1] else "L"


def without_scale(name: str) -> str:
    return _LAST_SCALE.sub("", name.lower())


def without_last_marker(name: str) -> str:
    return _LAST_MARKER.sub("", name.lower())


def without_markers(name: str) -> str:
    return _SEPARATORS.sub("_", _ANY_MARKER.sub("_", name.lower())).strip("_")

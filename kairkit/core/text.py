"""Bytes to text, for every file that people write or save."""

import json
import locale
import math
from typing import NamedTuple, TextIO

from kairkit.core.files import StrPath


class Text(NamedTuple):
    content: str
    guessed: str | None
    """The code page that was assumed. None for Unicode, which leaves no doubt."""


def decode(raw: bytes) -> Text:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark; or else this system's code page or Windows-1252."""
    from charset_normalizer import from_bytes
    from charset_normalizer.utils import iana_name

    names = json.detect_encoding(raw).removesuffix("-sig"), locale.getpreferredencoding(False), "cp1252", "latin-1"
    encodings = [iana_name(name, strict=False) for name in names]
    # Our order decides among those that fit: the library's own favourite garbles some short texts, even in UTF-8.
    readings = from_bytes(
        raw, cp_isolation=encodings, threshold=math.inf, language_threshold=math.inf, preemptive_behaviour=False
    )
    encoding, reading = next((name, r) for name in encodings for r in readings if name in r.could_be_from_charset)
    return Text(str(reading).lstrip("\ufeff"), None if encoding.startswith("utf") else encoding)


def open_large(path: StrPath) -> TextIO:
    """For a file of gigabytes, which must be Unicode. A byte that is not becomes U+FFFD."""
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return open(path, encoding=encoding, errors="replace")

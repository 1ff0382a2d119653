"""Phrases as words, and words as vectors."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, patiently, user_path
from kairkit.core.text import open_large

MAX_WORDS = 50

_WORD = re.compile(r"[^\W_]+")


def split_words(phrase: str) -> list[str]:
    """The first 50 runs of letters and digits, in lower case."""
    return _WORD.findall(unicodedata.normalize("NFC", phrase).lower())[:MAX_WORDS]


def read_word_vectors(path: StrPath, wanted: Collection[str], common: int) -> dict[str, np.ndarray]:
    """From a GloVe text file, the `wanted` words and its first `common` ones, which are the most frequent.

    Of several spellings of a word the first counts. A first line with two counts, as fastText writes, is passed over.
    """
    vectors: dict[str, np.ndarray] = {}
    size = 0
    try:
        with patiently(open_large, user_path(path)) as file:
            for number, line in enumerate(file, 1):
                if not line.strip() or (number == 1 and re.fullmatch(r"\d+ \d+", line.strip())):
                    continue
                token, *rest = line.split(maxsplit=1)
                word = unicodedata.normalize("NFC", token).lower()
                if word in vectors or not _WORD.fullmatch(word) or not (len(vectors) < common or word in wanted):
                    continue
                values = "".join(rest).split()
                size = size or len(values)
                if len(values) <= size or _is_number(values[0]):  # else a token with spaces in it
                    vectors[word] = _vector(values, size, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not vectors.keys() & wanted:
        raise InputError(f"{path} has none of the training phrases' words. Each line is a word and then its numbers.")
    return vectors


def _vector(values: list[str], size: int, where: str) -> np.ndarray:
    try:
        vector = np.array(values, dtype=np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if len(vector) != size or not size or not np.isfinite(vector).all():
        raise InputError(f"{where}: a word should be followed by {size or 'its'} finite numbers, as in GloVe's files.")
    return vector


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text, re.IGNORECASE))

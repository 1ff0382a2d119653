"""Restating errors in the keys that the user wrote, where the options were translated from other ones."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from kairkit.config.schema import KeyPath
from kairkit.core.errors import InputError, RunError


class _Written(NamedTuple):
    key: str
    place: str

    def __str__(self) -> str:
        return f"{self.key} ({self.place.rpartition(', ')[2] if ', line ' in self.place else self.place})"


class Wording:
    """False as long as nothing was translated."""

    def __init__(self) -> None:
        self._keys: dict[KeyPath, _Written] = {}
        self._files: dict[str, KeyPath] = {}
        self._words: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._keys)

    def learn(
        self,
        sources: Mapping[KeyPath, KeyPath],
        place_of: Callable[[KeyPath], str],
        files: Mapping[str, KeyPath],
        words: Mapping[str, str],
    ) -> None:
        """Take note of a translation.

        Args:
            sources: The user's key for each of ours.
            place_of: Where one of the user's keys stands.
            files: Our key for each single file that is named.
            words: The user's word for each key that messages name without its section.
        """
        self._keys |= {ours: _Written(".".join(theirs), place_of(theirs)) for ours, theirs in sources.items()}
        self._files |= files
        self._words |= words

    def forget(self, key: KeyPath) -> None:
        """It has since been set by our name."""
        self._keys.pop(key, None)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            if self:
                error.args = (self._restate(str(error)),)
            raise

    def _restate(self, text: str) -> str:
        whole = {_spelt(ours): written for ours, written in self._keys.items() if not _is_word(_spelt(ours))}
        whole |= {f"`{ours[0]}`": written for ours, written in self._keys.items() if len(ours) == 1}
        names = sorted({*whole, *self._words}, key=len, reverse=True)

        def restated(match: re.Match[str]) -> str:
            if (written := whole.get(match[0])) is None:
                return self._words[match[0]]
            return written.key if text[: match.start()].endswith(f"{written.place}: ") else str(written)

        # A word of a path is the user's own.
        result = re.sub(rf"(?<![\w./\\'-])(?:{'|'.join(map(re.escape, names))})(?![\w/\\'-]|\.\w)", restated, text)
        for file, ours in self._files.items():
            if file in text and ours in self._keys:
                result += f"\n{self._keys[ours].place}: {self._keys[ours].key} names {file}."
        return result


def _spelt(key: KeyPath) -> str:
    """As the checks name it."""
    return f"{'.'.join(key[:-1])}: entry {key[-1]}" if key[-1].isdecimal() else ".".join(key)


def _is_word(name: str) -> bool:
    """Such as `train`, which a sentence may hold without meaning the key."""
    return name.isalpha() and name.islower()

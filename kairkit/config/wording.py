"""Restating messages in the keys that the user wrote, where the options were translated from other ones."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from kairkit.config.schema import KeyPath
from kairkit.core.errors import InputError, RunError

logger = logging.getLogger("train")


@dataclass
class Wording:
    """False as long as nothing was translated."""

    place_of: Callable[[KeyPath], str] = str
    """The file and line of one of the user's keys."""
    sources: dict[KeyPath, KeyPath] = field(default_factory=dict)
    """The user's key for each of ours."""
    files: dict[str, KeyPath] = field(default_factory=dict)
    """Our key for each single file that is named."""
    words: Mapping[str, str] = field(default_factory=dict)
    """The user's word for each of ours that messages use without a section."""
    foreign: set[KeyPath] = field(default_factory=set)
    """All keys that the user's format has, written or not."""

    def __bool__(self) -> bool:
        return bool(self.sources)

    def advice_on(self, key: KeyPath) -> str | None:
        """For a key that is none of ours, if it was given after the translation in the words from before it."""
        key = tuple(":".join(key).split(":"))
        if key not in self.foreign:
            return None
        ours = [_spelt(our) for our, theirs in self.sources.items() if theirs == key]
        instead = f", or as kairkit's {ours[0]}" if len(ours) == 1 else ""
        return f"is a key of the translated file, so change it there or with --force_yml{instead}."

    @contextmanager
    def in_messages(self) -> Iterator[None]:
        """Errors and warnings. The rest of the log tells of our options, whose values may differ too."""
        logger.addFilter(self._restate_warning)
        try:
            yield
        except (InputError, RunError) as error:
            if self:
                error.args = (self._restated(str(error)) + self._sources_of_files(str(error)),)
            raise
        finally:
            logger.removeFilter(self._restate_warning)

    def _restate_warning(self, record: logging.LogRecord) -> bool:
        if self and record.levelno == logging.WARNING:
            record.msg, record.args = self._restated(record.getMessage()), ()
        return True

    def _restated(self, text: str) -> str:
        keys = {_spelt(ours): theirs for ours, theirs in self.sources.items() if not _is_word(_spelt(ours))}
        keys |= {f"`{ours[0]}`": theirs for ours, theirs in self.sources.items() if len(ours) == 1}
        names = "|".join(map(re.escape, sorted({*keys, *self.words}, key=len, reverse=True)))

        def theirs(match: re.Match[str]) -> str:
            if match[0] not in keys:
                return self.words[match[0]]
            key, place = ".".join(keys[match[0]]), self.place_of(keys[match[0]])
            if text.endswith(f"{place}: ", 0, match.start()):
                return key
            return f"{key} ({place.rpartition(', ')[2] if ', line ' in place else place})"

        # A part of a path is the user's own, and after "kairkit's" our key is meant.
        return re.sub(rf"(?<![\w./\\'-])(?<!kairkit's )(?:{names})(?![\w/\\'-]|\.\w)", theirs, text)

    def _sources_of_files(self, text: str) -> str:
        named = (
            (file, self.sources[ours]) for file, ours in self.files.items() if file in text and ours in self.sources
        )
        return "".join(f"\n{self.place_of(key)}: {'.'.join(key)} names {file}." for file, key in named)


def _spelt(key: KeyPath) -> str:
    """As the checks name it."""
    return f"{'.'.join(key[:-1])}: entry {key[-1]}" if key[-1].isdecimal() else ".".join(key)


def _is_word(name: str) -> bool:
    """Such as `train`, which a sentence may hold without meaning the key."""
    return name.isalpha() and name.islower()

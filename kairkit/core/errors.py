"""Failures that reach the user as one message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Wrong options or input. The message names the file, the key and the cause. Exit status 2."""


class UnknownName(InputError, NotImplementedError):
    """A name that selects nothing. KAIR's callers catch `NotImplementedError`."""


class RunError(RuntimeError):
    """A run cannot go on, for a known reason such as a full disk. Exit status 1."""


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The candidate that `word` most likely misspells, ignoring case."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    """The sentence to add to a message about an unknown name, with its leading space."""
    return suggesting(nearest(word, candidates, cutoff), otherwise)


def suggesting(guess: object, otherwise: str = "") -> str:
    """`did_you_mean` for a guess that was made in another way."""
    return f' Did you mean "{guess}"?' if guess else f" {otherwise}".rstrip()


def some(items: Iterable[object], limit: int = 5) -> str:
    """A list for a message: `a, b, c and 12 more`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install the '{extra}' extra: pip install \".[{extra}]\" in the kairkit folder."
        ) from error

"""Failures that reach the user as one message, without a traceback."""

import difflib
import errno
import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from types import ModuleType

# torch has a type only for a GPU's lack of memory. This is how its other reports begin, and no file's name can.
_ALLOCATION_FAILED = re.compile(
    r"\[enforce fail at alloc_cpu\.cpp|std::bad_alloc|(CUDA error:|MPS backend) out of memory"
    r"|unable to mmap .*\(12\)$"
)


class InputError(ValueError):
    """Wrong options or input. The message names the file, the key and the cause. Exit status 2."""


class UnknownName(InputError, NotImplementedError):
    """A name that selects nothing. KAIR's callers catch `NotImplementedError`."""


class RunError(RuntimeError):
    """A run cannot go on, for a known reason such as a full disk. Exit status 1."""


def raise_faults(faults: Sequence[str]) -> None:
    """All that is wrong with the options, at once."""
    if len(faults) > 1:
        raise InputError(f"{len(faults)} faults in the options:" + "".join(f"\n  {fault}" for fault in faults))
    if faults:
        raise InputError(faults[0])


def is_out_of_memory(error: BaseException) -> bool:
    """Imports nothing: a library that has raised is loaded already."""
    torch, cv2 = sys.modules.get("torch"), sys.modules.get("cv2")
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if cv2 and isinstance(error, cv2.error):
        return getattr(error, "code", None) == cv2.Error.StsNoMem
    if type(error) is RuntimeError:
        return bool(_ALLOCATION_FAILED.match(str(error)))
    return isinstance(error, MemoryError) or bool(torch and isinstance(error, torch.OutOfMemoryError))


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that would otherwise blame the file."""
    if is_out_of_memory(error):
        raise error


def raised_by(error: BaseException) -> str:
    """`module:function` of the innermost Python code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return f"{frames[-1].f_globals.get('__name__')}:{frames[-1].f_code.co_name}" if frames else ""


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

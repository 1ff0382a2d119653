"""Values that never change in place: atoms, and tuples and their like, which may hold objects that do."""

import datetime
import enum
import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

PLAIN = frozenset({type(None), bool, int, float, str})

COMMON = frozenset({dict, OrderedDict, list, set})
"""Each layer holds some fifteen of these, mostly empty, so they are told first, by their exact type."""

# By name: the type, and the ways to a plain value and back.
ATOMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind.__name__: (kind, str, kind) for kind in (complex, Decimal, Fraction, PurePosixPath, PureWindowsPath)},
    **{
        kind.__name__: (kind, kind.isoformat, kind.fromisoformat)
        for kind in (datetime.datetime, datetime.date, datetime.time)
    },
    "timedelta": (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda v: datetime.timedelta(*v)),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda v: range(*v)),
    "path": (type(Path()), str, Path),
    "dtype": (torch.dtype, lambda dtype: dtype, lambda dtype: dtype),
    "device": (torch.device, str, torch.device),
}
ATOM_NAMES = {kind: name for name, (kind, _, _) in ATOMS.items()}


def _record(kind: Any, *items: Any) -> Any:
    if not issubclass(kind, tuple):
        raise TypeError(kind)
    return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)


def _member(kind: Any, name: Any) -> Any:
    if not issubclass(kind, enum.Enum):
        raise TypeError(kind)
    return kind[name] if isinstance(name, str) else kind(name)


def _method(owner: Any, name: str) -> Any:
    """Not of paths, arrays and the like, with which a file could reach outside the task."""
    method = getattr(owner, name)
    outward = is_atom(owner) or isinstance(owner, np.ndarray | torch.Tensor | types.FunctionType)
    if outward or getattr(method, "__self__", None) is not owner or (name.startswith("__") and name != "__call__"):
        raise TypeError(name)
    return method


# By name: how each is made again from its `parts`. None calls what it is given, since that comes from a file.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "size": lambda *items: torch.Size(items),
    "record": _record,
    "frozenset": lambda *items: frozenset(items),
    "slice": slice,
    "enum": _member,
    "method": _method,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **dict(keywords)),
    "weak": weakref.ref,
}
UNMAKEABLE = (AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class Content:
    """What an object holds that has no identity of its own, such as a tensor's numbers."""

    value: Any


def is_atom(value: Any) -> bool:
    return type(value) in PLAIN or type(value) in ATOM_NAMES or isinstance(value, np.generic | np.dtype)


def parts(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """For a composite, its name in `COMPOSITES` and the arguments that make it."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return kind.__name__.lower(), tuple(value)
    if isinstance(value, enum.Enum):
        return "enum", (kind, value.name if value.name in kind.__members__ else value.value)
    if isinstance(value, tuple):
        return "record", (kind, *value)
    if kind is slice:
        return "slice", (value.start, value.stop, value.step)
    if kind is functools.partial:
        return "partial", (value.func, value.args, tuple(value.keywords.items()))
    if kind is weakref.ref and value() is not None:
        return "weak", (value(),)
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        owner = value.__self__
        if not isinstance(owner, types.ModuleType | None):
            return "method", (owner, getattr(value, "__name__", ""))
    return None


def objects_in(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """The objects that a value is or holds, each with its place in it."""
    is_common = type(value) in COMMON
    if not is_common and (is_atom(value) or isinstance(value, Content)):
        return
    if is_common or (composite := parts(value)) is None:
        yield place, value
        return
    name, items = composite
    for index, item in enumerate(items, -1 if name == "record" else 0):
        if type(item) not in PLAIN:
            yield from objects_in(item, f"{place}[{'?' if name == 'frozenset' else index}]")


def same(one: Any, other: Any) -> bool:
    """Equal values, around the very same objects."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if is_atom(one):
        return repr(one) == repr(other)  # tells 0.0 from -0.0, and takes NaN for itself
    ours, theirs = parts(one), parts(other)
    if ours is None or theirs is None:
        return False
    return len(ours[1]) == len(theirs[1]) and all(map(same, ours[1], theirs[1]))

"""The classes and functions that saved state may name: the task's own, those that it holds, and some usual ones."""

import enum
import re
import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

from kairkit.engine.tracking.objects import BIT_GENERATORS, CONTAINERS, GENERATORS, HOLDERS, Objects
from kairkit.engine.wrapper import Wrapper

_USUAL = (*CONTAINERS, *HOLDERS, *GENERATORS, *BIT_GENERATORS, Counter, int, float, str, bool, Wrapper, np.ndarray)
_TORCHS = (
    nn, nn.functional, prune, torch.optim, torch.optim.lr_scheduler, swa_utils, torch.distributions, torch.quasirandom,
    torch.return_types, torch.utils.hooks,
)  # fmt: skip
_FOLDER_OF_USER = re.compile(r"^kairkit_user_\w+\.")  # it changes when the project moves


def nameable(objects: Objects, held: Iterable[Any]) -> dict[str, Any]:
    """By a key that is the same in the next process."""
    kinds = list(dict.fromkeys(base for target in held for base in type(target).__mro__))
    usual = (*_USUAL, torch.Tensor, nn.Parameter)
    named: dict[str, Any] = {f"{kind.__module__.partition('.')[0]}:{kind.__name__}": kind for kind in usual}
    own = [sys.modules.get(kind.__module__) for kind in kinds if objects.is_own(kind.__module__)]
    for module in dict.fromkeys((*_TORCHS, *filter(None, own))):
        prefix = _FOLDER_OF_USER.sub("", module.__name__)
        named |= {f"{prefix}:{name}": code for name, code in _code_in(module, objects, depth=2)}
    for owner in (swa_utils.SWALR, torch.optim.lr_scheduler.CyclicLR):  # an instance holds one of these
        statics = {name: member for name, member in vars(owner).items() if isinstance(member, staticmethod)}
        named |= {f"torch:{owner.__name__}.{name}": member.__func__ for name, member in statics.items()}
    for kind in kinds:
        if objects.is_open(kind):
            key = f"{_FOLDER_OF_USER.sub('', kind.__module__)}:{kind.__qualname__}"
            while named.setdefault(key, kind) is not kind:  # classes that are made at run time share names
                key += "'"
    return named


def _code_in(holder: Any, objects: Objects, depth: int) -> Iterator[tuple[str, Any]]:
    """What a file defines or imports, and likewise the user's modules and classes among those."""
    for name, value in list(vars(holder).items()):
        if name.startswith("__"):
            continue
        if issubclass(type(value), type):  # in Python 3.10, `isinstance` takes `list[int]` for a class
            if objects.is_open(value) or issubclass(value, tuple | enum.Enum):
                yield name, value
            home = value.__module__
        elif isinstance(value, types.ModuleType):
            home = value.__name__
        else:
            is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
            if is_function and (holder is nn.functional or objects.is_own(value.__module__ or "builtins")):
                yield name, value
            continue
        if depth > 1 and objects.is_own(home):
            yield from ((f"{name}.{inner}", code) for inner, code in _code_in(value, objects, depth - 1))

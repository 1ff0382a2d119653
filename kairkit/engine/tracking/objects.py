"""Objects that change in place, each seen as slots that can be read and written without replacing it."""

import argparse
import dataclasses
import enum
import functools
import random
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kairkit.engine.tracking.values import COMMON, Content, is_atom, parts

Slot = tuple[str, Any]
"""`(".", name)` for an attribute, `("[]", key)` for an entry, `("cell", name)` in a closure, or one of those below."""
ITEMS, KEYS, VALUES, TRAINABLE, HOOKS, CLASS, STATE, DEFAULTS = (
    ("", name) for name in ("items", "keys", "values", "requires_grad", "hooks", "class", "state", "defaults")
)
GONE: Any = Content(None)
"""The value of a slot that is no longer there."""

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
BIT_GENERATORS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
CONTAINERS = (list, deque, set, bytearray, OrderedDict, defaultdict, dict)
HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
PLAIN_IN_TORCH = ("torch.nn.utils.", "torch.distributions.", "torch.quasirandom", "torch.utils.hooks")
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.MethodDescriptorType)


class Objects:
    """Tells which objects can be looked into: data, torch's parts, and instances of the user's own classes."""

    def __init__(self, task: object) -> None:
        homes = {kind.__module__.partition(".")[0] for kind in type(task).__mro__}
        self._homes = homes - sys.stdlib_module_names - {"torch"}
        self._open: dict[type, bool] = {}

    def is_own(self, module: str) -> bool:
        return module.partition(".")[0] in self._homes or not _is_library(module)

    def is_open(self, kind: type) -> bool:
        """Whether attributes and members are all that an instance holds."""
        if kind not in self._open:
            known = issubclass(kind, (nn.Module, Optimizer, LRScheduler, *CONTAINERS, *HOLDERS))
            known = known or kind.__module__.startswith(PLAIN_IN_TORCH)
            known = known or dataclasses.is_dataclass(kind) or self.is_own(kind.__module__)
            native = any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in _bases(kind))
            self._open[kind] = known and not native and not issubclass(kind, torch.jit.ScriptModule)
        return self._open[kind]

    def is_opaque(self, value: Any) -> bool:
        """Whether it may hold state that can be neither read nor written."""
        if type(value) in COMMON or is_atom(value) or parts(value) or isinstance(value, (*_CODE, Tensor)):
            return False
        return not (_is_generator(value) or _is_array(value) or self.is_open(type(value)) or _has_state_dict(value))

    def is_foreign_code(self, value: Any) -> bool:
        if issubclass(type(value), type | types.FunctionType):
            return not self.is_own(_home_of(value))
        return isinstance(value, _CODE)

    def read(self, target: Any) -> dict[Slot, Any]:
        if type(target) in COMMON and not getattr(target, "__dict__", None):
            return _members(target)
        if isinstance(target, Tensor):
            return _read_tensor(target)
        if _is_array(target):
            return {VALUES: Content(target)} if target.flags.writeable else {}
        if _is_generator(target):
            return {STATE: Content(_generator_state(target))}
        if isinstance(target, _CODE):
            return self._read_code(target)
        if not self.is_open(type(target)):
            return {STATE: Content(target.state_dict())} if _has_state_dict(target) else {}
        slots = _members(target) | {(".", name): value for name, value in _attributes(target).items()}
        if isinstance(target, nn.Module):  # a lazy or a parametrised layer changes it
            slots[CLASS] = type(target)
        is_helper = _has_state_dict(target) and not isinstance(target, nn.Module | Optimizer | LRScheduler)
        if is_helper and (closed := [slot for slot, value in slots.items() if self.is_opaque(value)]):
            slots = {slot: value for slot, value in slots.items() if slot not in closed}
            slots[STATE] = Content(target.state_dict())  # its author knows how to save those
        return slots

    def _read_code(self, code: Any) -> dict[Slot, Any]:
        """A class's variables, and what a function keeps between calls."""
        if self.is_foreign_code(code):
            return {}
        if isinstance(code, type):
            if issubclass(code, enum.Enum | pydantic.BaseModel | tuple):
                return {}
            left_out = (*_disowned(code), "not_saved", "declarations", "generators")
            return {
                (".", name): value
                for name, value in vars(code).items()
                if not (name.startswith(("__", "_abc_")) or name in left_out or hasattr(type(value), "__get__"))
            }
        slots: dict[Slot, Any] = {DEFAULTS: code.__defaults__} | {(".", n): v for n, v in vars(code).items()}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
            with suppress(ValueError):  # not assigned yet
                slots["cell", name] = cell.cell_contents
        return slots


def is_empty_dict(slots: Mapping[Slot, Any]) -> bool:
    """True of most objects, as each layer has a dozen dicts for hooks."""
    return len(slots) == 1 and slots.get(KEYS) == ()


def write(target: Any, changes: Mapping[Slot, Any]) -> None:
    if isinstance(target, dict):
        _write_entries(target, changes)
    for slot, value in changes.items():
        how, name = slot
        if how == ".":
            _write_attribute(target, name, value)
        elif how == "cell" and value is not GONE:
            target.__closure__[target.__code__.co_freevars.index(name)].cell_contents = value
        elif slot == ITEMS:
            base: Any = next(kind for kind in CONTAINERS if isinstance(target, kind))
            base.clear(target)
            (base.update if base is set else base.extend)(target, value)
        elif slot == VALUES:
            _write_values(target, value.value)
        elif slot == TRAINABLE and value is not GONE and target.is_leaf:
            target.requires_grad_(value)
        elif slot == HOOKS:
            (target._backward_hooks or {}).clear()
            for hook in () if value is GONE or not target.requires_grad else value:
                target.register_hook(hook)
        elif slot == CLASS and issubclass(value, nn.Module):
            object.__setattr__(target, "__class__", value)
        elif slot == DEFAULTS:
            target.__defaults__ = value
        elif slot == STATE and value is not GONE:
            _write_state(target, value.value)


def recipe(target: Any) -> Any:
    """What `blank` needs besides the class."""
    if isinstance(target, Tensor):
        return Content(target.detach())
    if isinstance(target, np.ndarray):
        return Content(target)
    if isinstance(target, np.random.Generator):
        return type(target.bit_generator)
    if isinstance(target, torch.Generator):
        return target.device
    if isinstance(target, deque):
        return target.maxlen
    return target.default_factory if isinstance(target, defaultdict) else None


def blank(kind: Any, given: Any) -> Any:
    """An object for `write` to fill. No constructor of the user's runs."""
    if kind is nn.Parameter:
        return nn.Parameter(given.value, requires_grad=False)
    if kind in (Tensor, np.ndarray):
        return given.value
    if kind is np.random.Generator:
        return kind(next(bits for bits in BIT_GENERATORS if bits is given)())
    if kind is torch.Generator:
        return kind(given)
    if kind in GENERATORS:
        return kind()
    base: Any = next((base for base in (*CONTAINERS, types.SimpleNamespace) if issubclass(kind, base)), object)
    made = base.__new__(kind)
    if base is deque:
        deque.__init__(made, (), given)
    elif base is defaultdict:
        made.default_factory = given
    elif issubclass(kind, Optimizer):
        Optimizer.__setstate__(made, {"defaults": {}, "state": defaultdict(dict)})
    return made


@functools.cache
def _is_library(module: str) -> bool:
    top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    return top in {"torch", *sys.stdlib_module_names} or bool({"site-packages", "dist-packages"} & {*Path(file).parts})


def _home_of(code: Any) -> str:
    """A wrapper takes the `__module__` of the function that it wraps."""
    return code.__module__ if isinstance(code, type) else code.__globals__.get("__name__", "")


def _bases(kind: type) -> Iterator[type]:
    return (base for base in kind.__mro__ if base not in (object, types.SimpleNamespace, *CONTAINERS))


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _is_generator(value: Any) -> bool:
    return type(value) in GENERATORS


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _write_state(target: Any, state: Any) -> None:
    if isinstance(target, np.random.Generator):
        target.bit_generator.state = state
    elif isinstance(target, random.Random):
        target.setstate(state)
    elif _is_generator(target):
        target.set_state(state)
    else:
        target.load_state_dict(state)


def _read_tensor(tensor: Tensor) -> dict[Slot, Any]:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return {}
    slots: dict[Slot, Any] = {VALUES: Content(tensor.detach()), TRAINABLE: tensor.is_leaf and tensor.requires_grad}
    if tensor.is_leaf and tensor._backward_hooks:
        slots[HOOKS] = tuple(tensor._backward_hooks.values())
    return slots | {(".", name): value for name, value in vars(tensor).items() if not name.startswith("_dynamo")}


def _members(target: Any) -> dict[Slot, Any]:
    if type(target) in (OrderedDict, dict) and not target:
        return {KEYS: ()}
    if isinstance(target, dict):
        entries = (OrderedDict if isinstance(target, OrderedDict) else dict).items(target)  # type: ignore[arg-type]
        slots: dict[Slot, Any] = {("[]", key): value for key, value in entries}
        return slots | {KEYS: tuple(key for _, key in slots)}
    if isinstance(target, set):
        return {ITEMS: frozenset(target)}
    return {ITEMS: tuple(target)} if isinstance(target, CONTAINERS) else {}


def _attributes(target: Any) -> dict[str, Any]:
    found = dict(vars(target)) if type(target).__dictoffset__ else {}
    for base in _bases(type(target)):
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # not assigned yet
                    found[name] = member.__get__(target)
    left_out = _left_out(target, found)
    return {name: value for name, value in found.items() if name not in left_out}


def _disowned(kind: type) -> list[str]:
    lists = (vars(base).get("not_saved", ()) for base in kind.__mro__)
    return [name for names in lists for name in ([names] if isinstance(names, str) else names)]


def _left_out(target: Any, names: Collection[str]) -> Collection[str]:
    """What its class disowns, and what torch keeps for its own bookkeeping or derives at each pass."""
    left_out = _disowned(type(target))
    if isinstance(target, nn.parallel.DistributedDataParallel):
        left_out += {*names} - {"_modules", "training"}
    elif isinstance(target, nn.Module):
        left_out += [name.rpartition("_")[0] for name in target._parameters if name.endswith(("_orig", "_g"))]
    elif isinstance(target, Optimizer):
        left_out += [name for name in names if name == "step" or name.startswith("_optimizer_")]
    return left_out


def _write_attribute(target: Any, name: str, value: Any) -> None:
    """Past any `__setattr__`: a module's would file the value elsewhere, and a frozen dataclass's refuse it."""
    member = getattr(type(target), name, None)
    if isinstance(target, type) or isinstance(member, types.MemberDescriptorType):
        setter: Any = type if isinstance(target, type) else object
        with suppress(AttributeError):
            setter.__delattr__(target, name) if value is GONE else setter.__setattr__(target, name, value)
    elif value is GONE:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value


def _write_entries(target: Any, changes: Mapping[Slot, Any]) -> None:
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
    entries = dict(base.items(target)) | {key: value for (how, key), value in changes.items() if how == "[]"}
    base.clear(target)
    for key in changes.get(KEYS, entries):
        if (value := entries.get(key, GONE)) is not GONE:
            base.__setitem__(target, key, value)


def _write_values(target: Any, values: Any) -> None:
    if values is None:  # a lazy layer's tensor, before its first pass
        target.data = target.data.new_empty(0)
        target.__class__ = nn.UninitializedParameter if isinstance(target, nn.Parameter) else nn.UninitializedBuffer
        return
    if nn.parameter.is_lazy(target):
        target.materialize(values.shape, dtype=values.dtype)
    fits = (target.shape, target.dtype) == (values.shape, values.dtype)
    if isinstance(target, np.ndarray):
        if not fits:
            target.resize(values.shape, refcheck=False)
        target[...] = values
    elif fits and target.layout == torch.strided and 0 not in target.stride():
        target.data.copy_(values)
    else:
        target.data = values.to(target.device)

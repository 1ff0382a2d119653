"""Everyday Python values as tensors and plain containers, which `torch.load(weights_only=True)` accepts."""

import hashlib
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


class NotPlain(TypeError):
    """The value is not data that can be stored without pickling code."""


def pack(value: Any) -> Any:
    """A copy on the CPU. Every value but a number or a string becomes `(tag, content)`."""
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind not in "biuf":
            raise NotPlain(value.dtype)
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return "tensor" if value.is_cpu else "device", value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return type(value).__name__, [(pack(key), pack(item)) for key, item in value.items()]
    if isinstance(value, deque):
        return "deque", (value.maxlen, [pack(item) for item in value])
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return name, [pack(item) for item in value]
    if isinstance(value, torch.Generator | np.random.RandomState):
        return "set_state", pack(value.get_state())
    if isinstance(value, np.random.Generator):
        return "bit_generator", pack(value.bit_generator.state)
    if isinstance(value, random.Random):
        return "setstate", pack(value.getstate())
    raise NotPlain(type(value))


def pack_members(members: Mapping[str, Any]) -> dict[str, Any]:
    """Pack the values that are data, and leave out the others."""
    packed = {}
    for name, value in members.items():
        try:
            packed[name] = pack(value)
        except (NotPlain, RecursionError):
            continue
    return packed


def unpack(packed: Any, device: torch.device, current: Any = None) -> Any:
    """Undo `pack`. Generators, default dicts and tensors are refilled in place if `current` is given."""
    if not isinstance(packed, tuple):
        return packed
    tag, content = packed
    if tag in ("tensor", "device"):
        if isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (content.shape, content.dtype):
            current.detach().copy_(content)  # an optimiser may hold this very tensor
            return current
        return content.to(device) if tag == "device" else content
    if tag in ("array", "scalar"):
        return content.numpy() if tag == "array" else content.numpy()[()]
    if tag == "deque":
        return deque((unpack(item, device) for item in content[1]), content[0])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](unpack(item, device) for item in content)
    if tag in ("set_state", "setstate", "bit_generator"):
        if tag == "bit_generator" and current is not None:
            current.bit_generator.state = unpack(content, device)
        elif current is not None:
            getattr(current, tag)(unpack(content, device))
        return current
    before = current if isinstance(current, Mapping) else {}
    items = {(name := unpack(key, device)): unpack(item, device, before.get(name)) for key, item in content}
    if isinstance(current, defaultdict):
        return defaultdict(current.default_factory, items)
    return _MAPPINGS.get(tag, dict)(items)


def fingerprint(packed: Any) -> bytes:
    if isinstance(packed, torch.Tensor):
        content = packed.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return hashlib.sha256(f"{packed.dtype}{packed.shape}".encode() + content).digest()
    if isinstance(packed, list | tuple | dict):
        items = packed.items() if isinstance(packed, dict) else packed
        return hashlib.sha256(b",".join(fingerprint(item) for item in items)).digest()
    return repr(packed).encode()

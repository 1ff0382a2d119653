"""Values as tensors and plain containers, which `torch.load(weights_only=True)` accepts.

An object that the task had at its start is named by its key, so it stays the same object. One made since is
described, and can be made again if its class has a key too. Nothing is ever imported on a file's word.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kairkit.core.backends import to_device
from kairkit.engine.tracking.graph import SMALLEST_ID, Graph
from kairkit.engine.tracking.objects import GENERATORS, GONE, VALUES, Slot, blank, recipe, write
from kairkit.engine.tracking.values import ATOM_NAMES, ATOMS, COMPOSITES, PLAIN, UNMAKEABLE, Content, parts
from kairkit.engine.tracking.views import Owners, make_view


class NotKept(Exception):
    """A value that cannot be described. Its argument is the object at fault."""


class Missing(Exception):
    """A saved value names something that the task no longer has."""


class Encoder:
    def __init__(self, graph: Graph, keys: Mapping[int, str], held: Mapping[int, Any]) -> None:
        """`held` are the task's objects by id. Memory that some of them share is shared again."""
        self.graph, self.keys, self.held = graph, keys, held
        self.owners = Owners(sorted(held.values(), key=lambda target: id(target) not in keys))
        self.room: float = math.inf
        """Bytes of tensors and arrays that may still be taken."""
        self.made: list[Any] = []
        """For each new object its class, what `blank` needs, and its slots."""
        self._numbers: dict[int, tuple[int, Any]] = {}  # holding the object keeps its id from being used again

    def slot(self, slot: Slot, value: Any) -> tuple[Any, Any]:
        """All of it, or `NotKept` and nothing."""
        count, room = len(self.made), self.room
        try:
            return self._encode(slot), self._encode(value)
        except (NotKept, RecursionError) as error:
            del self.made[count:]
            self.room = room
            self._numbers = {key: entry for key, entry in self._numbers.items() if entry[0] < count}
            raise NotKept(error.args[0] if isinstance(error, NotKept) else value) from None

    def _encode(self, value: Any) -> Any:
        if type(value) is int and value >= SMALLEST_ID and value in self.held:
            return "id", self._encode(self.held[value])
        if type(value) in PLAIN:
            return value
        if type(value) in ATOM_NAMES:
            return "atom", ATOM_NAMES[type(value)], ATOMS[ATOM_NAMES[type(value)]][1](value)
        if isinstance(value, np.generic):
            return "scalar", _array_bytes(value)
        if isinstance(value, np.dtype):
            return "dtype", _array_bytes(np.empty(0, value))
        if isinstance(value, Content):
            return self._content(value)
        if composite := parts(value):
            if composite[0] == "method" and not _is_found_again(value, *composite[1]):
                raise NotKept(value)
            return "of", composite[0], [self._encode(item) for item in composite[1]]
        return ("at", self.keys[id(value)]) if id(value) in self.keys else ("made", self._describe(value))

    def _content(self, content: Content) -> Any:
        if content is GONE:
            return ("gone",)
        if isinstance(content.value, Tensor | np.ndarray):
            self.room -= math.prod(content.value.shape) * content.value.itemsize
            if self.room < 0:
                raise NotKept(content.value)
        if isinstance(content.value, Tensor):
            return "tensor", content.value.to("cpu", copy=True), not content.value.is_cpu
        if isinstance(content.value, np.ndarray):
            return "array", _array_bytes(content.value)
        return "content", self._encode(content.value)

    def _describe(self, value: Any) -> int:
        if id(value) not in self._numbers:
            kind, objects = type(value), self.graph.objects
            is_data = kind in (Tensor, torch.nn.Parameter, np.ndarray, *GENERATORS) and not objects.is_opaque(value)
            if id(kind) not in self.keys or not (is_data or objects.is_open(kind)):
                raise NotKept(value)
            number = len(self.made)
            self._numbers[id(value)] = number, value
            self.made.append(None)
            slots = [(slot, item) for slot, item in self.graph.read(value).items() if slot != VALUES]
            view = self.owners.view(value)
            given = ("view", self._encode(view[0]), *view[1:]) if view else self._encode(recipe(value))
            self.made[number] = self._encode(kind), given, [(self._encode(s), self._encode(item)) for s, item in slots]
        return self._numbers[id(value)][0]


class Decoder:
    def __init__(self, known: Mapping[str, Any], made: Sequence[Any], device: torch.device, then: torch.device) -> None:
        """`device` is the task's now, and `then` the one that it had when it was saved."""
        self.known, self.made, self.device, self.then = known, made, device, then
        self._objects: dict[int, Any] = {}

    def slot(self, pair: tuple[Any, Any]) -> tuple[Slot, Any]:
        """All of it, or `Missing`."""
        count = len(self._objects)
        try:
            return self._decode(pair[0]), self._decode(pair[1])
        except Missing:
            self._objects = dict(list(self._objects.items())[:count])
            raise

    def name_of(self, pair: tuple[Any, Any]) -> Slot:
        """For a message about a slot that is `Missing`."""
        try:
            return self._decode(pair[0])
        except Missing:
            return "", None

    def _decode(self, encoded: Any) -> Any:
        match encoded:
            case ("atom", "device", plain) if self.then != self.device and plain != "cpu":
                return self.device
            case ("atom", name, plain):
                return ATOMS[name][2](plain)
            case ("scalar", data):
                return _array(data)[()]
            case ("dtype", data):
                return _array(data).dtype
            case ("gone",):
                return GONE
            case ("tensor", tensor, on_device):
                # A run on the CPU does not tell what belongs on the device. Single numbers mix with any device's
                # tensors, and bytes may be a generator's state.
                on_device |= self.then.type == "cpu" and tensor.ndim > 0 and tensor.dtype != torch.uint8
                return Content(to_device(tensor.clone(), self.device) if on_device else tensor.clone())
            case ("array", data):
                return Content(_array(data))
            case ("content", inner):
                return Content(self._decode(inner))
            case ("of", name, items):
                arguments = [self._decode(item) for item in items]
                try:
                    return COMPOSITES[name](*arguments)
                except UNMAKEABLE:  # a method or an enum's member was renamed
                    raise Missing from None
            case ("at", key):
                if key not in self.known:
                    raise Missing
                return self.known[key]
            case ("id", target):
                return id(self._decode(target))
            case ("view", owner, shape, strides, offset):
                return Content(make_view(self._decode(owner), shape, strides, offset))
            case ("made", number):
                return self._make(number)
        return encoded

    def _make(self, number: int) -> Any:
        if number not in self._objects:
            kind, given, slots = self.made[number]
            made = self._objects[number] = blank(self._decode(kind), self._decode(given))
            write(made, {self._decode(slot): self._decode(value) for slot, value in slots})
        return self._objects[number]


def _is_found_again(method: Any, owner: Any, name: str) -> bool:
    try:
        return bool(COMPOSITES["method"](owner, name) == method)
    except UNMAKEABLE:
        return False


def _array_bytes(array: Any) -> Tensor:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def _array(data: Tensor) -> np.ndarray:
    return np.load(io.BytesIO(data.numpy().tobytes()), allow_pickle=False)

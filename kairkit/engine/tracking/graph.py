"""Every object that can be reached from a task, each once, with the shortest way to it."""

import re
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch.optim import Optimizer

from kairkit.engine.discovery import find
from kairkit.engine.tracking.objects import CLASS, KEYS, Objects, Slot
from kairkit.engine.tracking.values import COMMON, PLAIN, objects_in
from kairkit.optim.schedules import Schedule

SMALLEST_ID = 2**32
"""From here on a number may be an `id`, which is another in each process."""

_HOOK = re.compile(r"(?<=_hooks)\[.*")
_MODULE_DICTS = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


class TrackedTask(Protocol):
    device: Any
    stepper: Any
    state: Any


@dataclass
class Node:
    target: Any
    path: str
    """As in Python, from the task: `.losses[0].calls`. A member of a set has no lasting place, and is `[?]`."""
    slots: dict[Slot, Any]


class Graph:
    def __init__(self, task: TrackedTask) -> None:
        self.task, self.objects = task, Objects(task)

    def read(self, target: Any) -> dict[Slot, Any]:
        """Without the engine's own parts, and the moments of the optimisers, which have files."""
        if target is self.task.stepper or target is self.task.state or type(target) is Schedule:
            return {}
        slots = self.objects.read(target)
        if isinstance(target, Optimizer) and any(target is own for own in find(self.task, Optimizer).values()):
            del slots[".", "state"]
        return slots

    def walk(self, skipped: Container[int] = ()) -> dict[int, Node]:
        """By `id`. Ways through optimisers, which a test does not build, come late, and those through sets last."""
        nodes: dict[int, Node] = {}
        usual, late, last = deque([("", self.task)]), deque[tuple[str, Any]](), deque[tuple[str, Any]]()
        while usual or late or last:
            path, target = (usual or late or last).popleft()
            if id(target) not in nodes and id(target) not in skipped:
                node = nodes[id(target)] = Node(target, path, self.read(target))
                if type(target) in COMMON and not target and len(node.slots) == 1:
                    continue
                queue = late if isinstance(target, Optimizer) else usual
                for way, child in self._children(node):
                    (last if "[?]" in way else queue).append((way, child))
        return nodes

    def _children(self, node: Node) -> Iterator[tuple[str, Any]]:
        for number, (slot, value) in enumerate(node.slots.items()):
            if type(value) not in PLAIN and slot != CLASS:
                place = f"[#{number}]" if node.path.endswith("_hooks") else place_of(slot, number)  # not by their ids
                yield from objects_in(value, node.path + place)
        if node.slots and type(node.target) not in COMMON and not isinstance(node.target, type):
            for number, base in enumerate(type(node.target).__mro__):
                if self.objects.is_own(base.__module__):
                    yield f"{node.path}.__class__{'.__base__' * number}", base


def place_of(slot: Slot, number: int = 0) -> str:
    how, key = slot
    if how == "[]":
        lasts = next(objects_in(key), None) is None and not (type(key) is int and key >= SMALLEST_ID)
        return f"[{key!r}]" if lasts else f"[#{number}]"
    return f".{key}" if how else ".keys()" if slot == KEYS else ""


def spelled(path: str) -> str:
    """A path as its author would write it."""
    path = _MODULE_DICTS.sub(r".\1", _HOOK.sub("", path)).replace(".__base__", "").replace(".__class__", "")
    return f"self{path}"

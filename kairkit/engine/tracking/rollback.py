"""Undoing what a block of code does to a task."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.engine.tracking.fingerprints import fingerprint
from kairkit.engine.tracking.graph import Graph, Node
from kairkit.engine.tracking.objects import GENERATORS, GONE, VALUES, Slot, is_empty_dict, write
from kairkit.engine.tracking.values import Content, same

_STATISTICS = ("['running_mean']", "['running_var']", "['num_batches_tracked']")


class Rollback:
    """Holds a copy of the task's tensors on the CPU, and puts everything back in place when the block ends."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._undone: set[tuple[int, Slot]] | None = None
        self.kept_any = False

    def __enter__(self) -> "Rollback":
        self._nodes = self._graph.walk()
        for node in self._nodes.values():
            node.slots = {slot: _copy(value) for slot, value in node.slots.items()}
        return self

    def keep_what_follows(self) -> None:
        """From here on a change stays, unless it is a side effect or to something that has changed already."""
        self._undone = {(key, slot) for key, node in self._nodes.items() for slot in self._changed(node)}

    def keep_all(self) -> None:
        self._nodes = {}

    def __exit__(self, kind: object, *_: object) -> None:
        changes = {key: changed for key, node in self._nodes.items() if (changed := list(self._changed(node)))}
        kept = self._kept(changes) if kind is None else set()
        self.kept_any = bool(kept)
        for key, changed in changes.items():
            node = self._nodes[key]
            write(node.target, {slot: node.slots.get(slot, GONE) for slot in changed if (key, slot) not in kept})
        self._nodes = {}

    def _kept(self, changes: dict[int, list[Slot]]) -> set[tuple[int, Slot]]:
        """Draws and BatchNorm's statistics are side effects of looking, unless other weights were loaded with them."""
        if self._undone is None:
            return set()
        late = {(key, slot) for key, changed in changes.items() for slot in changed} - self._undone
        loaded = any(isinstance(self._nodes[key].target, nn.Parameter) and slot == VALUES for key, slot in late)
        return {
            (key, slot)
            for key, slot in late
            if not isinstance(self._nodes[key].target, GENERATORS)
            and (loaded or not self._nodes[key].path.endswith(_STATISTICS))
        }

    def _changed(self, node: Node) -> Iterator[Slot]:
        now = self._graph.read(node.target)
        if is_empty_dict(now) and is_empty_dict(node.slots):
            return iter(())
        return (slot for slot in node.slots | now if not _is_as(now.get(slot, GONE), node.slots.get(slot, GONE)))


def _copy(value: Any) -> Any:
    if not isinstance(value, Content):
        return value
    return Content(value.value.to("cpu", copy=True) if isinstance(value.value, Tensor) else copy.deepcopy(value.value))


def _is_as(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if now is GONE or then is GONE or not (isinstance(now, Content) and isinstance(then, Content)):
        return same(now, then)
    if isinstance(now.value, Tensor) and now.value.layout == torch.strided and _are_equal(now.value, then.value):
        return True  # far quicker than a checksum, which NaN needs
    return fingerprint(now.value) == fingerprint(then.value)


def _are_equal(now: Tensor, then: Tensor) -> bool:
    return now.dtype == then.dtype and torch.equal(now.cpu(), then)

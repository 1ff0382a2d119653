"""What has changed in a task since its start, and making the same changes to a task that has just started.

What has not changed is left to the task's constructor, and so follows the options and the code.
"""

import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from kairkit.engine.tracking.encoding import Decoder, Encoder, Missing, NotKept
from kairkit.engine.tracking.fingerprints import CONNECTION, fingerprint, of_opaque
from kairkit.engine.tracking.graph import Graph, Node, place_of, spelled
from kairkit.engine.tracking.names import nameable
from kairkit.engine.tracking.objects import GONE, ITEMS, KEYS, VALUES, Slot, is_empty_dict, write
from kairkit.engine.tracking.values import PLAIN, Content, objects_in, same

_ALWAYS_SAVED = object()  # in place of a value at the start, it equals no later one


class Start:
    """A task as it stands now. `filed` gives the ids of the tensors and parameter groups that other files keep."""

    def __init__(self, graph: Graph, filed: Callable[[], Container[int]]) -> None:
        self._graph, self._filed = graph, filed
        nodes, filed_now = _with_lasting_places(graph.walk()), filed()
        self._nodes = nodes
        self._named = nameable(graph.objects, (node.target for node in nodes.values()))
        opaque = {key for key, node in nodes.items() if graph.objects.is_opaque(node.target)}
        self._followed = nodes.keys() - opaque
        self._opaque = {key: of_opaque(nodes[key].target, self._followed) for key in opaque}
        is_weight = _among(
            [n.slots[VALUES].value for key, n in nodes.items() if key in filed_now and VALUES in n.slots]
        )
        for key, node in nodes.items():
            if key in filed_now or not is_empty_dict(node.slots):
                node.slots = {s: self._mark(v, is_weight) for s, v in node.slots.items() if _is_ours(key, s, filed_now)}

    def forget_values(self) -> None:
        """For a task that may have trained already: every number counts as changed."""
        for node in self._nodes.values():
            plain = (slot for slot, mark in node.slots.items() if next(objects_in(mark), None) is None)
            node.slots |= dict.fromkeys(() if node.path.startswith(".opt") else plain, _ALWAYS_SAVED)

    def changes(self, left_out: Collection[str] = (), room: float = math.inf) -> tuple[dict[str, Any], dict[str, str]]:
        """What to save, and by path the type of whatever cannot be.

        `left_out` are attributes of the task itself. `room` is the most bytes of tensors to take.
        """
        nodes, filed = self._graph.walk(), self._filed()
        encoder = self._encoder(nodes, room)
        changed: dict[str, list[Any]] = defaultdict(list)
        constants, lost = self._constants(), {}
        for key, node in nodes.items():
            if self._may_have_changed_inside(key):
                lost[node.path] = type(node.target).__name__
            if (start := self._nodes.get(key)) is None or (is_empty_dict(node.slots) and is_empty_dict(start.slots)):
                continue
            # Hooks are numbered as they come, so another process knows none by its key.
            renumbered = node.path.endswith("_hooks") and not same(node.slots.get(KEYS), start.slots.get(KEYS))
            marks = {} if renumbered else start.slots
            for slot, value in (dict.fromkeys(marks, GONE) | node.slots).items():
                if not _is_ours(key, slot, filed) or _is_as_marked(value, marks.get(slot, _ALWAYS_SAVED)):
                    continue
                constants.pop(start.path + place_of(slot), None)
                if not node.path and slot[1] in left_out:
                    continue
                try:
                    changed[start.path].append(encoder.slot(slot, value))
                except NotKept as error:
                    if error.args[0] is not value or of_opaque(value, self._followed) != CONNECTION:
                        lost[node.path + place_of(slot)] = type(error.args[0]).__name__
        return self._saved(changed, encoder) | {"constants": constants}, lost

    def tensor_marks(self) -> dict[str, str]:
        """By path, the fingerprints of the tensors and arrays that no file keeps."""
        marks = {node.path: node.slots.get(VALUES) for node in self._nodes.values()}
        return {path: mark.value for path, mark in marks.items() if isinstance(mark, Content)}

    def tensors(self, room: float) -> dict[str, Any]:
        """For `apply`: the values of those, as far as `room` bytes go."""
        encoder, changed = self._encoder({}, room), {}
        for node in self._nodes.values():
            if isinstance(node.slots.get(VALUES), Content):
                with suppress(NotKept):
                    changed[node.path] = [encoder.slot(VALUES, self._graph.read(node.target)[VALUES])]
        return self._saved(changed, encoder)

    def _saved(self, changed: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
        return {"changed": dict(changed), "made": encoder.made, "device": str(self._graph.task.device)}

    def _encoder(self, nodes: Mapping[int, Node], room: float) -> Encoder:
        keys = {id(code): key for key, code in self._named.items()} | {k: n.path for k, n in self._nodes.items()}
        encoder = Encoder(self._graph, keys, {key: node.target for key, node in nodes.items()})
        encoder.room = room
        return encoder

    def apply(self, saved: Mapping[str, Any], device: torch.device, spared: Container[int] = ()) -> list[str]:
        """Make the saved changes, except to `spared` objects. Returns the names of those that find no place."""
        known = self._named | {node.path: node.target for node in self._nodes.values()}
        decoder, missing = Decoder(known, saved["made"], device, torch.device(saved.get("device", device))), []
        for path, pairs in saved["changed"].items():
            if path not in known or self._graph.objects.is_foreign_code(known[path]):
                missing.append(spelled(path))
                continue
            changes: dict[Slot, Any] = {}
            for pair in pairs:
                try:
                    changes.update([decoder.slot(pair)])
                except Missing:
                    missing.append(spelled(path + place_of(decoder.name_of(pair))))
            if id(known[path]) not in spared:
                write(known[path], changes)
            if path.endswith("_hooks") and (taken := [key for key in changes.get(KEYS, ()) if type(key) is int]):
                RemovableHandle.next_id = max(RemovableHandle.next_id, max(taken) + 1)
        return missing

    def other_constants(self, saved: Mapping[str, Any]) -> list[str]:
        """The numbers that training never changed, and that the constructor has now made otherwise."""
        now = self._constants()
        return [spelled(path) for path, mark in saved["constants"].items() if now.get(path, mark) != mark]

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """What happens inside counts as part of the start, since a resume does it again."""
        before = self._graph.walk()
        yield
        after, filed = _with_lasting_places(self._graph.walk()), self._filed()
        for key in before.keys() - after.keys():
            self._nodes.pop(key, None)
        self._nodes |= {key: Node(node.target, node.path, {}) for key, node in after.items() if key not in before}
        for key in after.keys() & self._nodes.keys():
            start, now, old = self._nodes[key], after[key], before[key].slots if key in before else {}
            if "._modules[" in now.path:  # its layer may have moved up
                start.path = now.path
            for slot in old.keys() - now.slots.keys():
                start.slots.pop(slot, None)
            for slot, value in now.slots.items():
                is_new = slot not in old or not (isinstance(value, Content) or same(value, old[slot]))
                if is_new and _is_ours(key, slot, filed):
                    start.slots[slot] = self._mark(value, _among([]))

    def _mark(self, value: Any, is_weight: Callable[[Any], bool]) -> Any:
        if isinstance(value, Content):
            # A copy of a network, such as a teacher, would on a resume be a copy of the trained one.
            return _ALWAYS_SAVED if is_weight(value.value) else Content(fingerprint(value.value))
        if type(value) in PLAIN:
            return value
        return value if all(id(inner) in self._nodes for _, inner in objects_in(value)) else _ALWAYS_SAVED

    def _may_have_changed_inside(self, key: int) -> bool:
        then = self._opaque.get(key, CONNECTION)
        if then == CONNECTION or key not in self._nodes:
            return False
        return (now := of_opaque(self._nodes[key].target, self._followed)) is None or now not in (then, CONNECTION)

    def _constants(self) -> dict[str, Any]:
        """Tensors and numbers at the start, but not the options, nor the sizes that each layer keeps."""
        found = {}
        for node in self._nodes.values():
            if is_empty_dict(node.slots) or node.path.startswith((".opt[", ".opt_train")):
                continue
            for slot, mark in node.slots.items():
                if slot == VALUES and isinstance(mark, Content):
                    found[node.path] = mark.value
                elif "._modules[" not in node.path and _is_numbers(slot, mark):
                    found[node.path + place_of(slot)] = fingerprint(repr(mark))
        return found


def _with_lasting_places(nodes: dict[int, Node]) -> dict[int, Node]:
    return {key: node for key, node in nodes.items() if "[?]" not in node.path}


def _is_ours(key: int, slot: Slot, filed: Container[int]) -> bool:
    """Files keep a tensor's values, and a parameter group's settings."""
    return key not in filed or not (slot in (VALUES, KEYS) or (slot[0] == "[]" and slot[1] != "params"))


def _is_as_marked(value: Any, mark: Any) -> bool:
    if isinstance(value, Content) and isinstance(mark, Content):
        return value is not GONE and mark.value is not None and fingerprint(value.value) == mark.value
    return same(value, mark)


def _is_numbers(slot: Slot, value: Any) -> bool:
    items = value if type(value) is tuple else (value,)
    return (slot[0] != "" or slot == ITEMS) and bool(items) and all(isinstance(i, numbers.Number) for i in items)


def _among(tensors: list[Tensor]) -> Callable[[Any], bool]:
    """Whether a value equals one of `tensors`. Only those of its shape are hashed."""

    @functools.cache
    def fingerprints(shape: torch.Size) -> set[str | None]:
        return {fingerprint(tensor) for tensor in tensors if tensor.shape == shape}

    def is_among(value: Any) -> bool:
        return isinstance(value, Tensor) and bool(alike := fingerprints(value.shape)) and fingerprint(value) in alike

    return is_among

"""Generated nestings of state: each comes back whole and in place, and each can be rolled back."""

import collections
import datetime
import io
import pathlib
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kairkit.engine.tracking.changes import Start
from kairkit.engine.tracking.graph import Graph
from models.model_base import ModelBase
from tests.support.state_tasks import Box, Frozen, Pair, Phase, Ramp, Slotted, Weighted

CPU = torch.device("cpu")


def slotted(item):
    made = Slotted()
    made.count = item
    return made


def module(item):
    made = nn.Module()
    made.held = item
    return made


def attribute(name):
    return (lambda holder: getattr(holder, name)), (lambda holder, item: setattr(holder, name, item))


def entry(key):
    return (lambda holder: holder[key]), (lambda holder, item: holder.__setitem__(key, item))


# By name: how to make one around an item, to get the item, and to replace it if that can be done in place.
HOLDERS = {
    "list": (lambda item: [None, item], *entry(1)),
    "dict": (lambda item: {("a", 1): item}, *entry(("a", 1))),
    "defaultdict": (lambda item: collections.defaultdict(list, {Phase.WARM: item}), *entry(Phase.WARM)),
    "deque": (lambda item: collections.deque([item], 3), *entry(0)),
    "userdict": (lambda item: collections.UserDict(a=item), *entry("a")),
    "namespace": (lambda item: types.SimpleNamespace(a=item), *attribute("a")),
    "helper": (Box, *attribute("inner")),
    "slots": (slotted, *attribute("count")),
    "module": (module, *attribute("held")),
    "tuple": (lambda item: (1, item), lambda holder: holder[1], None),
    "namedtuple": (lambda item: Pair(item, None), lambda holder: holder.count, None),
    "frozen": (Frozen, lambda holder: holder.count, None),
}


def in_place(action):
    def change(value):
        with torch.no_grad():
            action(value)
        return value

    return change


# By name: how to make one, to change it, and to see all of it.
LEAVES = {
    "int": (lambda: 2**70, lambda n: n + 1, repr),
    "float": (lambda: 0.0, lambda x: -x if repr(x) == "0.0" else float("nan"), repr),
    "bytes": (lambda: b"", lambda b: b + b"\xff", repr),
    "enum": (lambda: Phase.WARM, lambda _: Phase.MAIN, repr),
    "path": (lambda: pathlib.Path("a"), lambda path: path / "b", repr),
    "date": (lambda: datetime.date(2020, 1, 1), lambda day: day + datetime.timedelta(1), repr),
    "scalar": (lambda: np.float32(1), lambda x: x / np.float32(3), lambda x: (x, x.dtype)),
    "set": (set, in_place(lambda s: s.add(len(s))), sorted),
    "counter": (collections.Counter, in_place(lambda c: c.update("aab")), repr),
    "array": (lambda: np.zeros((2, 3), "uint16").T, in_place(lambda a: np.add(a, 1, out=a)), repr),
    "tensor": (lambda: torch.ones(2, dtype=torch.bfloat16), in_place(lambda t: t.mul_(3)), repr),
    "growing": (lambda: torch.ones(1), lambda t: torch.cat([t, t + 1]), repr),
    "parameter": (lambda: nn.Parameter(torch.ones(2)), in_place(lambda p: p.add_(1).requires_grad_(False)), repr),
    "loss": (Weighted, in_place(lambda m: m.eval().w.add_(1)), lambda m: (m.w.item(), m.training)),
    "ramp": (Ramp, in_place(lambda m: m()), lambda m: (m.calls, m.total.item())),
    "numpy": (lambda: np.random.default_rng(0), in_place(lambda g: g.random()), lambda g: g.bit_generator.state),
    "python": (lambda: random.Random(0), in_place(lambda g: g.gauss(0, 1)), lambda g: g.getstate()),
    "torch": (torch.Generator, in_place(lambda g: torch.rand(1, generator=g)), lambda g: g.get_state().tolist()),
}

CHAINS = st.tuples(st.lists(st.sampled_from(list(HOLDERS)), max_size=5), st.sampled_from(list(LEAVES)), st.booleans())
SEEDED = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def build(names, leaf):
    return HOLDERS[names[0]][0](build(names[1:], leaf)) if names else LEAVES[leaf][0]()


def change(value, names, leaf):
    if not names:
        return LEAVES[leaf][1](value)
    make, get, put = HOLDERS[names[0]]
    if (inner := change(get(value), names[1:], leaf)) is get(value):
        return value
    return make(inner) if put is None else put(value, inner) or value


def objects(value, names):
    return [value, *objects(HOLDERS[names[0]][1](value), names[1:])] if names else [value]


class Task(ModelBase):
    """A chain is there from the start, or else `late`. Another attribute shares each one."""

    def __init__(self, chains):
        super().__init__({"gpu_ids": None})
        self.chains = chains
        for number, (names, leaf, late) in enumerate(chains):
            self.keep(number, None if late else build(names, leaf))

    def keep(self, number, value):
        vars(self).update({f"a{number}": value, f"b{number}": [value]})

    def step(self):
        for number, (names, leaf, _) in enumerate(self.chains):
            value = getattr(self, f"a{number}")
            self.keep(number, change(build(names, leaf) if value is None else value, names, leaf))

    def objects(self):
        held = (getattr(self, f"a{number}") for number in range(len(self.chains)))
        return [[] if value is None else objects(value, chain[0]) for value, chain in zip(held, self.chains)]

    def view(self):
        chains = zip(self.objects(), self.chains)
        return [([*map(type, found)], found and LEAVES[chain[1]][2](found[-1])) for found, chain in chains]


def survivors(before, after):
    """Which of the objects that can change in place are still the same ones."""
    pairs = (pair for chains in zip(before, after) for pair in zip(*chains))
    return [old is new for old, new in pairs if type(old).__module__ not in ("pathlib", "pathlib._local")]


def through_a_file(saved):
    torch.save(saved, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@SEEDED
@given(st.lists(CHAINS, min_size=1, max_size=3), st.integers(1, 3))
def test_any_nesting_comes_back_in_place(chains, steps):
    whole, resumed = Task(chains), Task(chains)
    starts = [Start(Graph(task), set) for task in (whole, resumed)]
    at_start = whole.objects(), resumed.objects()
    for _ in range(steps):
        whole.step()
    saved, lost = starts[0].changes()
    assert resumed.view() != whole.view()
    assert (lost, starts[1].apply(through_a_file(saved), CPU), starts[1].other_constants(saved)) == ({}, [], [])
    assert survivors(at_start[1], resumed.objects()) == survivors(at_start[0], whole.objects())
    for number, (names, _, _) in enumerate(chains):
        if names and HOLDERS[names[0]][2]:
            assert getattr(resumed, f"b{number}")[0] is getattr(resumed, f"a{number}")
    for _ in range(2):
        assert resumed.view() == whole.view()
        whole.step()
        resumed.step()


@SEEDED
@given(st.lists(CHAINS, min_size=1, max_size=3), st.integers(0, 1))
def test_any_nesting_is_rolled_back_in_place(chains, steps):
    task = Task(chains)
    for _ in range(steps):
        task.step()
    view, held = task.view(), task.objects()
    with task.state.undone_afterwards():
        task.step()
        task.step()
    assert task.view() == view
    assert all(survivors(held, task.objects()))


def test_members_of_a_set_are_not_mistaken_for_one_another():
    def made():
        task = Task([])
        task.boxes = {Box(number) for number in range(5)}
        return task, Start(Graph(task), set)

    (whole, start), (resumed, again) = made(), made()
    next(box for box in whole.boxes if box.inner == 2).inner = 9
    again.apply(through_a_file(start.changes()[0]), CPU)
    assert sorted(box.inner for box in resumed.boxes) == [0, 1, 3, 4, 9]


@pytest.mark.parametrize(
    "value",
    [
        *(("at", key) for key in ("os:system", "subprocess:Popen", "torch:load")),
        ("of", "method", [("at", ".function"), "__globals__"]),
        ("of", "method", [("atom", "path", "file"), "unlink"]),
        ("of", "record", [("at", ".function")]),
        ("of", "enum", [("at", ".function"), 1]),
    ],
)
def test_saved_state_can_neither_name_foreign_code_nor_call_any(value):
    task = Task([])
    task.function = lambda *_: pytest.fail("called")
    saved = {"changed": {"": [(("of", "tuple", [".", "hook"]), value)]}, "made": []}
    assert Start(Graph(task), set).apply(saved, CPU) == ["self.hook"]
    assert not hasattr(task, "hook")

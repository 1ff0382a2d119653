"""What a release offered is still there: each module, name, argument and option in `tests/releases/`."""

import ast
import importlib
import inspect
import json
from functools import reduce

import pytest

from tests.support.harness import ROOT
from tools.list_release import option_keys

RELEASES = sorted((ROOT / "tests" / "releases").glob("*.txt"))
LINES = list(dict.fromkeys(line for path in RELEASES for line in path.read_text(encoding="utf-8").splitlines()))
MODULES = [line for line in LINES if ":" not in line and " " not in line]


def released_signature(arguments):
    """Parsed, and never run."""
    parsed, kinds = ast.parse(f"def _({arguments}: ...").body[0].args, inspect.Parameter
    positional = [(a, kinds.POSITIONAL_ONLY) for a in parsed.posonlyargs]
    positional += [(a, kinds.POSITIONAL_OR_KEYWORD) for a in parsed.args]
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults
    found = [(*pair, default) for pair, default in zip(positional, defaults)]
    found += [(parsed.vararg, kinds.VAR_POSITIONAL, None)]
    found += [(a, kinds.KEYWORD_ONLY, default) for a, default in zip(parsed.kwonlyargs, parsed.kw_defaults)]
    found += [(parsed.kwarg, kinds.VAR_KEYWORD, None)]
    return [kinds(a.arg, kind, default=ast.literal_eval(d) if d else kinds.empty) for a, kind, d in found if a]


def broken_calls(function, arguments):
    """How a call that suited the released `arguments` could fail now, or mean something else."""
    then, now = released_signature(arguments), inspect.signature(function).parameters
    for place, old in enumerate(then):
        new = now.get(old.name)
        if new is None or new.kind != old.kind:
            yield f"{old.name} is gone"
        elif old.kind <= old.POSITIONAL_OR_KEYWORD and list(now).index(old.name) != place:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and (new.default is new.empty or old.default not in (..., new.default)):
            yield f"{old.name} has another default"
    for new in now.values():
        optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if not optional and new.name not in [old.name for old in then]:
            yield f"{new.name} is newly required"


@pytest.mark.parametrize("name", MODULES)
def test_a_released_module_has_all_its_names_and_arguments(name):
    module = importlib.import_module(name)
    for line in (line.partition(":")[2] for line in LINES if line.startswith(f"{name}:")):
        path, _, arguments = line.partition("(")
        value = reduce(getattr, path.split("."), module)
        if arguments and hasattr(value, "released") and any(broken_calls(value, arguments)):
            value = value.released  # a name with two signatures, which tests/models/test_basicblock.py calls both ways
        assert not arguments or list(broken_calls(value, arguments)) == [], line


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda a, b=1, c=2, *, key=None: 0, None),
        (lambda a, *, key=None: 0, "b is gone"),
        (lambda a, c=2, b=1, *, key=None: 0, "b has moved"),
        (lambda a, b=2, *, key=None: 0, "b has another default"),
        (lambda a, b=1, *, key=None, c: 0, "c is newly required"),
    ],
)
def test_a_changed_signature_is_noticed(function, fault):
    assert next(broken_calls(function, "a, b=1, *, key=None)"), None) == fault


def test_every_released_option_and_built_in_name_is_still_declared():
    declared = set(option_keys(json.loads((ROOT / "options" / "schema.json").read_text(encoding="utf-8"))))
    released = [line.removeprefix("option ") for line in LINES if line.startswith("option ")]
    with_names = {key.partition("=")[0] for key in declared if "=" in key}
    # A key that lists no values any more takes any number.
    widened = {key for key in released if key[-1].isdigit() and key.partition("=")[0] in declared - with_names}
    assert len(released) > 300 and [key for key in released if key not in declared | widened] == []

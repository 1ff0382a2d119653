"""From a program's values to what the commands take: layers of options, assignments and paths."""

import inspect
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kairkit.config import basicsr
from kairkit.config.json_file import MAX_DEPTH
from kairkit.config.layers import Layers
from kairkit.config.user_code import chooses_by_name, reference_to
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.core.project import project_folder

OptionSource = StrPath | Mapping[str, Any]
Changes = Mapping[str, Any]

_DICT_NAME = "options"  # stands in for the file's name: in messages, and as the default `task`


def layers_of(options: OptionSource | None, project: StrPath | None = None) -> tuple[Layers, str | None]:
    """The merged options, and the name of their source."""
    layers = Layers("changes", project_folder(path_of(project, "project")))
    if isinstance(options, Mapping):
        values = _plain(options, (_DICT_NAME,))
        if dotted := [key for key in values if "." in key]:
            raise InputError(f'options: "{dotted[0]}" is written as a change. Give it in `changes`, or nest it.')
        values.pop("recursive", None)  # as a run's saved options have it
        if basicsr.recognises(values):
            layers.add_translated(values, _DICT_NAME)
        else:
            layers.add_extended(values, Path(), _DICT_NAME)
            layers.add(values, _DICT_NAME)
        return layers, _DICT_NAME
    if (path := path_of(options, "options", "a path or a dict")) is not None:
        layers.add_file(Path(path))
    return layers, path


@contextmanager
def options_of(options: OptionSource | None, project: StrPath | None = None) -> Iterator[tuple[Layers, str | None]]:
    """`layers_of`, for a block whose errors are to name the keys as the file does."""
    layers, name = layers_of(options, project)
    with layers.wording.in_messages():
        yield layers, name


def assignments_of(changes: Changes | None) -> list[str]:
    if not isinstance(changes, Mapping | None):
        raise InputError(f'changes: should be a dict such as {{"train.total_iter": 1000}}, not {_shown(changes)}.')
    plain = _plain(changes or {}, ("changes",))
    if wrong := [key for key in plain if "=" in key]:
        raise InputError(f'changes: "{wrong[0]}" is no key. Write it as {{"train.total_iter": 1000}}.')
    return [f"{key}={json.dumps(value)}" for key, value in plain.items()]


def path_of(value: object, argument: str, expected: str = "a path") -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{argument}: should be {expected}, not {_shown(value)}.")
    return os.path.expanduser(os.fsdecode(value))


def is_one_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def paths_of(values: Any, argument: str) -> list[str]:
    """From one path or from several."""
    listed = list(values) if isinstance(values, Iterable) and not is_one_path(values) else [values]
    if not listed or None in listed:
        raise InputError(f"{argument}: is required: a path or a list of paths.")
    return [str(path_of(value, argument, "a path or a list of paths")) for value in listed]


def _plain(value: Any, where: tuple[str, ...]) -> Any:
    """A copy that JSON can hold, with a name in place of each class or function."""
    dotted = ".".join(filter(None, where[1:]))  # a list adds a level without a key
    place = f"{where[0]}: {dotted}".removesuffix(": ")
    if len(where) > MAX_DEPTH:
        raise InputError(f"{where[0]}: options may nest {MAX_DEPTH} levels at most.")
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise InputError(f"{place}: a key should be text, not {_shown(wrong[0])}.")
        return {key: _plain(member, (*where, key)) for key, member in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(member, (*where, "")) for member in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    chooses = chooses_by_name(dotted.rpartition(".")[2])
    if chooses and (inspect.isclass(value) or inspect.isroutine(value)):
        return reference_to(value)
    if (type(value).__module__, type(value).__name__) == ("torch", "device"):
        return str(value)
    if hasattr(value, "tolist") and not callable(value):  # NumPy's and torch's numbers
        return _plain(value.tolist(), where)
    if isinstance(value, str | int | float | None):
        return value
    if chooses:
        raise InputError(
            f"{place}: should be a name, a class or a function, not {_shown(value)}. Its arguments are options."
        )
    raise InputError(f"{place}: should be a JSON value or a path, not {_shown(value)}.")


def _shown(value: object) -> str:
    return repr(value)[:80] if isinstance(value, str | int | float | list) else f"a {type(value).__name__}"

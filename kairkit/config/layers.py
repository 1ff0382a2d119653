"""Merging options from `default.json` files, extended files, the file itself and `--set`."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kairkit.config.json_file import MAX_DEPTH, read_json
from kairkit.config.schema import KeyPath
from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError
from kairkit.core.files import real_path, user_path


class Layers:
    """Merged options that remember where each key was written. Mappings merge key by key; all else replaces."""

    def __init__(self, assignments_from: str = "--set", project: Path | None = None) -> None:
        self.assignments_from = assignments_from
        self.project = project
        """With one, a file is the project's own: it inherits nothing, and none of its keys is ours to take out."""
        self.written: set[KeyPath] = set()
        """The keys that are not only among the assignments."""
        self.values: dict[str, Any] = {}
        self.origins: dict[KeyPath, str] = {}
        self.files: list[Path] = []

    def add_file(self, path: Path, _extending: tuple[Path, ...] = (), _inherit: bool = True) -> None:
        """Merge a file, after all that it inherits. Each file counts once."""
        resolved = real_path(path)
        if resolved in _extending:
            raise InputError(f"{_extending[-1]}: extends: these files extend each other in a circle, by {path}.")
        if len(_extending) > MAX_DEPTH:
            raise InputError(f"{path}: extends: a chain may have {MAX_DEPTH} files at most.")
        if resolved in self.files:
            return
        values, lines = read_json(path, repeats_allowed=self.project is not None)
        if self.project:
            self.files.append(resolved)
            self.add(values, str(path), resolved.parent, lines)
            return
        chain = (*_extending, resolved)
        is_root = isinstance(values.get("root"), bool) and values.pop("root")
        if values.pop("recursive", True) is not False and not is_root and _inherit:
            for default in reversed(list(_defaults_above(resolved))):
                if default not in chain:
                    self.add_file(default, chain, _inherit=False)
        self.add_extended(values, resolved.parent, f"{path}, line {lines.get(('extends',))}", chain)
        values.pop("$schema", None)
        self.files.append(resolved)
        self.add(values, str(path), resolved.parent, lines)

    def add_extended(self, values: dict[str, Any], folder: Path, source: str, _chain: tuple[Path, ...] = ()) -> None:
        """Take the key `extends` out of `values`, and merge the files that it names."""
        extended = values.pop("extends", None) or []
        for name in extended if isinstance(extended, list) else [extended]:
            parent = folder / user_path(str(name))
            if not os.path.isfile(parent):
                raise InputError(f"{source}: extends: there is no file {parent}.")
            self.add_file(parent, _chain)

    def add_assignment(self, assignment: str) -> None:
        """Merge one `a.b=VALUE`, where VALUE is JSON, or else text."""
        name, equals, text = assignment.partition("=")
        keys = name.strip().split(".")
        if not equals or not all(keys) or len(keys) + text.count("{") > MAX_DEPTH:
            raise InputError(
                f"{self.assignments_from} {assignment}: write it as section.key=VALUE, such as train.total_iter=1000."
            )
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        for key in reversed(keys):
            value = {key: value}
        self.add(value, self.assignments_from)

    def add(
        self, values: Mapping[str, Any], source: str, folder: Path = Path(), lines: Mapping[KeyPath, int] | None = None
    ) -> None:
        """Merge `values`, whose `file.py:Name` references start at `folder`."""

        def merge(target: dict[str, Any], layer: Mapping[str, Any], above: KeyPath) -> None:
            for key, value in layer.items():
                path = (*above, key)
                if source != self.assignments_from:
                    self.written.add(path)
                if source != self.assignments_from or path not in self.origins or not isinstance(value, Mapping):
                    self.origins[path] = f"{source}, line {lines[path]}" if lines and path in lines else source
                if _names_entries(value) and isinstance(target.get(key), list):
                    entries = {str(number): entry for number, entry in enumerate(target[key])}
                    if beyond := value.keys() - entries.keys():
                        raise InputError(
                            f"{source}: {'.'.join(path)}.{min(beyond)}: the list has only {len(entries)} entries, "
                            "counted from 0."
                        )
                    merge(entries, value, path)
                    target[key] = list(entries.values())
                elif isinstance(value, Mapping):
                    if not isinstance(target.get(key), dict):
                        target[key] = {}
                    merge(target[key], value, path)
                elif any("\0" in text for text in (value if isinstance(value, list) else [value]) if type(text) is str):
                    raise InputError(f"{self.origins[path]}: {'.'.join(path)}: holds a NUL character. Remove it.")
                else:
                    target[key] = _anchor(value, folder)

        merge(self.values, values, ())

    def origin(self, path: KeyPath) -> str:
        """Where a key was written, or else the section that lacks it."""
        for candidate in (path, path[-1:], *(path[:length] for length in range(len(path) - 1, 0, -1))):
            if candidate in self.origins:
                return self.origins[candidate]
        return str(self.files[-1]) if self.files else "options"


def _names_entries(value: Any) -> bool:
    """Whether this changes a list by position, as `--set train.G_losses.0.weight=2` does."""
    return isinstance(value, Mapping) and bool(value) and all(key.isdecimal() for key in value)


def _defaults_above(path: Path) -> Iterator[Path]:
    for folder in path.parents:
        default = folder / "default.json"
        if default != path and os.path.isfile(default):
            yield default
            if read_json(default)[0].get("root") is True:
                return


def _anchor(value: Any, folder: Path) -> Any:
    """Make `file.py:Name` absolute, so that it means the same in the copy that a run folder keeps."""
    if isinstance(value, list) and any(isinstance(item, str | Mapping) for item in value):
        return [_anchor(item, folder) for item in value]
    if isinstance(value, Mapping):
        return {key: _anchor(item, folder) for key, item in value.items()}
    if isinstance(value, str) and is_reference(value):
        file, _, name = value.rpartition(":")
        if file.endswith(".py") and name.isidentifier():
            return f"{real_path(folder / user_path(file))}:{name}"
    return value

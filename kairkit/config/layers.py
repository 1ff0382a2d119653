"""Merging options from `default.json` files, extended files, the file itself and `--set`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from kairkit.config import basicsr
from kairkit.config.json_file import MAX_DEPTH, read_json
from kairkit.config.schema import KeyPath
from kairkit.config.user_code import is_reference
from kairkit.config.wording import Wording
from kairkit.config.yaml_file import SUFFIXES, is_yaml, read_change, read_yaml
from kairkit.core.errors import InputError
from kairkit.core.files import real_path, user_path

_FORCED = "--force_yml"


class Layers:
    """Merged options that remember where each key was written. Mappings merge key by key; all else replaces."""

    def __init__(self, assignments_from: str = "--set", project: Path | None = None, processes: int = 0) -> None:
        self.assignments_from = assignments_from
        self.project = project
        """With one, a file is the project's own: it inherits nothing, and none of its keys is ours to take out."""
        self.processes = processes
        """How many a launcher other than torch's has started, for a file that counts samples for each."""
        self.wording = Wording()
        """What a translated file calls our keys."""
        self.written: set[KeyPath] = set()
        """The keys that are not only among the assignments."""
        self.values: dict[str, Any] = {}
        self.origins: dict[KeyPath, str] = {}
        self.files: list[Path] = []

    def add_file(
        self, path: Path, _extending: tuple[Path, ...] = (), _inherit: bool = True, *, forced: Iterable[str] = ()
    ) -> None:
        """Merge a file, after all that it inherits. Each file counts once. `forced` are `a:b=VALUE` in its own keys."""
        resolved = real_path(path)
        if resolved in _extending:
            raise InputError(f"{_extending[-1]}: extends: these files extend each other in a circle, by {path}.")
        if len(_extending) > MAX_DEPTH:
            raise InputError(f"{path}: extends: a chain may have {MAX_DEPTH} files at most.")
        if resolved in self.files:
            return
        values, lines = _read(path, repeats_allowed=self.project is not None)
        if is_yaml(path) and basicsr.recognises(values) and not self.project:
            self.files.append(resolved)
            self.add_translated(values, str(path), resolved.parent, lines, forced)
        else:
            if not self.project:
                self._add_inherited(values, path, lines, _extending, _inherit)
            self.files.append(resolved)
            self.add(values, str(path), resolved.parent, lines)
            self._force(forced)

    def _force(self, changes: Iterable[str]) -> None:
        for change in changes:
            self.add(_nested(*read_change(change)), _FORCED)

    def add_translated(
        self,
        values: Mapping[str, Any],
        source: str,
        folder: Path = Path(),
        lines: Mapping[KeyPath, int] | None = None,
        forced: Iterable[str] = (),
    ) -> None:
        """`add` for options in BasicSR's keys."""
        theirs = Layers()
        theirs.files.append(Path(source))
        theirs.add(values, source, folder, lines)
        theirs._force(forced)
        launched = int(os.environ.get("WORLD_SIZE") or 0) if "RANK" in os.environ else self.processes
        ours, wording = basicsr.translate(theirs.values, theirs.place_of, launched)
        self.add(ours, source)
        self.origins |= {key: theirs.place_of(its) for key, its in wording.sources.items() if key in self.origins}
        self.wording = wording

    def _add_inherited(
        self, values: dict[str, Any], path: Path, lines: dict[KeyPath, int], extending: tuple[Path, ...], inherit: bool
    ) -> None:
        resolved = real_path(path)
        chain = (*extending, resolved)
        is_root = isinstance(values.get("root"), bool) and values.pop("root")
        if values.pop("recursive", True) is not False and not is_root and inherit:
            for default in reversed(list(_defaults_above(resolved))):
                if default not in chain:
                    self.add_file(default, chain, _inherit=False)
        self.add_extended(values, resolved.parent, f"{path}, line {lines.get(('extends',))}", chain)
        values.pop("$schema", None)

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
        self.add(_nested(keys, value), self.assignments_from)

    def add(
        self, values: Mapping[str, Any], source: str, folder: Path = Path(), lines: Mapping[KeyPath, int] | None = None
    ) -> None:
        """Merge `values`, whose `file.py:Name` references start at `folder`."""
        is_change = source in (self.assignments_from, _FORCED)

        def merge(target: dict[str, Any], layer: Mapping[str, Any], above: KeyPath) -> None:
            for key, value in layer.items():
                path = (*above, key)
                if not is_change:
                    self.written.add(path)
                if not isinstance(value, Mapping):
                    self.wording.sources.pop(path, None)  # it is now set by our name
                if not is_change or path not in self.origins or not isinstance(value, Mapping):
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
        """As `place_of`, but a key that was copied into a section is found at the top level."""
        return self.place_of(path[-1:] if path not in self.origins and path[-1:] in self.origins else path)

    def place_of(self, path: KeyPath) -> str:
        """Where a key was written, or else the section that lacks it."""
        for length in range(len(path), 0, -1):
            if path[:length] in self.origins:
                return self.origins[path[:length]]
        return str(self.files[-1]) if self.files else "options"


def _read(path: Path, repeats_allowed: bool = False) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    if is_yaml(path):
        return read_yaml(path, lambda values: repeats_allowed or basicsr.recognises(values))
    return read_json(path, repeats_allowed=repeats_allowed)


def _nested(keys: Sequence[str], value: Any) -> dict[str, Any]:
    for key in reversed(keys):
        value = {key: value}
    return value


def _names_entries(value: Any) -> bool:
    """Whether this changes a list by position, as `--set train.G_losses.0.weight=2` does."""
    return isinstance(value, Mapping) and bool(value) and all(key.isdecimal() for key in value)


def _defaults_above(path: Path) -> Iterator[Path]:
    """The nearest first. A JSON file takes none in YAML, which may well be another program's."""
    for folder, suffix in product(path.parents, (*SUFFIXES * is_yaml(path), ".json")):
        default = folder / f"default{suffix}"
        if default != path and os.path.isfile(default):
            yield default
            if _read(default)[0].get("root") is True:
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

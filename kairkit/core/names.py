"""Who answers to `models`, `data`, `utils` and the scripts' names. The rules are in docs/architecture.md.

Ours are really `kairkit.models` and so on. A short name is another name for the same module, never a second copy.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kairkit.core.moved import MOVED
from kairkit.core.old_numpy import restore_dropped_names

_PACKAGE = Path(__file__).resolve().parents[1]

ROOT = _PACKAGE if (_PACKAGE / "main_train.py").exists() else _PACKAGE.parent
"""The folder of the scripts: the package when installed, its parent in a checkout."""

FOLDERS = ("models", "data", "utils")
SCRIPTS = ("main_train", "main_test", "main_export")

_CLAIM = str(_PACKAGE / "claims-its-names")  # no folder, but a mark on `sys.path`, which spawned processes inherit
_CLAIM_FOR_PROJECT = f"{_CLAIM}-for-the-folder-before"
_MARKS_OF_KAIR = ("models/select_model.py", "data/select_dataset.py", "utils/utils_option.py")


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in sys.modules.keys() & FOLDERS:
        vars(sys.modules[name]).setdefault("__path__", [])  # Python looks for members only in what has a path


def answer_for(name: str) -> None:
    """For a folder's `__init__`, which Python runs under its short name if `kairkit` was not imported first."""
    if name in FOLDERS:
        ahead = takewhile(lambda entry: os.path.realpath(entry) != str(ROOT), sys.path)
        if (theirs := PathFinder.find_spec(name, list(ahead))) and theirs.origin is None:
            _Finder.is_asked_for = False  # Python passed the program's folder over, as it has no `__init__`
        del sys.modules[name]
        importlib.import_module(name)


@contextmanager
def claimed(project: Path | None = None) -> Iterator[None]:
    """The short names are ours alone, or a project's, until the block ends, also in the processes that it spawns."""

    def forget() -> dict[str, ModuleType]:
        alike = [name for name in list(sys.modules) if name.startswith(FOLDERS)]  # a quick sieve for thousands
        return {name: sys.modules.pop(name) for name in alike if name.partition(".")[0] in FOLDERS}

    before, marks = forget(), [os.fspath(project), _CLAIM_FOR_PROJECT, _CLAIM] if project else [_CLAIM]
    sys.path[:0] = marks
    try:
        yield
    finally:
        for mark in filter(sys.path.__contains__, marks):
            sys.path.remove(mark)
        forget()
        sys.modules.update(before)


def claiming_project() -> Path | None:
    return Path(sys.path[sys.path.index(_CLAIM_FOR_PROJECT) - 1]) if _CLAIM_FOR_PROJECT in sys.path else None


class _Finder(MetaPathFinder):
    is_asked_for = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        short = name.removeprefix("kairkit.")
        if short.partition(".")[0] not in (*FOLDERS, *SCRIPTS):
            return None
        if name != short:  # `from utils import x` asks by the package's real name, also for an x of the program's
            return _ours(short) or (self._lent(short) and _alias(name, short))
        top = name.partition(".")[0]
        if top in FOLDERS and (project := claiming_project()) and os.path.isdir(project / top):
            return _projects(name, path or [os.fspath(project)])
        return self._member(name, path) if "." in name else self._top(name)

    def _top(self, name: str) -> ModuleSpec:
        theirs = self._programs_own(name)
        if theirs is None or (self.is_asked_for and _is_kairs(theirs)):
            return _alias(name, f"kairkit.{name}")
        if name in FOLDERS and theirs.submodule_search_locations is None:
            theirs.submodule_search_locations = []
        return theirs

    def _member(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Whoever has the package is asked first, and the other for a member that it lacks."""
        parent = name.rpartition(".")[0]
        if not _is_ours(parent) and (parent not in FOLDERS or PathFinder.find_spec(name, path)):
            return None
        importlib.import_module(f"kairkit.{parent}")  # a member without an `__init__` needs its parent to be found
        return _alias(name, f"kairkit.{name}") if _ours(name) else self._lent(name)

    def _lent(self, name: str) -> ModuleSpec | None:
        """A member of a folder of the program's that has given way to ours."""
        parent = name.rpartition(".")[0]
        theirs = self._programs_own(parent) if parent in FOLDERS and _is_ours(parent) else None
        return theirs and PathFinder.find_spec(name, list(theirs.submodule_search_locations or ()))

    def _programs_own(self, name: str) -> ModuleSpec | None:
        """What Python would find if we were not here."""
        if _CLAIM in sys.path:
            return None
        elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != str(ROOT)]
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, elsewhere if finder is PathFinder else None) for finder in others)
        return next(filter(None, specs), None)


def _projects(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Nothing of ours is lent to a project, as it would build something else. Only its `ModelBase` is set on ours."""
    spec = PathFinder.find_spec(name, path)
    if spec and name in FOLDERS:  # without an `__init__`, Python would go on to look in other folders of this name
        spec.submodule_search_locations = [os.path.join(path[0], name)]
        restore_dropped_names()
    if spec and name == "models.model_base":
        spec.loader = importlib.import_module("kairkit.models.project_base").BaseLoader(name, spec.origin)
    return spec


def _ours(short: str) -> ModuleSpec | None:
    name = f"kairkit.{short}"
    spec = PathFinder.find_spec(name, [str(ROOT.joinpath(*short.split(".")[:-1]))])
    return spec or (_alias(name, *(f"kairkit.{part}" for part in MOVED[short])) if short in MOVED else None)


def _is_ours(package: str) -> bool:
    return getattr(sys.modules.get(package), "__name__", None) == f"kairkit.{package}"


def _is_kairs(spec: ModuleSpec) -> bool:
    """Whether it lies in a checkout of KAIR, or in another one of ours."""
    projects = (Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""])
    return any(all((project / mark).is_file() for mark in _MARKS_OF_KAIR) for project in projects)


def _alias(name: str, *parts: str) -> ModuleSpec:
    return ModuleSpec(name, _Alias(parts))


class _Alias(Loader):
    """Gives the one module that a name stands for, or all the parts of one that was split."""

    def __init__(self, parts: Sequence[str]) -> None:
        self.parts = parts

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Joined(spec.name, [importlib.import_module(part) for part in self.parts])

    def exec_module(self, module: ModuleType) -> None:
        if len(self.parts) == 1:  # returned by `create_module`, it would have had its `__spec__` replaced
            sys.modules[module.__name__] = sys.modules[self.parts[0]]

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module({self.parts[0]!r}, None, '__main__', True)", name, "exec")


class _Joined(ModuleType):
    def __init__(self, name: str, parts: Sequence[ModuleType]) -> None:
        super().__init__(name, parts[0].__doc__)
        for part in reversed(parts):
            vars(self).update({key: value for key, value in vars(part).items() if not key.startswith("__")})
        vars(self)["__parts__"] = parts

    def __setattr__(self, name: str, value: Any) -> None:
        """A program that replaces a function or a limit reaches the code that uses it."""
        super().__setattr__(name, value)
        for part in vars(self)["__parts__"]:
            if name in vars(part) and not name.startswith("__"):
                setattr(part, name, value)

"""Importing the code that an option names as `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from kairkit.core.errors import InputError, UnknownName, did_you_mean
from kairkit.core.files import real_path
from kairkit.core.project import project_of

_USER_PACKAGE = "kairkit_user_"

_held: dict[str, Any] = {}  # by reference: the classes and functions that a program handed over themselves


def is_reference(name: str) -> bool:
    """Whether `name` points at the user's own code."""
    return ":" in name


def chooses_by_name(key: str) -> bool:
    """Whether an option of this name selects a class or a function."""
    return key in ("model", "backbone", "name", "metrics", "G_losses", "type") or key.endswith("_type")


def names_own_task(opt: Mapping[str, Any]) -> bool:
    """Whether `model` is a class of the user's or of a project's, and no built-in one."""
    return is_reference(str(opt.get("model"))) or project_of(opt) is not None


def references_in(options: Any, key: str = "") -> Iterator[str]:
    """The names of the user's own code among `options`."""
    if isinstance(options, Mapping):
        for inner, member in options.items():
            yield from references_in(member, inner)
    elif isinstance(options, list):
        for member in options:
            yield from references_in(member, key)
    elif chooses_by_name(key) and is_reference(str(options)):
        yield str(options)


def source_files(options: Any) -> list[Path]:
    """The files that `options` name, once they are loaded, and the neighbours that those import."""
    sources = [name.rpartition(":")[0] for name in references_in(options)]
    modules = [source for source in sources if source != "__main__"]  # a program changes with each call in it
    modules += [name for name in list(sys.modules) if name.startswith(_USER_PACKAGE)] if sources else []
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return sorted({Path(file) for file in files if file})


def reference_to(code: Any) -> str:
    """A name for a class or a function that need not be importable, such as one from a notebook's cell."""
    names = (f"{code.__module__}:{code.__name__}{f'_{number}' if number > 1 else ''}" for number in count(1))
    return next(name for name in names if _held.setdefault(name, code) is code)


@contextmanager
def user_code_forgotten() -> Iterator[None]:
    """Forget the files that the block loads, so that the next one reads them anew, as a new process would."""
    modules, held = set(sys.modules), set(_held)
    try:
        yield
    finally:
        for name in _held.keys() - held:
            del _held[name]
        for name in sys.modules.keys() - modules:
            if name.startswith(_USER_PACKAGE) and "." in name:  # the package stays, for a loaded task's late imports
                package, _, member = name.rpartition(".")
                del sys.modules[name]
                getattr(sys.modules.get(package), "__dict__", {}).pop(member, None)


def code_in_memory(options: Any) -> Iterator[Any]:
    """The classes and functions among `options` that were handed over themselves, or are the main program's."""
    return (load_reference(name) for name in references_in(options) if name in _held or name.startswith("__main__:"))


def require_importable(code: Any, processes: str, remedy: str) -> None:
    """A process that is spawned, and not forked, must import a class or a function by its name."""
    module = sys.modules.get(code.__module__)
    if code.__module__ == "__main__" and not os.path.isfile(getattr(module, "__file__", None) or ""):
        place = "in a notebook or at the prompt"
    elif "<" in code.__qualname__ or not hasattr(module, code.__qualname__.partition(".")[0]):
        place = "inside a function, or outside any module"
    else:
        return
    raise InputError(
        f"{code.__name__} is defined {place}, where {processes} cannot import it. "
        f'Put it in a file and name it as "file.py:{code.__name__}", or {remedy}.'
    )


def load_reference(reference: str) -> Any:
    if reference in _held:
        return _held[reference]
    source, _, attribute = reference.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, attribute):
        raise UnknownName(f'{source} defines no "{attribute}".{did_you_mean(attribute, vars(module))}')
    return getattr(module, attribute)


def user_folders() -> list[str]:
    """The folders that users' files were loaded from. A spawned process hands each to `mount_user_folder`."""
    packages = (module for name, module in list(sys.modules.items()) if name.startswith(_USER_PACKAGE))
    return [package.__path__[0] for package in packages if "." not in package.__name__]


def mount_user_folder(folder: str) -> str:
    """Make `folder` a package of its own and return its name: there `utils` is ours and `.utils` a neighbour."""
    name = _USER_PACKAGE + hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [folder]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _import_file(path: Path) -> ModuleType:
    path = real_path(path)
    if not os.path.isfile(path):
        raise UnknownName(f"there is no file {path}. A relative path starts at the option file's folder.")
    if "." in path.stem:
        raise InputError(f"Python cannot import {path}, whose name has a second dot. Rename the file.")
    name = f"{mount_user_folder(str(path.parent))}.{path.stem}"
    if name not in sys.modules:  # a metric is looked up for every sample
        importlib.invalidate_caches()
    return importlib.import_module(name)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UnknownName(f'"{name}" is neither a .py file nor the name of a module.')
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that the user's `utils` or `models` cannot replace ours
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the user's module exists, and one of its own imports failed
        raise UnknownName(f'there is no module "{name}". A file is named as "file.py:Name".') from None

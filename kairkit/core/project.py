"""A project built on KAIR, named by `--project`: its folder, which of its code has run, and where that fails."""

import ast
import hashlib
import inspect
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from kairkit.core.errors import InputError, RunError
from kairkit.core.files import StrPath, patiently, real_path, user_path
from kairkit.core.names import ROOT, claiming_project

KEY = "kairkit_project"
"""In `opt`, the project's folder. Only the flag sets it: an option file that holds it is refused."""

SAMPLE_KEY = "kairkit_sample"
"""In a batch, the project's own if that is no dict."""

_CALLERS_SHOWN = 3
_PROGRAM = ("__main__", "__mp_main__")  # one that calls kairkit may lie in the folder too


def project_of(opt: Mapping[str, Any]) -> Path | None:
    return Path(opt[KEY]) if opt.get(KEY) else None


def is_project(folder: Path) -> bool:
    """Whether it has KAIR's layout, and is no checkout of ours."""
    return os.path.isfile(folder / "models/model_base.py") and not os.path.isfile(folder / "kairkit/core/names.py")


def project_folder(given: StrPath | None) -> Path | None:
    if given is None:
        return None
    folder = real_path(user_path(given))
    if not os.path.isdir(folder):
        raise InputError(f"--project {given}: there is no such folder.")
    if folder == ROOT or not is_project(folder):
        nearby = [other for other in (*folder.parents, *sorted(folder.glob("*/"))) if is_project(other)]
        hint = f" Did you mean {nearby[0]}?" if nearby else ""
        raise InputError(
            f"--project {given}: this is no project built on KAIR, with its own models/model_base.py.{hint}"
        )
    return folder


def imported_modules(folder: Path) -> dict[str, str]:
    """The project's modules that are imported, each with its path from the folder."""
    prefix, theirs = os.fspath(folder), {}
    for name, module in list(sys.modules.items()):  # there are thousands
        file = issubclass(type(module), ModuleType) and object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and file.startswith(prefix) and name not in _PROGRAM:
            theirs[name] = _within(folder, file)
    return {name: path for name, path in theirs.items() if path}


def imported_code(folder: Path) -> dict[str, str]:
    """A digest for each of those by its path, and for those that their functions will import when they run."""
    paths = list(dict.fromkeys(imported_modules(folder).values()))
    for path in paths:  # it grows on the way
        if not Path(path).name.startswith("select_"):  # which name every alternative, and have made their choice
            paths += sorted(_named_in(folder, path).difference(paths))
    return {path: digest for path in sorted(paths) if (digest := digest_of(folder / path))}


def _named_in(folder: Path, path: str) -> set[str]:
    """The project's files that the import statements of this one lead to."""
    try:
        nodes = ast.walk(parsed(patiently(Path.read_bytes, folder / path)))
    except (OSError, SyntaxError, ValueError):
        return set()
    names: list[list[str]] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = [*path.split("/")[: -node.level or 0], *filter(None, (node.module or "").split("."))]
            names += [module, *([*module, alias.name] for alias in node.names)]
    files = (f"{'/'.join(name)}{ending}" for name in names if name for ending in (".py", "/__init__.py"))
    return {file for file in files if os.path.isfile(folder / file)}


def parsed(source: bytes, name: str = "") -> ast.Module:
    with warnings.catch_warnings():  # of escapes in docstrings
        warnings.simplefilter("ignore")
        return ast.parse(source, name)


def changed_code(then: Mapping[str, str], folder: Path) -> list[str]:
    """Those of `imported_code`'s files that are now otherwise, or gone."""
    return [path for path, digest in then.items() if digest_of(folder / path) != digest]


def digest_of(source: Path) -> str | None:
    """The same with either kind of line end. None if the file cannot be read."""
    try:
        return hashlib.sha256(patiently(Path.read_bytes, source).replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return None


def place_of(function: Any) -> str:
    """`file, line N` of a function's definition."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(function)


def blamed(error: Exception) -> Exception | None:
    """A failure in the code of the project that is open, as one message with the file and the line."""
    if (folder := claiming_project()) is None:
        return None
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    if not (theirs := [(file, line) for file, line in reversed(places) if _within(folder, file)]):
        return None
    (file, line), callers = theirs[0], theirs[1 : 1 + _CALLERS_SHOWN]
    text = f"{file}, line {line}: {type(error).__name__}: {error}\n    {linecache.getline(file, line).strip()}"
    text += "".join(f"\n  called from {file}, line {line}" for file, line in callers)
    if isinstance(error, ModuleNotFoundError):
        text += "\nInstall what the project imports, into the environment that kairkit is in."
    return (InputError if isinstance(error, ImportError | NotImplementedError | SyntaxError) else RunError)(text)


def _within(folder: Path, file: object) -> str | None:
    """Its path from the folder, if it is the project's own. An environment or kairkit may lie in there too."""
    if not isinstance(file, str) or not file.startswith(os.fspath(folder)) or not Path(file).is_relative_to(folder):
        return None
    path = Path(file).relative_to(folder)
    environments = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix, ROOT) if not folder.is_relative_to(prefix)]
    is_foreign = "site-packages" in path.parts or any(map(Path(file).is_relative_to, environments))
    return None if is_foreign else path.as_posix()

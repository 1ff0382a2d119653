"""Whether a project's code is KAIR's, told by reading it. Nothing is run.

`kair_code.txt` holds a fingerprint for each version that KAIR has had of these pieces. `tools/list_kair_code.py`
writes it.
"""

import ast
import copy
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from kairkit.core.files import open_to_read
from kairkit.core.project import parsed

Reader = Callable[[str], ast.Module | None]
"""From a path in a project to that file's code."""

SELECTORS = {
    "model": ("models/select_model.py", "define_Model"),
    "netG": ("models/select_network.py", "define_G"),
    "netD": ("models/select_network.py", "define_D"),
    "dataset": ("data/select_dataset.py", "define_Dataset"),
}
FINGERPRINTS = Path(__file__).with_suffix(".txt")


def is_kairs(code: ast.AST) -> bool:
    return fingerprint(code) in _known()


@functools.cache
def _known() -> frozenset[str]:
    return frozenset(FINGERPRINTS.read_text("ascii").split())


def fingerprint(code: ast.AST) -> str:
    """The same whatever the layout, comments and docstrings, and in every version of Python."""
    return hashlib.sha256(" ".join(_words(code)).encode(errors="backslashreplace")).hexdigest()[:12]


def _words(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    yield f"{type(node).__name__}("
    for _, field in ast.iter_fields(node):
        for value in field if isinstance(field, list) else [field]:
            if isinstance(value, ast.AST):
                yield from _words(value)
            elif value is not None:
                yield ascii(value)
    yield ")"


def reader_of(folder: Path) -> Reader:
    def read(path: str) -> ast.Module | None:
        try:
            with open_to_read(folder / path) as file:
                return parsed(file.read(), os.fspath(folder / path))
        except (OSError, SyntaxError, ValueError):
            return None

    return read


def methods_of_base(module: ast.Module) -> dict[str, ast.FunctionDef]:
    """Those of the class `ModelBase`."""
    members = (member for kind in base_classes(module) for member in kind.body)
    return {member.name: member for member in members if isinstance(member, ast.FunctionDef)}


def base_classes(module: ast.Module) -> list[ast.ClassDef]:
    return [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "ModelBase"]


def code_behind(read: Reader, kind: str, name: str) -> Iterator[tuple[str, ast.AST]]:
    """With their files: the selector's way for this name, and the modules of `models` and `data` that it leads to."""
    path, function = SELECTORS[kind]
    module = read(path)
    for node in module.body if module else ():
        if isinstance(node, ast.FunctionDef) and node.name == function:
            way = copy.copy(node)
            way.body = [taken for statement in node.body for taken in _taken(statement, name)]
            yield path, way
            yield from _imported(read, way, seen=set())


def _taken(statement: ast.stmt, name: str) -> list[ast.stmt]:
    """Of a chain of tests for names, the branch for this one. Any other statement stays as it is."""
    if not (isinstance(statement, ast.If) and isinstance(statement.test, ast.Compare)):
        return [statement]
    nodes = (node for other in statement.test.comparators for node in ast.walk(other))
    names = [node.value.lower() for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    if not names:
        return [statement]
    if name.lower() in names:
        return statement.body
    return [taken for other in statement.orelse for taken in _taken(other, name)]


def _imported(read: Reader, code: ast.AST, seen: set[str]) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(code):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        above = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        for name in (*above, *(".".join([*above, alias.name]) for alias in node.names)):
            path = f"{name.replace('.', '/')}.py"
            is_part = path.startswith(("models/", "data/")) and "/select_" not in path
            if is_part and path not in seen and (module := read(path)):
                seen.add(path)
                yield path, module
                yield from _imported(read, module, seen)

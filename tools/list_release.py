"""Print what a release offers, a name on each line, for `tests/releases/`. Run it at the release's commit."""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("kairkit", "models", "data", "utils")
SCRIPTS = ("main_train", "main_test", "main_export")


def modules() -> Iterator[str]:
    yield from SCRIPTS
    for package in PACKAGES:
        yield package
        yield from (found.name for found in pkgutil.walk_packages([str(ROOT / package)], f"{package}."))


def own_names(module: ModuleType) -> list[str]:
    """The public names that a module defines, or hands on by `__all__`, `import a as a` or `import *`."""
    names = list(vars(module).get("__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
                names.append(name)
            case ast.Assign(targets):
                parts = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
                names += [part.id for part in parts if isinstance(part.ctx, ast.Store)]
            case ast.ImportFrom(str(source), [ast.alias("*")]):
                names += importlib.import_module(source).__all__
            case ast.ImportFrom(_, aliases):
                names += [alias.name for alias in aliases if alias.asname == alias.name]
    return [name for name in dict.fromkeys(names) if not name.startswith("_") and name != "logger"]


def arguments(function: Any) -> str:
    """A signature without its types. A default that is no literal is `...`."""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (ValueError, SyntaxError):
                default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(plain, inspect.signature(function).parameters.values())))).replace(
        "=Ellipsis", "=..."
    )


def describe(name: str, value: Any) -> Iterator[str]:
    if inspect.isclass(value) and value.__module__.partition(".")[0] in PACKAGES:
        yield name
        for member in vars(value):
            if member == "__init__" or not member.startswith(("_", "model_config", "model_post_init")):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield name + arguments(value)
    else:
        yield name


def option_keys(schema: dict[str, Any], above: str = "") -> Iterator[str]:
    """Each key, and each built-in name that it takes as `key=name`."""
    sections = {**schema.get("properties", {}), "*": schema.get("additionalProperties")}
    for key, section in sections.items():
        if section:
            yield above + key
            yield from (f"{above}{key}={name}" for name in _names(section))
            yield from option_keys(section, f"{above}{key}.")


def _names(schema: dict[str, Any]) -> Iterator[Any]:
    yield from schema.get("enum", ())
    for form in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from _names(form)


def main() -> None:
    sys.path.insert(0, str(ROOT))
    for name in modules():
        module = importlib.import_module(name)
        print(name)
        for member in own_names(module):
            print(*describe(f"{name}:{member}", getattr(module, member)), sep="\n")
    schema = json.loads((ROOT / "options" / "schema.json").read_text(encoding="utf-8"))
    print(*(f"option {key}" for key in dict.fromkeys(option_keys(schema))), sep="\n")


if __name__ == "__main__":
    main()

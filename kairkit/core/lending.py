"""Names that a module of ours lacks, taken from the module that it hides in a checkout of KAIR."""

import sys
from collections.abc import Callable
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from kairkit.core.names import _Finder

_loaded: dict[str | None, ModuleType] = {}  # by file, since the name in `sys.modules` is taken


def lent_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has only a part of KAIR's, so that a checkout still lends the rest."""
    short = module.removeprefix("kairkit.")

    def find(name: str) -> Any:
        hidden = None if name.startswith("__") else _hidden_module(short)  # tools probe for such names
        if hidden is None or name not in vars(hidden):  # `hasattr` would ask a copy of ours, which asks again
            raise AttributeError(f"module {short!r} has no attribute {name!r}")
        return vars(hidden)[name]

    return find


def _hidden_module(short: str) -> ModuleType | None:
    # The installed finder, since a second one would take the first for the program's own.
    spec = next((finder._lent(short) for finder in sys.meta_path if isinstance(finder, _Finder)), None)
    if spec is None or spec.loader is None:
        return None
    if spec.origin not in _loaded:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        _loaded[spec.origin] = module
    return _loaded[spec.origin]

"""Opening a project built on KAIR, so that imports find its code and its failures name their place."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from kairkit.core.errors import InputError, RunError, is_out_of_memory
from kairkit.core.names import claimed
from kairkit.core.project import blamed, imported_modules


@contextmanager
def project_open(folder: Path) -> Iterator[None]:
    """As for a script in that folder. Afterwards its modules are forgotten, so the next use reads them anew."""
    before = set(sys.modules)
    importlib.invalidate_caches()
    with claimed(folder):
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:
            if is_out_of_memory(error) or (known := blamed(error)) is None:
                raise
            raise known from error
        finally:
            for name in imported_modules(folder).keys() - before:
                del sys.modules[name]


def selector(folder: Path, module: str, function: str) -> Any:
    """Such as `define_Model` of `models.select_model`. A few projects have given the file or the function another
    name, which is found if there is no doubt."""
    package, _, stem = module.partition(".")
    files = sorted((folder / package).glob(f"{stem}.py")) or sorted((folder / package).glob(f"{stem}*.py"))
    if len(files) != 1:
        raise InputError(f"The project has no {folder / package / stem}.py, whose {function}() is needed.")
    code = importlib.import_module(f"{package}.{files[0].stem}")
    candidates = [getattr(code, function)] if hasattr(code, function) else _functions_of(code)
    if len(candidates) != 1:
        raise InputError(f"{files[0]} has no {function}().")
    return candidates[0]


def _functions_of(module: ModuleType) -> list[Any]:
    return [value for value in vars(module).values() if getattr(value, "__globals__", None) is vars(module)]

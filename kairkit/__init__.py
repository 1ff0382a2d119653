"""Importing this puts kairkit's `models`, `data` and `utils` first on `sys.path`, where KAIR's scripts expect them."""

import importlib
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

ROOT = _PACKAGE if (_PACKAGE / "main_train.py").exists() else _PACKAGE.parent
"""The folder of the scripts: this package when installed, its parent in a checkout."""

sys.path[:] = [str(ROOT), *(entry for entry in sys.path if entry != str(ROOT))]


def train() -> int:
    return importlib.import_module("main_train").main()


def test() -> int:
    return importlib.import_module("main_test").main()


def export() -> int:
    return importlib.import_module("main_export").main()

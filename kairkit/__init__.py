"""Train image models from a JSON file. Importing this also makes our `models`, `data` and `utils` importable."""

import importlib

from kairkit.core import names
from kairkit.core.names import ROOT as ROOT

names.install()


def train() -> int:
    return importlib.import_module("kairkit.main_train").main()


def test() -> int:
    return importlib.import_module("kairkit.main_test").main()


def export() -> int:
    return importlib.import_module("kairkit.main_export").main()

"""KAIR's `utils_option`: from an option file to `opt`, the dict that tasks and datasets receive."""

from collections import OrderedDict
from typing import Any

from kairkit.config.options import (
    Declare,
    NoneDict,
    dict2str,
    dict_to_nonedict,
    differences,
    get_timestamp,
    read_layers,
    resolve,
    save,
)
from kairkit.core.files import StrPath
from kairkit.weights.newest import find_last_checkpoint

__all__ = [
    "Declare",
    "NoneDict",
    "dict2str",
    "dict_to_nonedict",
    "differences",
    "find_last_checkpoint",
    "get_timestamp",
    "parse",
    "read_layers",
    "resolve",
    "save",
]


def parse(opt_path: StrPath, is_train: bool = True) -> OrderedDict[str, Any]:
    """KAIR's entry point: the merged options with the derived keys. Each part checks its own keys when it is built."""
    return OrderedDict(resolve(read_layers(opt_path), opt_path, is_train))

"""Train image models from a JSON file, and use them: see `train`, `load`, `test` and `export`.

`score`, `compare` and `profile` give the figures for a paper.

Importing this also makes our `models`, `data` and `utils` importable, behind any of the program's own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kairkit.core import names
from kairkit.core.errors import InputError, RunError
from kairkit.core.names import ROOT

if TYPE_CHECKING:
    from kairkit.api.calls import export, load, test, train
    from kairkit.api.comparing import compare
    from kairkit.api.model import Model
    from kairkit.api.profiling import Profile, profile
    from kairkit.api.results import Scores, TrainResult
    from kairkit.api.scoring import score
    from kairkit.bridge import ModelBase
    from kairkit.inference.answers import Box, Label
    from kairkit.run.report.table import Table

__version__ = "0.2.0"
__all__ = [
    "ROOT",
    "Box",
    "InputError",
    "Label",
    "Model",
    "ModelBase",
    "Profile",
    "RunError",
    "Scores",
    "Table",
    "TrainResult",
    "compare",
    "export",
    "load",
    "profile",
    "score",
    "test",
    "train",
]

# Imported when first asked for: every module of ours passes through here, and some must not wait for torch.
_HOMES = {
    **dict.fromkeys(("export", "load", "test", "train"), "api.calls"),
    **dict.fromkeys(("Scores", "TrainResult"), "api.results"),
    **dict.fromkeys(("Box", "Label"), "inference.answers"),
    **dict.fromkeys(("Profile", "profile"), "api.profiling"),
    "compare": "api.comparing",
    "score": "api.scoring",
    "Model": "api.model",
    "Table": "run.report.table",
    "ModelBase": "bridge",
}

names.install()

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kairkit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kairkit.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

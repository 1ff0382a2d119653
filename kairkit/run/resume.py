"""Which changes to the options a resumed run can follow."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from kairkit.config.options import differences
from kairkit.config.run_options import LoopOptions
from kairkit.core.errors import InputError
from kairkit.weights.description import spec_differences

DERIVED_KEY = re.compile(r"opt_path|num_gpu|kairkit_project|task|path\.(root|task|log|options|models|images)")
_FIXED = re.compile(r"model|datasets\.train\.holdout|train\.\w+_optimizer_(type|wd_skip_norm_bias)")
_OWN_RATE = re.compile(r"train\.(backbone|fix)_lr_mul")  # other than 1, it gives the optimiser further groups

logger = logging.getLogger("train")


def changed_options(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    return [change for change in differences(then, now) if not DERIVED_KEY.fullmatch(change[0])]


def compare_options(then: Mapping[str, Any], now: Mapping[str, Any], folder: str) -> bool:
    """List the changes and refuse those that cannot apply. Returns whether any may bear on the optimisers."""
    changes = changed_options(then, now)
    _refuse([change for change in changes if _cannot_apply(*change)], folder)
    for key, old, new in changes:
        logger.info(f"Changed since the checkpoint: {_describe(key, old, new)}")
    return any(key.startswith("train.") and key[6:] not in LoopOptions.model_fields for key, _, _ in changes)


def compare_architectures(then: Mapping[str, Any], now: Mapping[str, Any], folder: str) -> None:
    """Each side has a spec for each network."""
    changes = [
        (f"{name}.{key}", old, new)
        for name in then
        for key, old, new in spec_differences(then[name], now.get(name, {}))
    ]
    _refuse(changes, folder)


def _cannot_apply(key: str, old: Any, new: Any) -> bool:
    if _OWN_RATE.fullmatch(key):
        return (old in (None, 1)) != (new in (None, 1))
    return bool(_FIXED.fullmatch(key)) and _differ(old, new)


def _differ(old: Any, new: Any) -> bool:
    """Code of the user's may have moved, and false is what null means."""
    return PureWindowsPath(str(old or "")).name.lower() != PureWindowsPath(str(new or "")).name.lower()


def _describe(key: str, old: Any, new: Any) -> str:
    return f"{key} was {json.dumps(old)} and is now {json.dumps(new)}."


def _refuse(changes: list[tuple[str, Any, Any]], folder: str) -> None:
    if changes:
        raise InputError(
            f"{folder} holds a run that cannot go on with these options: {' '.join(_describe(*c) for c in changes)} "
            "Undo the change, or give the new run another `task`. The run's own options are in its folder `options`."
        )

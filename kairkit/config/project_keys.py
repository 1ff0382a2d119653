"""Keys in a project's options that may well do nothing. None is refused, as only its code can tell."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kairkit.config.layers import Layers
from kairkit.config.schema import KeyPath
from kairkit.core.errors import did_you_mean

_QUOTED_NAME = re.compile(rb"""["'](\w+)["']""")
_READ_FOR_THE_SCRIPT = {"tile", "tile_overlap"}  # of a test set, by `ProjectTask`

logger = logging.getLogger("train")


def warn_of_slips(layers: Layers, ours: set[KeyPath]) -> None:
    """The file's keys are the project's own. One that is only among the changes may well be misspelt."""
    sound = layers.written | ours
    for path in layers.origins:
        if path not in sound and (len(path) == 1 or path[:-1] in sound):
            hint = did_you_mean(path[-1], (other[-1] for other in sound if other[:-1] == path[:-1]), cutoff=0.8)
            logger.warning(
                f"{layers.assignments_from}: {'.'.join(path)}: is neither in the option file nor a key of kairkit's "
                f"loop, so only the project's code can read it.{hint}"
            )


def warn_of_script_keys(layers: Layers, ours: set[KeyPath], folder: Path) -> None:
    """Those that are set, and that only the project's training scripts name. The scripts are read, and not run."""
    scripts = {script.name: _names_in([script]) for script in sorted(folder.glob("*train*.py"))}
    elsewhere = _names_in(file for part in ("models", "data", "utils") for file in (folder / part).rglob("*.py"))
    keys = [
        path
        for path in layers.origins
        if path in layers.written and path not in ours and _is_set(layers.values, path)
        if path[-1] not in elsewhere | _READ_FOR_THE_SCRIPT and any(path[-1] in names for names in scripts.values())
    ]
    if keys:
        script = next(name for name, names in scripts.items() if keys[0][-1] in names)
        logger.warning(
            f"kairkit's loop runs in place of {script}, and nothing else reads {', '.join(map('.'.join, keys))}. "
            "What the script does for these is not done."
        )


def _is_set(values: Any, path: KeyPath) -> bool:
    for key in path:
        values = values.get(key) if isinstance(values, Mapping) else None
    return bool(values) and not isinstance(values, Mapping)


def _names_in(files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with suppress(OSError):
            names.update(name.decode() for name in _QUOTED_NAME.findall(file.read_bytes()))
    return names

"""An option file that lies in a project built on KAIR, and is used without `--project`."""

import ast
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kairkit.config.kair_code import Reader, code_behind, is_kairs, reader_of
from kairkit.config.user_code import is_reference
from kairkit.core.errors import some
from kairkit.core.project import is_project

logger = logging.getLogger("train")


def warn_of_project(option_file: Path, opt: Mapping[str, Any]) -> None:
    """If the project's own code for the names in the file is not KAIR's, ours would build something else."""
    if (folder := next(filter(is_project, option_file.parents), None)) is None:
        return
    read = reader_of(folder)
    own = {key: path for key, kind, name in _choices(opt) if (path := _own_code(read, kind, name))}
    if own:
        logger.warning(
            f"{option_file.name} lies in a project with code of its own for {some(own)}, in "
            f"{some(dict.fromkeys(own.values()))}. That code is not used, and kairkit's may build something else. "
            f"To use it, add --project {folder}"
        )


def _choices(opt: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The key, the kind of selector and the name."""
    sections: list[tuple[str, str, Any, str]] = [("", "model", opt, "model")]
    sections += [(f"{name}.", name, opt.get(name), "net_type") for name in ("netG", "netD")]
    sections += [(f"datasets.{name}.", "dataset", block, "dataset_type") for name, block in opt["datasets"].items()]
    for prefix, kind, section, key in sections:
        if isinstance(section, Mapping) and isinstance(name := section.get(key), str) and not is_reference(name):
            yield prefix + key, kind, name


def _own_code(read: Reader, kind: str, name: str) -> str | None:
    """The first file on the way that KAIR never had so."""
    pieces = list(code_behind(read, kind, name))
    if pieces and any(isinstance(statement, ast.Raise) for statement in getattr(pieces[0][1], "body")):  # noqa: B009
        return None  # the project does not know this name, so ours is meant
    return next((path for path, code in pieces if not is_kairs(code)), None)

"""The option files that ship with kairkit, by name."""

import os
import re
from itertools import takewhile
from pathlib import Path

from kairkit.config.json_file import format_json
from kairkit.config.layers import Layers
from kairkit.core.errors import InputError, did_you_mean
from kairkit.core.names import ROOT


class Recipes:
    """A recipe's name is its folder and stem, such as `sr/small`. Its opening comment describes it."""

    def __init__(self, folder: Path = ROOT / "options") -> None:
        self.folder = folder
        paths = sorted(folder.glob("*/*.json"))
        self.names = [f"{path.parent.name}/{path.stem}" for path in paths if path.stem != "default"]

    def summary(self, name: str) -> str:
        """The first sentence of the description."""
        return re.split(r"(?<=[.:])(?<!al\.) (?=[A-Z`])", " ".join(self._description(name)), maxsplit=1)[0]

    def file_for(self, source: str) -> str:
        """The file of the recipe so named. Any other name stays as it is, and so does the path of something there."""
        name = _plain_name(source)
        return str(self.folder / f"{name}.json") if name in self.names and not os.path.exists(source) else source

    def copy(self, name: str, target: Path) -> Path:
        """Write the recipe as a file that needs no other. An existing file is never replaced."""
        name = _plain_name(name)
        if name not in self.names:
            hint = did_you_mean(name, self.names, "`kairkit recipes` lists them.")
            raise InputError(f'There is no recipe "{name}".{hint}')
        if target.is_dir() or not target.suffix:
            target /= f"{name.replace('/', '_')}.json"

        layers = Layers()
        layers.add_file(self.folder / f"{name}.json")
        text = format_json(
            {"$schema": (self.folder / "schema.json").as_uri(), **layers.values}, self._description(name)
        )
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}. Name another file.") from None
        return target

    def _description(self, name: str) -> list[str]:
        lines = map(str.strip, (self.folder / f"{name}.json").read_text(encoding="utf-8").splitlines()[1:])
        return [line.removeprefix("//").strip() for line in takewhile(lambda line: line.startswith("//"), lines)]


def _plain_name(name: str) -> str:
    return name.replace("\\", "/").removeprefix("options/").removesuffix(".json")

"""Images that a CSV file sorts into classes."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.media.csv_files import Row, read_csv
from kairkit.media.listing import list_images

logger = logging.getLogger("train")


def read_labels(
    path: str, root: str, columns: tuple[str, str], classes: Sequence[str] | None = None
) -> tuple[dict[str, str], list[str]]:
    """The class of each listed file under `root`, in the folder's order, and all classes. `classes` are the model's."""
    images = list_images(root)
    find, listed, known = _Finder(root, images), dict[str, str](), set(classes or ())

    def parse(row: Row) -> bool:
        file, name = find(row.cells[columns[0]]), _class_name(row.cells[columns[1]], known)
        if classes and name not in known:
            hint = did_you_mean(name, classes, f"Its classes are {some(classes, 10)}.")
            raise ValueError(f'the model does not know the class "{name}".{hint}')
        if listed.setdefault(file, name) != name:
            raise ValueError(f'{file} is "{name}" here and "{listed[file]}" above. An image has one class.')
        return "probability" in row.cells

    advice = "If the two columns have other headings, give those in label_columns."
    if any(read_csv(path, columns, parse, ["probability"], advice=advice)):
        logger.warning(
            f"{path} looks like predictions, which --input may replace. To keep it, delete the probabilities."
        )
    return {file: listed[file] for file in images if file in listed}, list(classes or _classes(path, listed))


def _class_name(cell: str, known: set[str]) -> str:
    """A spreadsheet may write 3 as 3.0, and leaves the errors of its formulas in the file."""
    if cell in known:
        return cell
    if re.fullmatch(r"#(N/[AV]|[A-Z/0]+[!?])", cell):
        raise ValueError(f"{cell} is a formula's error, and no class. Fill it in, or remove the row.")
    return re.sub(r"^([0-9]+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", cell))


def _classes(path: str, listed: dict[str, str]) -> list[str]:
    """Numbers go by their value, so that class 10 is output 10."""
    names = sorted(set(listed.values()))
    are_numbers = all(name.isdecimal() for name in names)
    spellings: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if (other := spellings.setdefault(plain, name)) != name:
            raise InputError(
                f'{path} has the classes "{other}" and "{name}". Spell them alike, or if they are two, list all in '
                "`classes`."
            )
    return sorted(names, key=len) if are_numbers else names


class _Finder:
    """A row names its file by the path under the root. Where that is unique, folder, ending and case may be lost."""

    def __init__(self, root: str, images: Sequence[str]) -> None:
        self._root = root
        self._by_path = {_plain(os.path.abspath(image)): image for image in images}
        self._by_part: dict[str, list[str]] = defaultdict(list)
        for image in images:
            relative = _plain(image[len(root) :]).lstrip("/").casefold()
            names = relative, relative.rpartition("/")[2]
            for part in {*names, *(name.rpartition(".")[0] for name in names)}:
                self._by_part[part].append(image)

    def __call__(self, name: str) -> str:
        if image := self._by_path.get(_plain(os.path.abspath(os.path.join(self._root, _plain(name))))):
            return image
        if not (found := self._by_part.get(_plain(name).casefold())):
            raise ValueError(f'there is no image "{name}" under {self._root}.')
        if len(found) > 1:
            raise ValueError(f'"{name}" may be {some(found, 3)}. Give its whole path under {self._root}.')
        return found[0]


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")

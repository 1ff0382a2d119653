"""CSV files: read as spreadsheets save them, with the line of each fault, and written safe to open in one."""

import csv
import io
import logging
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kairkit.core.errors import InputError, some
from kairkit.core.files import StrPath, atomic_write, patiently, user_path
from kairkit.core.text import decode

T = TypeVar("T")

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down the header may be
_SHOWN_FAULTS = 10
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Where the separator is a semicolon or a tab, a cell also begins after one. Some programs accept full-width signs.
_BEFORE_FORMULA = re.compile(r"""(^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")

logger = logging.getLogger("train")


@dataclass(frozen=True)
class Row:
    number: int
    """Its place among the rows of data, from 0."""
    where: str
    """The file and the line, for messages."""
    cells: dict[str, str]
    """The columns that were asked for and that the file has, under the caller's names, without outer spaces."""


def read_csv(
    path: StrPath, columns: Sequence[str], parse: Callable[[Row], T], optional: Sequence[str] = (), *, advice: str = ""
) -> list[T]:
    """What `parse` makes of each row. It raises ValueError for a bad one, and all such are reported together.

    Args:
        columns: These must be in the header, and filled in every row. Case, spaces and underscores do not count.
        optional: These are read if they are there. Any other column is passed over.
        advice: Follows the message about a missing column.
    """
    lines = io.StringIO(read_text(path), newline=None).readlines()
    start, delimiter = _find_header(path, lines, columns, advice)
    records = _records(path, lines, start, delimiter)
    header = [_plain(cell) for cell in next(records)[1]]
    places = {name: header.index(_plain(name)) for name in (*columns, *optional) if _plain(name) in header}
    if twice := [name for name in places if header.count(_plain(name)) > 1]:
        raise InputError(f"{path}, line {start + 1}: the header names {some(twice)} twice. Rename or remove one.")

    parsed: list[T] = []
    faults = []
    for line, cells in records:
        if all(_plain(cell) == name for cell, name in zip(cells, header)):  # two files, joined
            continue
        where = f"{path}, line {line}"
        named = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
        try:
            if any(cells[len(header) :]):
                raise ValueError(f'there are more cells than headings. Quote each cell that holds a "{delimiter}".')
            if empty := [name for name in columns if not named[name]]:
                raise ValueError(f"there is no {some(empty)}. Fill it in, or remove the row.")
            parsed.append(parse(Row(len(parsed), where, named)))
        except ValueError as error:
            faults.append(f"{where}: {error}")
    if len(faults) > _SHOWN_FAULTS:
        faults[_SHOWN_FAULTS:] = [f"And {len(faults) - _SHOWN_FAULTS:,} more rows."]
    if faults or not parsed:
        raise InputError("\n".join(faults) or f"{path} has no rows under its header.")
    return parsed


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the whole file or none. Text that a spreadsheet could run gets an apostrophe before it; numbers do not."""
    with atomic_write(path) as file:
        file.write(format_csv(header, rows).encode("utf-8", errors="backslashreplace"))


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (header, *rows))
    return text.getvalue()


def _inert(cell: object) -> object:
    return cell if cell is None or isinstance(cell, numbers.Real) else _BEFORE_FORMULA.sub("'", str(cell))


def read_text(path: StrPath) -> str:
    """A table's text, without the marks that spreadsheets and joined files leave in it."""
    try:
        data = patiently(Path.read_bytes, user_path(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_WORKBOOKS):
        raise InputError(f'{path} is a workbook or an archive, not text. Save it as "CSV UTF-8".')
    text, guessed = decode(data)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f'{path}, line {line}: a null character, which text does not have. Save it as "CSV UTF-8".')
    if guessed:
        logger.warning(f"{path} is not UTF-8 and was read as {guessed}. If accents look wrong, save it as UTF-8.")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _find_header(path: StrPath, lines: list[str], columns: Sequence[str], advice: str) -> tuple[int, str]:
    """The first line that names all the columns, and the delimiter with which it does."""
    found: dict[tuple[int, str], list[str]] = {}
    for index, line in enumerate(lines[:_TITLE_LINES]):
        # A header with one column that counts may still have others, so the finest split comes first.
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = {_plain(cell) for cell in line.split(delimiter)}
            found[index, delimiter] = [name for name in columns if _plain(name) not in names]
            if not found[index, delimiter]:
                return index, delimiter
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty. It needs a header with {', '.join(columns)}, and rows under it.")
    (index, _), missing = min(found.items(), key=lambda entry: len(entry[1]))
    raise InputError(
        f"{path} has no column {some(missing)}. It needs a header with {', '.join(columns)}, "
        f"but line {index + 1} reads: {lines[index].strip()[:100]}" + f"\n{advice}" * bool(advice)
    )


def _records(path: StrPath, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty."""
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    trimmed = (padding.sub('"', line) for line in lines[start:])
    # Unless it is strict, the reader lets a quote that is left open swallow the rows after it.
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for record in reader:
            if any(cells := [cell.replace("\xa0", " ").strip() for cell in record]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f'{path}, line {line}: a quote is left open or is out of place. Inside a quoted cell, write it as "".'
        ) from None


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()

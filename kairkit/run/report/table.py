"""One table of texts and numbers, for the terminal, a spreadsheet, Markdown and LaTeX. Text stays text in each."""

import math
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, atomic_write, real_path, require_folder, user_path
from kairkit.media.csv_files import format_csv

_GAP = "  "
# Markdown lets any punctuation be escaped. These mean nothing inside a cell, unless they make an address.
_PLAIN_IN_MARKDOWN = re.compile(r"""(?<!www)\.|:(?![/\w])|(?<=[^\W_])_(?=[^\W_])|(?<!^)[-+)]|[,;/=%('"?]""")
_IN_LATEX = {
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after the end of a row they would be its options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "†": r"\dag{}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Number:
    value: float
    style: str = ","
    """How it is written, as for `format`."""
    spread: float | None = None
    is_best: bool = False

    def __str__(self) -> str:
        return " ± ".join(format(part, self.style) for part in (self.value, self.spread) if part is not None)


Cell = str | Number | None


@dataclass
class Table:
    head: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    """Sentences that go below it. A CSV file has none, so no cell may need them to be true."""
    titles: Mapping[str, str] = field(default_factory=dict)
    """Shorter names, for people to read, of those columns that their neighbours explain."""

    def __str__(self) -> str:
        return self.text()

    def text(self, width: int | None = None) -> str:
        """Columns beyond `width` go into further blocks, each with the first column."""
        columns = [_padded(texts, right) for texts, right in zip(zip(*self._texts(_one_line)), self.to_the_right)]
        blocks = [columns[:1]]
        for column in columns[1:]:
            if width and len(blocks[-1]) > 1 and _width(_GAP.join(c[0] for c in (*blocks[-1], column))) > width:
                blocks.append(columns[:1])
            blocks[-1].append(column)
        parts = ["\n".join(_GAP.join(line).rstrip() for line in zip(*block)) for block in blocks]
        return "\n\n".join(filter(None, [*parts, "\n".join(map(_one_line, self.notes))]))

    def csv(self) -> str:
        records = self.records()
        return format_csv(list(records[0]), (list(record.values()) for record in records))

    def records(self) -> list[dict[str, str | float | None]]:
        """A dict for each row, as `pandas.DataFrame` takes them. A column's spreads are under its name with " sd"."""
        records: list[dict[str, str | float | None]] = [{} for _ in self.rows]
        for name, column in zip(self.head, zip(*self.rows)):
            spreads = [cell.spread if isinstance(cell, Number) else None for cell in column]
            for record, cell, spread in zip(records, column, spreads):
                record[name] = cell.value if isinstance(cell, Number) else cell
                if set(spreads) != {None}:
                    record[f"{name} sd"] = spread
        return records

    def with_columns(self, names: Sequence[str]) -> "Table":
        """The first column, and then these."""
        for name in (name for name in names if name not in self.head):
            raise InputError(f'There is no column "{name}". There are: {", ".join(self.head[1:])}.')
        places = list(dict.fromkeys([0, *map(self.head.index, names)]))
        head, rows = [self.head[place] for place in places], [[row[place] for place in places] for row in self.rows]
        return replace(self, head=head, rows=rows)

    def markdown(self) -> str:
        head, *rows = self._texts(_markdown, "**{}**")
        rule = ["---:" if right else "---" for right in self.to_the_right]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows))
        return lines + "".join(f"\n{_markdown(note)}\n" for note in self.notes)

    def latex(self) -> str:
        """A `tabular` that needs no package. The notes are comments, for the caption."""
        head, *rows = (f"{' & '.join(row)} \\\\" for row in self._texts(_latex, r"\textbf{{{}}}"))
        sides = "".join("r" if right else "l" for right in self.to_the_right)
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join([*(f"% {_one_line(note)}" for note in self.notes), *lines, ""])

    def write(self, csv: StrPath | None = None, markdown: StrPath | None = None, latex: StrPath | None = None) -> None:
        for path, content in zip((csv, markdown, latex), (self.csv, self.markdown, self.latex)):
            if path:
                with atomic_write(user_path(path)) as file:
                    file.write(content().encode(errors="backslashreplace"))

    @property
    def shown_head(self) -> list[Cell]:
        return [self.titles.get(name, name) for name in self.head]

    @property
    def to_the_right(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [any(isinstance(row[index], Number) for row in self.rows) for index in range(len(self.head))]

    def _texts(self, escaped: Callable[[str], str], best: str = "{}") -> list[list[str]]:
        def text(cell: Cell) -> str:
            shown = "" if cell is None else escaped(str(cell))
            return best.format(shown) if isinstance(cell, Number) and cell.is_best else shown

        return [[text(cell) for cell in row] for row in (self.shown_head, *self.rows)]

    def _repr_markdown_(self) -> str:
        return self.markdown()


def score_style(name: str, value: float) -> str:
    return ".4f" if "ssim" in name or "loss" in name or 0 < abs(value) < 1 else ".2f"


def best_of(values: Sequence[float], higher: bool | None) -> float | None:
    """The value to set in bold. None without a direction, or with nothing to choose from."""
    known = [value for value in values if not math.isnan(value)]
    return None if higher is None or len(known) < 2 else max(known) if higher else min(known)


def require_outputs(paths: Mapping[str, StrPath | None]) -> None:
    """Refuse files that cannot all be written, before the work and not after it. The keys are their flags."""
    flags: dict[Path, str] = {}
    for kind, path in paths.items():
        if path:
            flag = f"--{kind}"
            require_folder((real := real_path(path)).parent)
            if real.is_dir():
                raise InputError(f"{flag}: {path} is a folder. Name a file.")
            if flags.setdefault(real, flag) != flag:
                raise InputError(f"{flags[real]} and {flag} both name {path}.")


def _one_line(text: str) -> str:
    """Line ends and a terminal's commands are spelt out."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(sign) else 1 + (unicodedata.east_asian_width(sign) in "WF") for sign in text)


def _padded(texts: Sequence[str], right: bool) -> list[str]:
    longest = max(map(_width, texts))
    return [room + text if right else text + room for text in texts for room in [" " * (longest - _width(text))]]


def _markdown(text: str) -> str:
    text = _one_line(text)
    is_plain = _PLAIN_IN_MARKDOWN.match
    return "".join(f"\\{s}" if s in string.punctuation and not is_plain(text, at) else s for at, s in enumerate(text))


def _latex(text: str) -> str:
    escaped = "".join(_IN_LATEX.get(sign, sign) for sign in _one_line(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # or two would become a dash or a quotation mark

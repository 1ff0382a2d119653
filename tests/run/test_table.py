"""Tables: numbers stay numbers, and any text stays that text."""

import csv
import io
import random
import re
import string

from markdown_it import MarkdownIt

from kairkit.run.report.table import Number, Table

AWKWARD = [
    "a|b",
    "*x*",
    "_x_ y_z",
    "[a](b)",
    "<b>&amp;",
    "`c`",
    "a\\",
    "~~x~~",
    "$x$",
    "www.a.org",
    "http://a.b",
    ":x:",
]
TABLE = Table(
    ["run", "best psnr", "best psnr step"],
    [["宽", Number(28.4213, ".2f", 0.05, is_best=True), Number(1200)], ["b", Number(-1.5, ".2f"), None]],
    ["A note."],
    {"best psnr step": "step"},
)


def texts():
    rng = random.Random(0)
    signs = string.punctuation * 2 + "ab1 é"
    return AWKWARD + [text.strip() for _ in range(300) if (text := "".join(rng.choices(signs, k=6)))]


def test_the_four_forms():
    assert str(TABLE) == "run     best psnr   step\n宽   28.42 ± 0.05  1,200\nb           -1.50\n\nA note."
    assert TABLE.csv() == "run,best psnr,best psnr sd,best psnr step\r\n宽,28.4213,0.05,1200\r\nb,-1.5,,\r\n"
    assert TABLE.markdown().splitlines()[1:3] == ["| --- | ---: | ---: |", "| 宽 | **28.42 ± 0.05** | 1,200 |"]
    assert TABLE.latex().splitlines()[:2] == ["% A note.", r"\begin{tabular}{lrr}"]
    assert r"宽 & \textbf{28.42 $\pm$ 0.05} & 1,200 \\" in TABLE.latex().splitlines()


def test_a_narrow_terminal_gets_blocks_that_each_name_the_rows():
    first, second, _ = TABLE.text(width=20).split("\n\n")
    assert first.split()[:3] == ["run", "best", "psnr"] and second.splitlines() == ["run   step", "宽   1,200", "b"]


def test_in_markdown_any_text_is_read_back_as_text():
    given = texts()
    written = Table(["text"], [[text] for text in given], given).markdown()
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(written)
    inlines = [token.children for token in tokens if token.type == "inline"][1:]
    assert {part.type for parts in inlines for part in parts} == {"text"}
    assert ["".join(part.content for part in parts) for parts in inlines] == given * 2
    assert not re.search(r"(?<!\\)[$@]|www\.|[^\\]://|[^\\]:x", written)  # what GitHub makes more of


def test_in_latex_no_text_keeps_a_sign_that_acts():
    for text in [*texts(), r"\input{x}", "a\n\n%b", "--''"]:
        lines = Table(["text"], [[text]], [text]).latex().splitlines()
        bare = re.sub(r"\\text[a-z]+\{\}|\\texttt\{\\char\d+\}|\\[#$%&_{}]|\{[][*]?\}", "·", lines[5][:-3])
        assert len(lines) == 8 and not re.search(r"""[][\\#$%&_{}^~<>|"`*]|--|''""", bare), text


def test_no_text_runs_in_a_spreadsheet_or_a_terminal():
    table = Table(["=head"], [["=1+1"], ["@a"], ["x\x1b[2J\ny"]])
    assert [row[0] for row in csv.reader(io.StringIO(table.csv()))][:3] == ["'=head", "'=1+1", "'@a"]
    assert str(table).splitlines()[-1] == r"x\x1b[2J\ny"

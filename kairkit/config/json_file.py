"""Option files in JSON, with comments and trailing commas, as editors on any system save them."""

import bisect
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kairkit.core.errors import InputError
from kairkit.core.files import open_to_read
from kairkit.core.text import Text, decode

MAX_BYTES = 4 << 20
MAX_DEPTH = 32

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_TOKEN = re.compile(_STRING + r"|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|[{}\[\],:]|[^\s{}\[\],:\"/]+|/")
_PATH_KEY = re.compile(
    r"path|root|dir|folder|file|pretrained|extends|labels|meta_info|checkpoint|kernel|^task$|_type$|^model$|^metrics$"
)
_BACKSLASH_HELP = "In a path, write / or \\\\ for each backslash."
_SYNTAX_HELP = {
    "Invalid \\": _BACKSLASH_HELP,
    "Invalid control": "A closing quote may be missing, or follow a backslash.",
    "Expecting ','": "A comma or a closing bracket is missing before this point.",
    "Expecting property": 'Keys take double quotes: "key". Comments begin with //.',
    "Expecting value": "Text takes double quotes; true, false and null are in lower case; numbers begin with a digit.",
    "Extra data": "There is a closing bracket too many before this point.",
}
# What word processors and Chinese input methods put in place of JSON's punctuation.
_TYPOGRAPHIC = dict(zip("\u201c\u201d\u201e\uff0c\uff1a\u2212\u2013", '""",:--'))

logger = logging.getLogger("train")


@dataclass
class _Container:
    path: tuple[str, ...]
    keys: dict[str, int] = field(default_factory=dict)  # key -> offset in the text
    key: str | None = None


def read_json(path: Path, *, repeats_allowed: bool = False) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    """The file's object, and the line of each key in it. A key that is set twice is a fault, or else a warning."""
    return parse_json(path, read_text(path), repeats_allowed)


def parse_json(path: Path, text: Text, repeats_allowed: bool) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    warn_of_code_page(path, text, (token for token in _TOKEN.findall(text.content) if token[0] == '"'))
    return _Document(path, text.content, repeats_allowed).read()


def format_json(values: Mapping[str, Any], comments: Iterable[str] = ()) -> str:
    """An option file's text."""
    body = json.dumps(values, indent=2)
    body = re.sub(r"\[\n[^\[\]{}\"]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), body)  # on one line
    return "{\n" + "".join(f"  // {' '.join(line.splitlines())}\n" for line in comments) + body[2:] + "\n"


def read_text(path: Path) -> Text:
    """Of an option file in any format, with plain line ends."""
    try:
        with open_to_read(path) as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this option file: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: an option file may hold {MAX_BYTES >> 20} MB at most. Is this the right file?")
    text, guessed = decode(raw)
    text = re.sub(r"\r\n?", "\n", text)
    if "\0" in text:
        raise InputError(f"{path} is not a text file, so it cannot be an option file. Is this the right file?")
    return Text(text, guessed)


def warn_of_code_page(path: Path, text: Text, values: Iterable[str]) -> None:
    if text.guessed and not all(value.isascii() for value in values):
        logger.warning(f"{path} is not UTF-8 and was read as {text.guessed}. If names look wrong, save it as UTF-8.")


def may_be_path(value: str, keys: Iterable[str]) -> bool:
    return bool(re.match(r"[A-Za-z]:\\", value)) or any(_PATH_KEY.search(key) for key in keys)


def _explain(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos], error.doc[error.pos :]
    if not rest:
        return "the file ends too soon. A closing bracket is missing, or the file is cut off."
    if rest[0] in _TYPOGRAPHIC:
        return f"{rest[0]} is a typographic character. Type a plain {_TYPOGRAPHIC[rest[0]]} instead."
    if before[-1:].isdigit() and re.match(r"[\w.*]", rest):
        return "this number cannot be read. Write it as 200000, 0.5 or 1e-4, with no separator, unit or leading zero."
    if not before.strip():
        return "an option file is JSON, which must begin with {, unless its name ends in .yml or .yaml for YAML."
    hint = next((text for start, text in _SYNTAX_HELP.items() if error.msg.startswith(start)), "")
    return f"{error.msg.removesuffix(' at')}. {hint}".strip()


class _Document:
    """Blanks out what `json` does not know, character for character, so that positions stay true."""

    def __init__(self, path: Path, text: str, repeats_allowed: bool) -> None:
        self.path = path
        self.repeats_allowed = repeats_allowed
        self.text = text
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.lines: dict[tuple[str, ...], int] = {}
        self.faults: list[str] = []

    def read(self) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
        plain = self._scan()
        if not plain.strip():
            raise InputError(f"{self.path}: this option file is empty.")
        try:
            values = json.loads(plain)
        except json.JSONDecodeError as error:
            self._fault(error.pos, _explain(error))
        except ValueError as error:  # an integer of thousands of digits
            self._fault(0, str(error))
        if self.faults:
            raise InputError("\n".join(self.faults[:20]))
        if not isinstance(values, dict):
            raise InputError(f"{self.path}: an option file holds one object, in {{ }}.")
        return values, self.lines

    def _scan(self) -> str:
        plain = [" " if character.isspace() and character != "\n" else character for character in self.text]
        stack: list[_Container] = []
        previous, previous_at, before_previous = "", 0, ""
        for match in _TOKEN.finditer(self.text):
            token, start = match.group(), match.start()
            if token.startswith(("//", "/*")):
                if token.startswith("/*") and not token[2:].endswith("*/"):
                    self._fault(start, "this comment is never closed with */.")
                plain[start : match.end()] = re.sub(r"[^\n]", " ", token)
                continue
            if token in "{[":
                stack.append(_Container(self._key_path(stack) + (("[]",) if token == "[" else ())))
                if len(stack) > MAX_DEPTH:
                    self._fault(start, f"options may nest {MAX_DEPTH} levels at most.")
                    raise InputError(self.faults[-1])
            elif token in "}]":
                if previous == "," and before_previous not in "{[,":
                    plain[previous_at] = " "
                del stack[-1:]
            elif token == ":" and stack:
                self._note_key(stack[-1], previous, previous_at)
            elif token[0] == '"':
                plain[start : match.end()] = token  # white space inside a string is data
                if previous == ":" or (stack and stack[-1].path[-1:] == ("[]",)):
                    self._check_escapes(token, start, self._key_path(stack))
            previous, previous_at, before_previous = token, start, previous
        return "".join(plain)

    @staticmethod
    def _key_path(stack: list[_Container]) -> tuple[str, ...]:
        if not stack:
            return ()
        return stack[-1].path if stack[-1].key is None else (*stack[-1].path, stack[-1].key)

    def _note_key(self, container: _Container, token: str, offset: int) -> None:
        try:
            key = str(json.loads(token))
        except ValueError:
            return  # json reports it, with its position
        if key in container.keys:
            text = f"{'.'.join((*container.path, key))} is already set on line {self._line(container.keys[key])}."
            if self.repeats_allowed:
                logger.warning(f"{self.path}, line {self._line(offset)}: {text} The later value counts.")
            else:
                self._fault(offset, f"{text} Keep one of them.")
        container.key, container.keys[key] = key, offset
        self.lines[(*container.path, key)] = self._line(offset)

    def _check_escapes(self, token: str, offset: int, key_path: tuple[str, ...]) -> None:
        if may_be_path(token[1:], key_path):
            for escape in re.finditer(r"\\.", token):
                if escape.group()[1] in "bfnrt":
                    cause = f"{escape.group()} in {token} is read as a control character"
                    self._fault(offset + escape.start(), f"{'.'.join(key_path)}: {cause}. {_BACKSLASH_HELP}")
                    return

    def _line(self, offset: int) -> int:
        return bisect.bisect_right(self.line_starts, offset)

    def _fault(self, offset: int, text: str) -> None:
        line = self._line(offset)
        self.faults.append(f"{self.path}, line {line}, column {offset - self.line_starts[line - 1] + 1}: {text}")

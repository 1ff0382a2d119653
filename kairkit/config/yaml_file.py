"""Option files in YAML. They give plain values alone, and no more of them than a limit."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from kairkit.config.json_file import MAX_DEPTH, may_be_path, parse_json, read_text, warn_of_code_page
from kairkit.config.schema import KeyPath
from kairkit.core.errors import InputError
from kairkit.core.folders import suffix_of

SUFFIXES = (".yml", ".yaml")
MAX_VALUES = 20_000

_LETTERS_IN_A_VALUE = 200  # so that aliases of a long text count too
_TAG = "tag:yaml.org,2002:"
_WHOLE = r"(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:_[0-9]{3})+)"
# Unlike in YAML 1.1, 1e-4 is a number, and 010, 1:30, 2024_01_05 and dates stay text.
_PLAIN = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF",
    "int": rf"[-+]?{_WHOLE}",
    "float": rf"[-+]?(?:{_WHOLE}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "merge": "<<",
}
_SCALAR_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str")}
_IS_JSON = re.compile(r'\s*(//|/\*|\{\s*("|//|/\*))')
_HELP = {
    "found character '\\t'": "Indent with spaces, as YAML allows no tabs.",
    "mapping values": "Check the indentation here, and that the line before has a colon and a space after its key.",
    "could not find expected ':'": "A key needs a plain colon, and a space after it.",
    "expected <block end>": "Check the indentation, and the quotes and brackets before this point.",
    "unknown escape": "In a path, write / for each backslash, or use single quotes.",
    "expected escape": "In a path, write / for each backslash, or use single quotes.",
    "but found another document": "An option file holds one document.",
}

logger = logging.getLogger("train")


def is_yaml(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def read_yaml(
    path: Path, repeats_allowed: Callable[[dict[str, Any]], bool] = lambda _: False
) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """As `read_json`. The values may decide whether a key that is set twice is a fault."""
    text = read_text(path)
    if _IS_JSON.match(text.content):  # with comments, which YAML lacks
        return parse_json(path, text, False)
    document = _Document(text.content, lambda line: f"{path}, line {line}")
    if not isinstance(values := document.read(), dict):
        cause = "this option file is empty" if values is None else "an option file holds lines such as `key: value`"
        raise InputError(f"{path}: {cause}.")
    if document.repeats and not repeats_allowed(values):
        raise InputError("\n".join(f"{repeat} Keep one of them." for repeat in document.repeats[:20]))
    for repeat in document.repeats:
        logger.warning(f"{repeat} The later value counts.")
    warn_of_code_page(path, text, document.texts)
    return values, document.lines


def read_change(change: str) -> tuple[list[str], Any]:
    """The keys and the value of `a:b=VALUE`. VALUE is a YAML list, section, number or switch, or else text as it is."""
    name, equals, text = (part.strip() for part in change.partition("="))
    keys, where = [key.strip() for key in name.split(":")], f"--force_yml {change[:200]}"
    if not equals or not all(keys) or len(keys) > MAX_DEPTH or (len(keys) == 1 and "." in name):
        raise InputError(f"{where}: write it as section:key=VALUE, such as train:total_iter=1000.")
    if text.lower() == "none":
        return keys, None
    is_plain = any(re.fullmatch(pattern, text) for pattern in _PLAIN.values())
    is_marked = re.match(r"""[\['"!]|\{[^{}]*:""", text)  # and not a template, as `{}x4` is
    return keys, _Document(text, lambda _: where).read() if is_plain or is_marked else text


class _Loader(yaml.SafeLoader):
    """Counts what aliases stand for while it reads, before anything is expanded."""

    yaml_implicit_resolvers: dict[Any, Any] = {
        None: [(_TAG + name, re.compile(f"(?:{pattern})\\Z")) for name, pattern in _PLAIN.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.size = self.depth = 0.0
        self.sizes: dict[yaml.Node, float] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self.size
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _fault(f"options may nest {MAX_DEPTH} levels at most", event)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self.size += self.sizes.get(node, math.inf)  # unfinished, so it holds itself
        else:
            self.size += 1 + isinstance(node, yaml.ScalarNode) * len(node.value) // _LETTERS_IN_A_VALUE
            self.sizes[node] = self.size - before
        if self.size > MAX_VALUES:
            raise _fault(f"a YAML file may hold {MAX_VALUES:,} keys and values, with its aliases written out", event)
        return node


def _fault(text: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=at.start_mark)


class _Document:
    def __init__(self, text: str, place: Callable[[int], str]) -> None:
        self.text, self.place = text, place
        self.lines: dict[KeyPath, int] = {}
        self.repeats: list[str] = []
        self.texts: list[str] = []

    def read(self) -> Any:
        try:
            self.loader = _Loader(self.text)
            root = self.loader.get_single_node()
            return None if root is None else self._value(root, (), 0)
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            raise InputError(f"{self.place(line)}: holds a control character. Remove it.") from None
        except yaml.MarkedYAMLError as error:
            problem = str(error.problem)
            mark = (error.context_mark if "simple key" in str(error.context) else None) or error.problem_mark
            begun = f", in what begins on line {error.context_mark.line + 1}" if error.context_mark else ""
            hint = next((text for part, text in _HELP.items() if part in problem), "")
            raise InputError(f"{self.place(mark.line + 1 if mark else 1)}: {problem}{begun}. {hint}".strip()) from None

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _fault(f"options may nest {MAX_DEPTH} levels at most", node)
        if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            return self._section(node, path, depth)
        if isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            for item in node.value:
                if isinstance(item, yaml.ScalarNode) and not item.style and re.fullmatch(r"0[0-9]+", item.value):
                    raise _fault(
                        f"{'.'.join(path)}: write numbers with no separator or leading zero: {item.value}", item
                    )
            return [self._value(item, (*path, "[]"), depth + 1) for item in node.value]
        if not isinstance(node, yaml.ScalarNode) or node.tag not in _SCALAR_TAGS:
            raise _fault(f"an option file holds plain values, and nothing of the type {node.tag}", node)
        return self._scalar(node, path)

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        name, written = ".".join(path), self.text[node.start_mark.index : node.end_mark.index]
        if node.style == '"' and "\\" in written and not node.value.isprintable() and may_be_path(written[1:], path):
            raise _fault(f"{name}: {written} holds a control character. Write / for each backslash", node)
        if not node.style and "\n" in written and may_be_path(written, path):
            raise _fault(
                f"{name}: its value runs on into the next line. Check the indentation and the colon there", node
            )
        self.texts.append(node.value)
        try:
            return self.loader.construct_object(node)
        except (ValueError, LookupError):
            raise _fault(f"{name}: {written[:80]} cannot be read as {node.tag.removeprefix(_TAG)}", node) from None

    def _section(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for merged in (value for key, value in node.value if key.tag == f"{_TAG}merge"):
            for part in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
                if not isinstance(part, yaml.MappingNode):
                    raise _fault("<< takes sections", part)
                section |= self._value(part, path, depth + 1)
        own: dict[str, int] = {}
        for key, value in (pair for pair in node.value if pair[0].tag != f"{_TAG}merge"):
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key should be text. Put a value that begins with { in quotes", key)
            name, line = key.value, key.start_mark.line + 1
            if name != name.strip() or not name.isprintable():
                raise _fault(f"the key {name!a} holds an invisible character. Indent with plain spaces", key)
            if name in own:
                self.repeats.append(
                    f"{self.place(line)}: {'.'.join((*path, name))} is already set on line {own[name]}."
                )
            own[name] = self.lines[(*path, name)] = line
            section[name] = self._value(value, (*path, name), depth + 1)
        return section

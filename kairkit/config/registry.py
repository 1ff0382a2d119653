"""From a name in an option file to a class: a built-in name, `file.py:Name` or `package.module:Name`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pydantic

from kairkit.config.schema import Block, KeyPath
from kairkit.config.user_code import is_reference, load_reference
from kairkit.core.errors import UnknownName, did_you_mean


class Registry:
    """The built-in classes of one kind, each imported when first asked for. Names ignore case.

    `Annotated[str, registry]` is the type of an option that takes such a name. A `Choice` is for a class that brings
    options of its own.

    Args:
        kind: What messages call an entry, such as "network".
        entries: Name to `module:Class`.
        declares: The options that a class reads, with paths relative to the section that names it.
        elsewhere: Names of another registry, in lower case, each with the option that it needs.
    """

    def __init__(
        self,
        kind: str,
        entries: Mapping[str, str],
        declares: Callable[[Any], Iterable[Declaration]] = lambda _: (),
        elsewhere: Mapping[str, str] | None = None,
    ) -> None:
        self.kind = kind
        self.entries = dict(entries)
        self.declares = declares
        self._elsewhere = elsewhere or {}

    def resolve(self, name: object) -> Any:
        if isinstance(name, str) and is_reference(name):
            return load_reference(name)
        if known := self.built_in(name):
            module, _, attribute = self.entries[known].partition(":")
            return attrgetter(attribute)(importlib.import_module(module))
        if needed := self._elsewhere.get(str(name).lower()):
            raise UnknownName(f'"{name}" needs {needed}.')
        hint = did_you_mean(str(name), self.entries, f"Built in: {', '.join(self.entries)}.")
        raise UnknownName(f'there is no {self.kind} "{name}".{hint} One of your own is named as "file.py:Name".')

    def json_schema(self) -> dict[str, Any]:
        return {"anyOf": [{"enum": list(self.entries)}, {"type": "string", "pattern": ":"}]}

    def built_in(self, name: object) -> str | None:
        """The entry that `name` spells, in any case."""
        return next((known for known in self.entries if known.lower() == str(name).lower()), None)

    def _checked(self, name: str) -> str:
        if known := self.built_in(name):
            return known
        self.resolve(name)
        return name

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return pydantic.AfterValidator(self._checked).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return self.json_schema()


@dataclass(frozen=True)
class Choice:
    """`key`, in the section at `path`, names a class of `registry`, which declares further options there."""

    path: KeyPath
    key: str
    registry: Registry
    default: str | None = None
    optional: bool = False
    """Whether the whole section may be absent."""


Declaration = Block | Choice

"""From a name in an option file to a class: a built-in name, `file.py:Name` or `package.module:Name`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kairkit.config.schema import Block, KeyPath
from kairkit.config.user_code import is_reference, load_reference
from kairkit.core.errors import UnknownName, did_you_mean


class Registry:
    """The built-in classes of one kind, each imported when first asked for. Names ignore case.

    Args:
        kind: What messages call an entry, such as "network".
        entries: Name to `module:Class`.
        declares: The options that a class reads, with paths relative to the section that names it.
    """

    def __init__(
        self, kind: str, entries: Mapping[str, str], declares: Callable[[Any], Iterable[Declaration]] = lambda _: ()
    ) -> None:
        self.kind = kind
        self.entries = dict(entries)
        self.declares = declares

    def resolve(self, name: object) -> Any:
        if isinstance(name, str) and is_reference(name):
            return load_reference(name)
        for known, reference in self.entries.items():
            if known.lower() == str(name).lower():
                module, _, attribute = reference.partition(":")
                return getattr(importlib.import_module(module), attribute)
        hint = did_you_mean(str(name), self.entries, f"Built in: {', '.join(self.entries)}.")
        raise UnknownName(f'there is no {self.kind} "{name}".{hint} One of your own is named as "file.py:Name".')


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

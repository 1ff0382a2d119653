"""Checking merged options against what the chosen parts declare, with all faults reported at once."""

import inspect
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from kairkit.config.layers import Layers
from kairkit.config.registry import Choice, Declaration
from kairkit.config.schema import Block, KeyPath, without_prefix
from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError, nearest, raise_faults, suggesting

_MISSPELT = 0.8  # the similarity above which an unknown key is taken for a slip
_NO_ARGUMENT = (
    "your network has no argument of this name. If the define_G of a project built on KAIR renames or reads it, "
    "train with --project."
)

logger = logging.getLogger("train")


class Checker:
    """Collects faults, and writes values back in their declared types (`"1e5"` becomes 100000)."""

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.faults: dict[KeyPath, str] = {}
        self.known: dict[KeyPath, set[str]] = defaultdict(set)
        self.known[()].add("datasets")  # a command declares only those that it loads
        self.unused: dict[KeyPath, set[str]] = defaultdict(set)
        self.choices: list[Choice] = []
        self.users_class: dict[KeyPath, bool] = {}  # section -> whether the class that reads it is the user's
        self.chosen: dict[KeyPath, Any] = {}  # section -> that class
        self.unresolved: set[KeyPath] = set()

    def check(self, declarations: Iterable[Declaration], *, lenient: bool = False) -> None:
        for declaration in declarations:
            section = self._section(declaration.path)
            if isinstance(declaration, Block):
                self._check_block(declaration, section or {})
            elif section is not None or not declaration.optional:
                self._check_choice(declaration, section or {}, lenient)

    def check_unknown_keys(self) -> None:
        """A near miss is a fault, unless a class of the user's may read it. Other unknown keys warn."""
        for path, known in list(self.known.items()):
            for key in self._section(path) or {}:
                written = (*path, key) in self.layers.origins and not key.startswith(("_", "$"))
                # What KAIR's files carry for other networks, the user's may well have been meant to get.
                unused = {"scale"} if path == ("netG",) and self.users_class.get(path) else self.unused[path]
                if written and key not in known | unused and path != ("datasets",):
                    self._judge_unknown(path, key)

    def fault(self, path: KeyPath, text: str) -> None:
        # `scale` and `n_channels` are copied into other sections: say their fault once.
        if len(path) == 1 or path in self.layers.origins or path[-1:] not in self.faults:
            self.faults.setdefault(path, self._describe(path, text))

    def raise_faults(self) -> None:
        raise_faults(list(self.faults.values()))

    def _describe(self, path: KeyPath, text: str) -> str:
        return f"{self.layers.origin(path)}: {'.'.join(path)}: {text}"

    def _section(self, path: KeyPath) -> dict[str, Any] | None:
        section: Any = self.layers.values
        for depth, key in enumerate(path):
            self.known[path[:depth]].add(key)
            section = section.get(key)
            if not isinstance(section, dict):
                if section is not None:
                    self.fault(path[: depth + 1], "should be a section, in { }")
                return None
        return section

    def _check_block(self, block: Block, section: dict[str, Any]) -> None:
        self.known[block.path].update(block.keys())
        self.unused[block.path].update(block.options.unused_keys)
        try:
            options = block.options.model_validate(without_prefix(section, block.prefix))
        except pydantic.ValidationError as error:
            for key, text in block.options.explain(error):
                self.fault((*block.path, block.prefix + key) if key else block.path, text)
            return
        for key, value in options.model_dump(mode="json", exclude_unset=True, warnings=False).items():
            if section.get(block.prefix + key) is not None:
                section[block.prefix + key] = value

    def _check_choice(self, choice: Choice, section: dict[str, Any], lenient: bool) -> None:
        self.known[choice.path].add(choice.key)
        self.choices.append(choice)
        name = choice.default if section.get(choice.key) is None else section[choice.key]
        users = isinstance(name, str) and is_reference(name)
        owns_section = choice.path != ("train",)  # a loss is named there, but reads only its own keys
        try:
            if name is None:
                raise InputError(f"is required. Built in: {', '.join(choice.registry.entries)}.")
            chosen = choice.registry.resolve(name)
            declared = [_under(choice.path, item) for item in choice.registry.declares(chosen)]
        except InputError as error:
            if owns_section:
                self.unresolved.add(choice.path)
            if users or not lenient:  # a task of the user's may build this part by itself
                self.fault((*choice.path, choice.key), str(error))
            return
        if owns_section:
            self.users_class[choice.path], self.chosen[choice.path] = users, chosen
        self.check(declared, lenient=users)

    def _judge_unknown(self, path: KeyPath, key: str) -> None:
        if advice := self.layers.wording.advice_on((*path, key)):
            return self.fault((*path, key), advice)
        read_by_task = path == () or path not in self.users_class
        if path in self.unresolved or (read_by_task and () in self.unresolved):
            return  # the class that would know this key is itself in doubt
        users = self.users_class.get(path) or (read_by_task and self.users_class.get(()))
        if not users and key in self._keys_of_other_parts(path):
            if (self._section(path) or {})[key] is not None:  # null takes back what a file has inherited
                logger.warning(self._describe((*path, key), "has no effect, as none of the chosen parts reads it."))
            return
        if users and (*path, key) == ("test",):  # the base reads it for any task, and a user's may give it other keys
            return
        if path[:1] == ("datasets",) and self.users_class.get(path) and _is_in_code(self.chosen[path], key):
            return
        guess = nearest(key, self.known[path], _MISSPELT) or _swapped(key, self.known[path])
        if guess and not users and guess != "device":  # files older than that key hold `devices` or `device_id`
            self.fault((*path, key), f"unknown key.{suggesting(guess)}")
            return
        homes = [".".join((*other, key)) for other, keys in self.known.items() if key in keys]
        guess = guess or (homes[0] if homes else nearest(key, self.known[path]))
        text = "not a key of kairkit's; your own classes can read it." if users else "unknown key, which nothing reads."
        if path == ("netG",) and self.users_class.get(path):
            text = _NO_ARGUMENT
        logger.warning(self._describe((*path, key), text + suggesting(guess)))

    def _keys_of_other_parts(self, path: KeyPath) -> set[str]:
        keys: set[str] = set()
        for choice in self.choices:
            if choice.path == path or (not choice.path and path not in self.users_class):
                for _, declaration in walk([choice], deep=False):
                    if declaration.path == path:
                        keys.update(declaration.keys() if isinstance(declaration, Block) else [declaration.key])
                    elif declaration.path[:-1] == path:
                        keys.add(declaration.path[-1])
        return keys


def walk(
    declarations: Iterable[Declaration], *, deep: bool = True, owner: str = ""
) -> Iterator[tuple[str, Declaration]]:
    """Every declaration of every built-in class that can be chosen, each with the name of its nearest owner."""
    for declaration in declarations:
        yield owner, declaration
        if isinstance(declaration, Choice) and (deep or not owner):
            for name in declaration.registry.entries:
                declared = declaration.registry.declares(declaration.registry.resolve(name))
                yield from walk((_under(declaration.path, item) for item in declared), deep=deep, owner=name)


def _is_in_code(chosen: Any, key: str) -> bool:
    """Whether the file of this class holds the key in quotes, which a misspelt one is not."""
    with suppress(OSError, TypeError):  # a notebook's has none
        return json.dumps(key).encode() in Path(inspect.getfile(chosen)).read_bytes().replace(b"'", b'"')
    return False


def _under(path: KeyPath, declaration: Declaration) -> Declaration:
    return replace(declaration, path=path + declaration.path)


def _swapped(key: str, candidates: Iterable[str]) -> str | None:
    """The same letters in another order, which similarity misses in short keys such as `tsak`."""
    return next((candidate for candidate in sorted(candidates) if sorted(candidate) == sorted(key)), None)

"""How a part of the framework declares the options that it reads.

One declaration gives the typed values, the checks before a run, `options/schema.json` and the reference page.
"""

from __future__ import annotations

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import pydantic

from kairkit.core.errors import InputError, did_you_mean

KeyPath = tuple[str, ...]
OptionsT = TypeVar("OptionsT", bound="Options")


class Options(pydantic.BaseModel):
    """Typed options: one field for each key, with its meaning in a docstring below it.

    Null means the default; zero and false mean zero and false. Keys of other parts are passed over. A validator of
    the whole class raises `ValueError("key: cause")` to lay the fault at one key.
    """

    model_config = pydantic.ConfigDict(
        use_attribute_docstrings=True,
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        arbitrary_types_allowed=True,
    )

    unused_keys: ClassVar[frozenset[str]] = frozenset()
    """Keys that KAIR's files carry in this section and that nothing reads. They pass without a warning."""

    @classmethod
    def read(cls: type[OptionsT], section: Mapping[str, Any] | None, prefix: str = "", where: str = "") -> OptionsT:
        """The options among `section`'s keys that begin with `prefix`. `where` names the section in errors."""
        try:
            return cls.model_validate(without_prefix(section, prefix))
        except pydantic.ValidationError as error:
            lines = (".".join(filter(None, (where, prefix + key))) + f": {text}" for key, text in cls.explain(error))
            raise InputError("\n".join(lines)) from None

    @classmethod
    def explain(cls, error: pydantic.ValidationError) -> Iterator[tuple[str, str]]:
        """One `(key, cause)` for each faulty key, in plain words."""
        causes: dict[str, list[str]] = {}
        given: dict[str, Any] = {}
        for detail in error.errors():
            key = str(detail["loc"][0]) if detail["loc"] else ""
            text = detail["msg"].removeprefix("Value error, ").replace("Input should", "should").split(", unable")[0]
            if not key and (named := re.match(r"(\w+): (.*)", text, re.DOTALL)):
                key, text = named.groups()
            elif detail["type"] == "missing" and len(detail["loc"]) == 1:
                text = f"is required. {cls.model_fields[key].description or ''}".strip()
            elif key and detail["type"] != "value_error":
                given.setdefault(key, detail["input"])
            causes.setdefault(key, []).append(text)
        for key, texts in causes.items():
            text = ", or ".join(dict.fromkeys(texts))  # a union fails once for each of its members
            if key in given:
                text += f" (found {json.dumps(given[key], default=str, ensure_ascii=False)[:80]})"
                if hint := did_you_mean(str(given[key]), _literals(cls.model_fields[key].annotation)):
                    text += f".{hint}"
            yield key, text

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            return {key: value for key, value in values.items() if value is not None}
        return values

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        kinds = set(_leaves(annotation))
        if Any in kinds:
            return value
        if isinstance(value, bool) and bool not in kinds:
            raise ValueError(f"cannot be {json.dumps(value)}; leave it out or write null for the default")
        if isinstance(value, str):
            value = {choice.lower(): choice for choice in _literals(annotation)}.get(value.lower(), value)
        return value if str in kinds else _unquote_numbers(value)


@dataclass(frozen=True)
class Block:
    """`options` are read from the section at `path`, each key with `prefix` before it."""

    path: KeyPath
    options: type[Options]
    prefix: str = ""

    def keys(self) -> list[str]:
        return [self.prefix + name for name in self.options.model_fields]


def without_prefix(section: Mapping[str, Any] | None, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in (section or {}).items() if key.startswith(prefix)}


@functools.cache
def signature_options(factory: Callable[..., Any]) -> type[Options]:
    """The options of a class that takes plain arguments: one for each, described by its docstring's `Args:`.

    A class attribute `option_names`, from argument to key, covers arguments whose option has another name.
    """
    renamed = getattr(factory, "option_names", {})
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        hints = {}
    entries = re.findall(r"^ {4}(\w+): (.+(?:\n {8}.+)*)", inspect.getdoc(factory) or "", re.MULTILINE)
    meanings = {name: " ".join(text.split()) for name, text in entries}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name.startswith("_"):
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        field = pydantic.Field(default, description=meanings.get(name))
        fields[renamed.get(name, name)] = (hints.get(name, Any), field)
    unwritten = {"use_attribute_docstrings": False}  # pydantic would search every module for the class's source
    return pydantic.create_model(f"{factory.__name__}Options", __base__=Options, __cls_kwargs__=unwritten, **fields)


def _leaves(annotation: Any) -> Iterator[Any]:
    """The plain types and literal values inside an annotation."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Annotated:
        yield from _leaves(arguments[0])
    elif typing.get_origin(annotation) is Literal:
        yield from arguments
    elif arguments:
        for argument in arguments:
            yield from _leaves(argument)
    else:
        yield annotation


def _literals(annotation: Any) -> list[str]:
    return [leaf for leaf in _leaves(annotation) if isinstance(leaf, str)]


def _unquote_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", value):
        return int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    return value

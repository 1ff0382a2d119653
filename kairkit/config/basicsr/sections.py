"""Reading their file key by key, so that none is passed over, and noting where each of our keys came from."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import pydantic

from kairkit.config.schema import KeyPath, Options
from kairkit.config.wording import Wording
from kairkit.core.errors import did_you_mean, nearest, raise_faults, suggesting

# What Restormer, traiNNer-redux and NAFSSR add, and that changes a result unless it is switched off.
_OF_FORKS = re.compile(
    r"accum_iter|amp_bf16|(blur|jpeg)_prob2?|ema_power|fast_matmul|(final_)?kernel_range2?|flip_RGB|geometric_augs"
    r"|grad_clip(_max_norm)?|gt_size(s|_h|_w)|iters|losses|lq_(size|usm)|mini_batch_sizes|mixing_augs|mixup"
    r"|resize_mode_\w+|sigma_(range|test|type)|thicklines_prob|tile_(overlap|size)|use_(amp|grad_clip|moa|vflip)"
)
_MISSPELT = 0.8
_WORDS = {"dataroot_H": "dataroot_gt", "dataroot_L": "dataroot_lq", "H_size": "gt_size"}

logger = logging.getLogger("train")


class Translation:
    def __init__(self, place_of: Callable[[KeyPath], str]) -> None:
        self.values: dict[str, Any] = {}
        self.wording = Wording(place_of, words=_WORDS)
        self.faults: dict[KeyPath, str] = {}
        self.sections: list[Section] = []

    def finish(self) -> None:
        homes = {key: section.path for section in self.sections for key in section.known}
        for section in self.sections:
            section.judge_the_rest(homes)
        raise_faults(list(self.faults.values()))
        self.wording.foreign = {(*section.path, key) for section in self.sections for key in section.known}


class Section:
    """One of theirs. An absent one is false, and gives the defaults."""

    def __init__(self, values: Mapping[str, Any], path: KeyPath, out: Translation) -> None:
        self.values, self.path, self.out = values, path, out
        self.known: set[str] = set()
        self.takes_any_key = True
        """False where the keys are the arguments of a class."""
        out.sections.append(self)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def section(self, key: str, *, required: bool = False) -> "Section":
        values = self.need(key) if required else self.get(key)
        if not isinstance(values, Mapping | None):
            self.fault(key, "should be a section, with its keys indented on the lines below")
        return Section(values if isinstance(values, Mapping) else {}, (*self.path, key), self.out)

    def get(self, key: str, kind: Any = Any, default: Any = None) -> Any:
        """The value as `kind`. After a fault, as for null, the default."""
        self.known.add(key)
        if key not in self:
            return default
        try:
            return dict(_reader(kind).model_validate({"value": self.values[key]}))["value"]
        except pydantic.ValidationError as error:
            self.fault(key, next(_reader(kind).explain(error))[1])
            return default

    def need(self, key: str, kind: Any = Any, stand_in: Any = None) -> Any:
        """`stand_in` only lets the search for faults go on."""
        if key not in self and (self or not self.path):
            self.fault(key, "is required.")
        return self.get(key, kind, stand_in)

    def choose(self, key: str, choices: Collection[str], otherwise: str = "") -> str | None:
        """After a fault here, the other keys cannot be judged."""
        if (name := self.need(key, str)) in choices:
            return name
        if name is not None:
            hint = did_you_mean(name, choices, cutoff=0.85)
            self.fault(key, f'"{name}" is not supported.{hint} Supported are {", ".join(choices)}. {otherwise}'.strip())
        self.rest()
        return None

    def put(self, ours: str | KeyPath, value: Any, key: str | None = None) -> None:
        """Set one of our keys, unless the value is None. It stems from `key`, or from this whole section."""
        path = tuple(ours.split(".")) if isinstance(ours, str) else ours
        self.out.wording.sources[path] = (*self.path, key) if key else self.path
        if value is not None:
            section = functools.reduce(lambda above, name: above.setdefault(name, {}), path[:-1], self.out.values)
            section[path[-1]] = value

    def copy(self, key: str, ours: str | KeyPath, kind: Any = Any, default: Any = None) -> Any:
        self.put(ours, value := self.get(key, kind, default), key)
        return value

    def rest(self) -> dict[str, Any]:
        """The keys that nothing has asked for, which hereby count as read."""
        rest = {key: value for key, value in self.values.items() if key not in self.known and key[:1] != "_"}
        self.known.update(rest)
        return rest

    def ignore(self, *keys: str) -> None:
        """For those that do not bear on the result."""
        self.known.update(keys)

    def without_effect(self, reason: str, *keys: str) -> None:
        for key in keys:
            if key not in self.known and self.get(key) not in (None, {}):
                self.warn(key, f"has no effect {reason}, as in BasicSR.")

    def fault(self, key: str | None, text: str) -> None:
        self.out.faults.setdefault((*self.path, key) if key else self.path, self.describe(key, text))

    def warn(self, key: str | None, text: str) -> None:
        logger.warning(self.describe(key, text))

    def describe(self, key: str | None, text: str) -> str:
        path = (*self.path, key) if key else self.path
        return f"{self.out.wording.place_of(path)}: {'.'.join(path)}: {text}"

    def judge_the_rest(self, homes: Mapping[str, KeyPath]) -> None:
        """BasicSR passes over a key that it does not know, but a fork may read it."""
        known = set(self.known)
        for key, value in self.rest().items():
            guess = nearest(key, known - self.values.keys(), _MISSPELT)
            if _OF_FORKS.fullmatch(key):
                if not _is_off(key, value):
                    self.fault(key, "would change the result, and is not supported. Remove it to do without.")
            elif guess or not self.takes_any_key:
                self.fault(key, f"unknown key.{suggesting(guess, 'Known here are ' + ', '.join(sorted(known)) + '.')}")
            elif key in homes and (self.path or isinstance(value, Mapping)) and value is not None:
                home = ".".join(homes[key]) or "the top level"
                self.fault(key, f"nothing reads it here. It belongs to {home}: check the indentation.")
            elif self.path[:1] == ("train",) and not _is_off(key, value):
                self.fault(key, "is no key of BasicSR's, and is not supported. Remove it to train without it.")
            else:
                self.warn(key, "has no effect, as in BasicSR. kairkit's own options are given with --set.")


def _is_off(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("mixup") is False
    return value == 1 if key == "accum_iter" else not value


@functools.cache
def _reader(kind: Any) -> type[Options]:
    return pydantic.create_model("Value", __base__=Options, value=(kind, ...))

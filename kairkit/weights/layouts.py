"""The keys under which different projects publish the same network.

A network with a method `key_layouts` gives one `Layout` for each, its own among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from kairkit.core.errors import InputError
from kairkit.weights.keys import Tensors, prefixes_holding, stored_state

ORIGIN = "published_as"
"""The attribute of a network, and the key of a file's description, that holds an `Origin` as a dict."""


@dataclass(frozen=True)
class Layout:
    name: str
    """Stored in weights files, so it cannot change."""
    layers: Sequence[str]
    """In the same order in all of a network's layouts."""
    constants: Tensors = field(default_factory=dict)
    """What only this layout stores."""


class Origin(NamedTuple):
    """How the foreign file that a network started from held it."""

    layout: str = ""
    prefix: str = ""
    wrapper: str = ""

    @classmethod
    def of(cls, network: nn.Module) -> "Origin":
        """For a network that had no such file, what is usual for its kind."""
        noted = getattr(network, ORIGIN, None)
        if not isinstance(noted, Mapping):
            noted = {name: getattr(network, f"usual_{name}", "") for name in cls._fields}
        origin = cls(*(str(noted.get(name) or "") for name in cls._fields))
        return origin if any(origin.layout == each.name for each in renamings(network)) else origin._replace(layout="")


@dataclass(frozen=True)
class Renaming:
    """Between a network's keys and those of one layout. Without a name, it changes nothing."""

    name: str = ""
    theirs: Mapping[str, str] = field(default_factory=dict)
    """For each of the network's layers."""
    constants: Tensors = field(default_factory=dict)

    def outward(self, state: Tensors) -> Tensors:
        return self.constants | _renamed(state, self.theirs)

    def inward(self, tensors: Tensors, source: str) -> Tensors:
        for key, wanted in self.constants.items():
            found = tensors.get(key, wanted)
            if found.shape != wanted.shape or not torch.allclose(found.float(), wanted, rtol=2e-3):
                raise InputError(
                    f"{source} has {found.flatten()[:9].tolist()} as {key}, but the options of netG give "
                    f"{wanted.flatten()[:9].tolist()}. Set its rgb_mean and img_range as they were in training."
                )
        own = {their: layer for layer, their in self.theirs.items()}
        return _renamed({key: tensor for key, tensor in tensors.items() if key not in self.constants}, own)


def renamings(network: nn.Module) -> list[Renaming]:
    """The first keeps the network's own keys."""
    layouts: Sequence[Layout] = getattr(network, "key_layouts", list)()
    present = {key.rpartition(".")[0] for key in stored_state(network)} if layouts else set()
    own = next((layout for layout in layouts if present == set(layout.layers)), None)
    if own is None:  # a subclass may have other layers
        return [Renaming()]
    ordered = sorted(layouts, key=lambda layout: layout is not own)
    return [Renaming(layout.name, dict(zip(own.layers, layout.layers)), layout.constants) for layout in ordered]


def closest_renaming(tensors: Tensors, network: nn.Module) -> Renaming:
    """The one with which a file has most of the network's keys, under any prefix."""
    state, found = stored_state(network), renamings(network)
    if len(found) == 1:
        return found[0]
    return max(found, key=lambda each: max(prefixes_holding(tensors, each.outward(state)).values(), default=0))


def is_same_network(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two specs name one network in two layouts. Its sizes are left to the tensors."""
    names = {str(spec.get("net_type")).lower() for spec in (one, other)}
    is_plain = all(
        (spec.get("act_mode"), spec.get("upsample_mode")) == ("L", "upconv") and spec.get("scale") in (2, 4)
        for spec in (one, other)
        if spec.get("net_type") == "rrdb"
    )
    return is_plain and (names <= {"rrdb", "rrdbnet", "basicsr_rrdbnet"} or names <= {"msrresnet1", "msrresnet"})


def rrdb_layouts(blocks: int, doublings: int) -> list[Layout]:
    """ESRGAN's generator, with leaky ReLUs and nearest-neighbour steps."""
    dense = [(block, part, layer) for block in range(blocks) for part in (1, 2, 3) for layer in range(1, 6)]
    steps, tail = range(1, doublings + 1), 3 * doublings + 2
    layers = {
        name: [
            "model.0",
            *(f"model.1.sub.{block}.RDB{part}.conv{layer}{'.0' * (layer <= chained)}" for block, part, layer in dense),
            f"model.1.sub.{blocks}",
            *(f"model.{number}" for number in (*(3 * step for step in steps), tail, tail + 2)),
        ]
        for name, chained in (("esrgan", 5), ("kair", 4))
    } | {
        "bsrgan": [
            "conv_first",
            *(f"RRDB_trunk.{block}.RDB{part}.conv{layer}" for block, part, layer in dense),
            *("trunk_conv", *(f"upconv{step}" for step in steps), "HRconv", "conv_last"),
        ],
        "basicsr": [
            "conv_first",
            *(f"body.{block}.rdb{part}.conv{layer}" for block, part, layer in dense),
            *("conv_body", *(f"conv_up{step}" for step in steps), "conv_hr", "conv_last"),
        ],
    }
    return [Layout(name, names) for name, names in layers.items()]


def _renamed(tensors: Tensors, layers: Mapping[str, str]) -> Tensors:
    parts = ((key.rpartition("."), tensor) for key, tensor in tensors.items())
    return {layers.get(layer, layer) + dot + name: tensor for (layer, dot, name), tensor in parts}

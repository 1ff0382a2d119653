"""Pairing the tensors of a file with those of a network."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from kairkit.core.errors import some

Tensors = dict[str, torch.Tensor]

SCORES = ("top1", "weight_scale", "epoch")  # what classifiers save beside unwrapped weights

_STEP_COUNTER = "num_batches_tracked"  # files from before torch 0.4.1, and many converted ones, lack it


@dataclass(frozen=True)
class Match:
    found: Tensors
    """The file's tensors that fit, under the network's keys."""
    missing: list[str]
    unused: list[str]
    misshapen: list[str]
    by_position: bool

    @property
    def complete(self) -> bool:
        return not (self.missing or self.unused or self.misshapen)

    def differences(self, limit: int = 3) -> str:
        kinds = {
            "of another shape": self.misshapen,
            "missing from the file": self.missing,
            "only in the file": self.unused,
        }
        return "; ".join(f"{len(keys):,} {kind} ({some(keys, limit)})" for kind, keys in kinds.items() if keys)


def match_tensors(tensors: Tensors, network: nn.Module, *, by_position: bool) -> Match:
    """Pair by name, allowing for gaps in the numbers of layers. `by_position` also allows for renamed layers."""
    own, derived = stored_state(network), _derived_keys(network)
    offered = _without(tensors, derived | (set(SCORES) - own.keys()))
    sources = {key: key for key in own if key in offered}  # the network's key -> the file's
    if own.keys() != offered.keys():
        sources = _pair_renumbered(offered, own) or (by_position and _pair_in_order(offered, own)) or sources

    found, misshapen = {}, []
    for key, source in sources.items():
        if _shape(offered[source]) == _shape(own[key]):
            found[key] = offered[source]
        else:
            misshapen.append(f"{key} is {_shape(offered[source])} in the file but {_shape(own[key])} in the network")
    for key in network.state_dict().keys() - own.keys() - derived:
        statistics = key.replace(_STEP_COUNTER, "running_var")
        if statistics in found and (source := sources[statistics].replace("running_var", _STEP_COUNTER)) in tensors:
            found[key] = tensors[source]

    used = set(sources.values())
    return Match(
        found=found,
        missing=[key for key in own if key not in sources],
        unused=[key for key in offered if key not in used],
        misshapen=misshapen,
        by_position=any(key != source for key, source in sources.items()),
    )


def stored_state(network: nn.Module) -> Tensors:
    """The entries of the state dict that a file must supply."""
    return _without(network.state_dict(), _derived_keys(network))


def under_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def prefixes_holding(file_keys: Iterable[str], keys: Collection[str]) -> Counter[str]:
    """For each prefix, the empty one too, how many of `keys` the file has under it."""
    return Counter(
        file_key[: start.end()]
        for file_key in file_keys
        for start in re.finditer(r"^|\.", file_key)
        if file_key[start.end() :] in keys
    )


def _derived_keys(network: nn.Module) -> set[str]:
    """Buffers that follow from a module's settings, such as SwinIR's masks. Modules list them in `derived_buffers`."""
    return {
        f"{path}.{name}" if path else name
        for path, module in network.named_modules(remove_duplicate=False)
        for name in getattr(module, "derived_buffers", ())
    }


def _pair_renumbered(offered: Tensors, own: Tensors) -> dict[str, str]:
    """Pair the same layers numbered otherwise: folding BatchNorm leaves 0, 2, 5, 8 where others have 0, 2, 4, 6.

    Any other gap is a layer without weights, such as an upsampling, that only one of the networks has.
    """
    theirs, ours = _by_rank(offered), _by_rank(own)
    if theirs.keys() != ours.keys() or len(theirs) != len(offered) or len(ours) != len(own):
        return {}
    pairs = [pair for ranked in ours for pair in zip(theirs[ranked][1], ours[ranked][1])]
    extra = {(their.length - our.length, our.after_layer) for their, our in pairs if their.length != our.length}
    if extra not in (set(), {(1, True)}, {(-1, True)}):
        return {}
    return {key: theirs[ranked][0] for ranked, (key, _) in ours.items()}


class _Gap(NamedTuple):
    """The numbers that are missing before a layer's."""

    length: int
    after_layer: bool
    """Whether they follow a convolution or a linear layer, as a folded BatchNorm did."""


def _by_rank(tensors: Tensors) -> dict[tuple[str, ...], tuple[str, list[_Gap]]]:
    """Each key and the gaps before its numbers, under its parts with each number replaced by its rank.

    A lone 0 is dropped, as folding may replace a Sequential by its last remaining member.
    """
    paths = {key: tuple(key.split(".")) for key in tensors}
    numbers = defaultdict(set)
    for path in paths.values():
        for depth, part in enumerate(path):
            if part.isdecimal():
                numbers[path[:depth]].add(int(part))

    found = {}
    for key, path in paths.items():
        ranked, gaps = [], []
        for depth, part in enumerate(path):
            if not part.isdecimal():
                ranked.append(part)
            elif numbers[path[:depth]] != {0}:
                earlier = [number for number in numbers[path[:depth]] if number < int(part)]
                previous = max(earlier, default=-1)
                weight = tensors.get(".".join((*path[:depth], str(previous), "weight")))
                ranked.append(str(len(earlier)))
                gaps.append(_Gap(int(part) - previous - 1, weight is not None and weight.ndim > 1))
        found[tuple(ranked)] = key, gaps
    return found


def _pair_in_order(offered: Tensors, own: Tensors) -> dict[str, str]:
    """Pair renamed layers by position, if every shape agrees and nothing suggests that the order has changed."""
    if list(map(_shape, offered.values())) != list(map(_shape, own.values())):
        return {}
    sources = dict(zip(own, offered))
    moved = any(source in own and source != key for key, source in sources.items())
    # safetensors lists keys by the alphabet, in which layer 10 comes before layer 2.
    alphabetical = list(offered) == sorted(offered) != sorted(offered, key=_natural_order)
    return {} if moved or alphabetical else sources


def _natural_order(key: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)


def _without(tensors: Tensors, keys: Collection[str]) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if key not in keys and not key.endswith(_STEP_COUNTER)}


def _shape(entry: object) -> str:
    return "x".join(map(str, getattr(entry, "shape", ()))) or "a scalar"

"""The one weights loader: find the network in a file, pair its tensors with a module's, and say what happened."""

import json
import logging
import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kairkit.core.copies import copy_of
from kairkit.core.errors import InputError, some
from kairkit.core.files import StrPath, atomic_write
from kairkit.core.folders import suffix_of
from kairkit.weights.folding import can_fold, fold_batchnorm
from kairkit.weights.keys import SCORES, Match, Tensors, match_tensors, prefixes_holding, stored_state, under_prefix
from kairkit.weights.layouts import ORIGIN, Origin, closest_renaming, renamings
from kairkit.weights.onnx import is_onnx, onnx_description
from kairkit.weights.tensorfile import DESCRIPTION_KEY, load_tensors

logger = logging.getLogger("train")

_WRAPPERS = ("params", "params_ema", "state_dict", "model_state_dict", "encoder", "model", "net")
_PARALLEL_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
_MOMENTUM_ENCODER = "encoder_k."
_PROFILER_COUNTERS = ("total_ops", "total_params")  # thop leaves these buffers in every module that it has measured


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    description: dict[str, Any] | None = None
    """What `save_weights` was told about the network. None for a foreign file."""
    wrapper: str | None = None
    """The key under which the file held the tensors."""
    others: tuple[str, ...] = ()
    """The keys of the file's other sets of weights."""
    parallel_prefix: str = ""
    """What was taken off each key."""

    def origin(self, layout: str = "", prefix: str = "") -> Any:
        """How a network with these tensors was published, as a dict. A file of ours passes on what it was told."""
        if self.description:
            return self.description.get(ORIGIN)
        return Origin(layout, self.parallel_prefix + prefix, self.wrapper or "")._asdict()


class Misfit(InputError):
    """The file holds another network."""


def read_weights(path: StrPath, param_key: str | None = "params") -> Weights:
    """One network's tensors, without the prefixes of DDP and `torch.compile`. `param_key` is the preferred wrapper."""
    if is_onnx(path):
        raise InputError(f"{path} is an ONNX graph, which only main_test.py runs. Name the weights it was made from.")
    content = load_tensors(path, foreign_objects=True)
    sets = dict(_state_dicts(content))
    if not sets:
        raise _no_weights(content, path)
    keys = _choose_set(sets, path, param_key)
    state = sets.pop(keys)
    tensors = {
        key: value for key, value in state.items() if _is_entry(key, value) and not key.endswith(_PROFILER_COUNTERS)
    }
    others = tuple("/".join(other) for other in sets if other)
    bare = _strip_parallel(tensors)
    stripped = next((key.removesuffix(short) for key, short in zip(tensors, bare)), "")
    return Weights(bare, _description(state, path), "/".join(keys) or None, others, stripped)


def read_description(path: StrPath, param_key: str | None = "params") -> dict[str, Any]:
    """What a weights file or an ONNX file says of itself. Empty for a foreign one."""
    return (_sound(onnx_description(path), path) if is_onnx(path) else read_weights(path, param_key).description) or {}


def save_weights(
    path: StrPath, network: nn.Module, description: dict[str, Any] | None = None, wrapper: str | None = None
) -> None:
    """Write a state dict, bare or under `wrapper`, or safetensors if the name ends so. Equal weights, equal bytes."""
    _save(path, network.state_dict(), description, wrapper)


def save_as_published(path: StrPath, network: nn.Module, description: dict[str, Any], origin: Origin) -> Origin:
    """As `save_weights`, in other keys and a wrapper. Returns those that the file has."""
    own, known = network.state_dict(), {renaming.name: renaming for renaming in renamings(network)}
    if origin.layout and origin.layout not in known:
        raise InputError(f'it has no layout "{origin.layout}", only {some(filter(None, known)) or "its own keys"}')
    renaming = known[origin.layout or next(iter(known))]
    origin = Origin(renaming.name, origin.prefix, origin.wrapper * (suffix_of(path) != ".safetensors"))
    state = OrderedDict((origin.prefix + key, tensor) for key, tensor in renaming.outward(own).items())
    vars(state)["_metadata"] = vars(own)["_metadata"]
    _save(path, state, description | {ORIGIN: origin._asdict()}, origin.wrapper)
    return origin


def _save(path: StrPath, state: dict[str, Any], description: dict[str, Any] | None, wrapper: str | None) -> None:
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor):  # a module's extra state may be anything
            state[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    text = None if description is None else json.dumps(description, sort_keys=True)
    with atomic_write(path) as file:
        if suffix_of(path) == ".safetensors":
            from safetensors.torch import save

            file.write(save(state, {DESCRIPTION_KEY: text} if text else None))
            return
        if text:  # other tools would trip over an extra key or a wrapper, but pass over `_metadata`
            vars(state)["_metadata"][DESCRIPTION_KEY] = {"description": text}
        for key in reversed(wrapper.split("/") if wrapper else ()):
            state = {key: state}
        torch.save(state, file)


def load_weights(
    network: nn.Module,
    path: StrPath,
    *,
    strict: bool = True,
    param_key: str | None = "params",
    prefix: str | None = None,
) -> None:
    """Fill a bare network from a file. If the file's BatchNorm is folded, the network's is folded first, in place.

    Strict loading needs every tensor on both sides. Otherwise tensors pair by name and shape, and the rest is
    reported. `prefix` picks one part of a larger model. A refused file leaves the network as it was.
    """
    weights = read_weights(path, param_key)
    if {key.partition(".")[0] for key in network.state_dict()} == {"module"}:
        network = network.get_submodule("module")  # its file has just lost this prefix
    source = f"{path} ('{weights.wrapper}')" if weights.wrapper else str(path)
    renaming = closest_renaming(weights.tensors, network)
    if prefix is None:
        keys = renaming.outward(stored_state(network)).keys() - renaming.constants.keys()
        prefix = _find_prefix(weights.tensors, keys, source, preferred=f"{param_key}.")
    elif prefix:
        prefix = _PARALLEL_PREFIX.sub("", prefix.removesuffix(".") + ".")
    tensors = under_prefix(weights.tensors, prefix)
    if not tensors:
        raise InputError(f"No key in {source} begins with '{prefix}'. Its keys are {some(weights.tensors, 3)}.")
    if weights.wrapper and weights.others:  # a misspelt choice must not quietly fall back to another set
        taken = (weights.wrapper, weights.wrapper.partition("/")[0], prefix.removesuffix("."))
        if param_key and param_key not in (*taken, *_WRAPPERS):
            raise InputError(
                f"{path} has no weights under '{param_key}', only under {some([weights.wrapper, *weights.others])}. "
                "Name one of these in train.G_param_key (for E, E_param_key)."
            )
    source = f"{source}, keys '{prefix}*'" if prefix else source
    _load(network, renaming.inward(tensors, source), source, strict=strict)
    if origin := weights.origin(renaming.name, prefix):
        vars(network)[ORIGIN] = origin
    if weights.wrapper == "params" and "params_ema" in weights.others:
        logger.info(f"{path} also holds averaged weights. To take those, set train.G_param_key to params_ema.")


def load_backbone(backbone: nn.Module, path: StrPath) -> None:
    """Strictly fill a sub-network from a file of a larger model, wherever its keys lie there. Heads are ignored."""
    tensors = read_weights(path, "state_dict").tensors
    prefix = _find_prefix(tensors, stored_state(backbone), str(path), preferred="backbone.", partly=True)
    # Whatever lies inside one of the backbone's own parts must fit: a ResNet-34 is no ResNet-18 with a head.
    parts = {key.partition(".")[0] for key in backbone.state_dict()}
    tensors = under_prefix(tensors, prefix)
    head = f"{getattr(backbone, 'head_name', None)}."  # VGG's and ConvNeXt's lie inside such a part
    inside = {key: t for key, t in tensors.items() if key.partition(".")[0] in parts and not key.startswith(head)}
    _load(backbone, inside or tensors, f"{path}, keys '{prefix}*'" if prefix else str(path), strict=True, advise=False)


def _load(network: nn.Module, tensors: Tensors, source: str, *, strict: bool, advise: bool = True) -> None:
    if adapt := getattr(network, "adapt_weights", None):
        tensors = adapt(tensors)
    name = type(network).__name__
    match = match_tensors(tensors, network, by_position=not strict)
    fold = False
    if _has_statistics(match.missing) and can_fold(network):
        folded = copy_of(network)
        fold_batchnorm(folded)
        folded_match = match_tensors(tensors, folded, by_position=False)
        if fold := not folded_match.missing and not folded_match.unused:
            match = folded_match

    if not match.found or (strict and not match.complete):
        problem = "does not fit" if match.found else "has no tensor that fits"
        advice = _advice(match, tensors, network) if advise else "Choose the backbone that the file was trained with."
        raise Misfit(f"{source} {problem} the network {name}: {match.differences()}. {advice}")
    if broken := [key for key, tensor in match.found.items() if not _is_usable(tensor, network, key)]:
        raise InputError(
            f"{source} holds NaN or infinite values in {some(broken, 3)}, so the run that wrote it had diverged. "
            "Use an earlier checkpoint."
        )

    if fold:
        fold_batchnorm(network)
        logger.info(f"{source} has its BatchNorm folded, so the layers of {name} were folded too.")
    state = network.state_dict()
    state.update(match.found)
    network.load_state_dict(state)
    how = " by position, as the names differ but the layers correspond" if match.by_position else ""
    logger.info(f"Loaded {len(match.found):,} tensors into {name} from {source}{how}.")
    if not match.complete:
        logger.warning(f"Skipped, so that {name} keeps its own values there: {match.differences(limit=20)}.")


def _is_usable(tensor: torch.Tensor, network: nn.Module, key: str) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.isfinite().all():
        return True
    own = dict(network.named_buffers()).get(key)  # masks and quantisation ranges start out infinite
    return own is not None and bool(own.isinf().any()) and not tensor.isnan().any()


def _has_statistics(keys: Iterable[str]) -> bool:
    return any(key.endswith("running_var") for key in keys)


def _advice(match: Match, tensors: Tensors, network: nn.Module) -> str:
    if _has_statistics(tensors) and not _has_statistics(network.state_dict()):
        return (
            "The file has BatchNorm layers and the network has none: build it with them "
            "(an act_mode such as 'BR', not yet merged). They can be folded after loading."
        )
    advice = "Give the network the type and sizes that the file was trained with"
    if not match.found:
        return f"{advice}, or check that this is the right file."
    return f"{advice}. To start from just the tensors that fit, load non-strictly (train.G_param_strict: false)."


def _find_prefix(tensors: Tensors, keys: Collection[str], source: str, *, preferred: str, partly: bool = False) -> str:
    """Where the network's keys lie in the file. With `partly`, the best place, even if it lacks some of them."""
    held = prefixes_holding(tensors, keys)
    most = max(held.values(), default=0)
    if not most or (most < len(keys) and not partly):
        return ""
    prefixes = [prefix for prefix, count in held.items() if count == most]
    prefixes = [prefix for prefix in prefixes if _MOMENTUM_ENCODER not in prefix] or prefixes
    for prefix in (preferred, ""):
        if prefix in prefixes:
            return prefix
    if len(prefixes) > 1:
        raise InputError(
            f"{source} holds several networks that would fit, under the prefixes {some(prefixes)}. "
            f"Choose one with train.G_param_key, such as '{prefixes[0][:-1]}', or save it in a file of its own."
        )
    return prefixes[0]


def _choose_set(sets: Iterable[tuple[str, ...]], path: StrPath, param_key: str | None) -> tuple[str, ...]:
    by_name = {"/".join(keys): keys for keys in sets}
    if param_key in by_name:
        return by_name[param_key]
    for wrapper in (param_key, *_WRAPPERS):
        if inside := {name: keys for name, keys in by_name.items() if keys[:1] == (wrapper,)}:
            by_name = inside
            break
    if "" in by_name or len(by_name) == 1:
        return min(by_name.values())
    ircnn = " IRCNN uses set ceil(sigma / 2) - 1." if by_name.keys() == set(map(str, range(25))) else ""
    raise InputError(
        f"{path} holds {len(by_name)} sets of weights, under the keys {some(by_name)}. "
        f"Choose one with train.G_param_key.{ircnn}"
    )


def _no_weights(content: Any, path: StrPath) -> InputError:
    entries = content if isinstance(content, Mapping) else {}
    if any(_is_optimizer(value) for value in (content, *entries.values())):
        return InputError(
            f"{path} is an optimiser file, not a network's weights. "
            "Name the network's file instead: 5000_G.pth rather than 5000_optimizerG.pth."
        )
    holds = f"the keys {some(entries)}" if entries else f"an empty or unnamed {type(content).__name__}"
    return InputError(f"{path} holds no network's weights, only {holds}. Check that this is the right file.")


def _state_dicts(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    """Each mapping of names to tensors, down to two levels of wrapping, with the keys that lead to it."""
    if not isinstance(content, Mapping) or _is_optimizer(content):
        return
    if "_modules" in getattr(content, "__dict__", ()):
        content = dict(_module_state(content))
    names = [key for key, value in content.items() if _is_entry(key, value)]
    # A checkpoint's loose tensors, such as a loss or a generator's state, are no network.
    if names and (len(names) == len(content) or any("." in name for name in names)):
        yield keys, content
    if len(keys) < 2:
        for key, value in content.items():
            if key not in SCORES:
                yield from _state_dicts(value, (*keys, str(key)))


def _module_state(record: object, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The state dict of a module that was pickled whole, from the attributes of its stand-in."""
    attributes = vars(record)
    for name, tensor in {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}.items():
        if name not in attributes.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in attributes.get("_modules", {}).items():
        if child is not None:
            yield from _module_state(child, f"{prefix}{name}.")


def _is_entry(key: object, value: object) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith("_extra_state"))


def _is_optimizer(content: object) -> bool:
    return isinstance(content, Mapping) and "param_groups" in content and "state" in content


def _strip_parallel(tensors: Tensors) -> Tensors:
    if not all(_PARALLEL_PREFIX.match(key) or key in SCORES for key in tensors):
        return tensors  # here `module` is the name of a part
    return {_PARALLEL_PREFIX.sub("", key): tensor for key, tensor in tensors.items()}


def _description(state: Mapping[str, Any], path: StrPath) -> dict[str, Any] | None:
    try:
        text = vars(state)["_metadata"][DESCRIPTION_KEY]["description"]
    except (KeyError, TypeError):
        return None
    try:
        description = json.loads(text or "null")
    except (ValueError, TypeError, RecursionError):
        logger.warning(f"The description in {path} is damaged, and is ignored.")
        return None
    return _sound(description, path)


def _sound(description: Any, path: StrPath) -> dict[str, Any] | None:
    if not isinstance(description, dict):
        return None
    options = description.get("options", {})
    sections = [options, description.get("meta") or {}]
    sections += (
        [spec for key, spec in options.items() if key.startswith("net") and spec] if type(options) is dict else []
    )
    if not all(isinstance(section, dict) for section in sections):
        raise InputError(
            f"The description in {path} is damaged: its options and its meta are not sections. Copy the file again, or "
            "save its tensors anew as a plain dict."
        )
    return description

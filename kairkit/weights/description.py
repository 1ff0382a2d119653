"""Comparing the network that a file was trained as with the one that the options build. Each is a `spec`."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.weights.files import read_description
from kairkit.weights.layouts import is_same_network

logger = logging.getLogger("train")


class _Unseen(NamedTuple):
    refused: Literal["always", "in testing", "never"]
    """Otherwise a difference warns: fine-tuning and ablations make some on purpose."""
    effect: Callable[[Any], Any] = lambda value: value
    """What of a value counts. None: it cannot be judged, and only warns."""


_USUAL_SCALE = {"input_range": 1, "input_mean": None, "input_std": None}
# Keys that change what a network computes, and need not change the shape of any tensor. Any other key warns.
_UNSEEN = {
    "net_type": _Unseen("in testing", lambda name: None if is_reference(str(name)) else str(name).lower()),
    "act_mode": _Unseen("in testing", lambda mode: str(mode)[-1:].lower()),  # a BatchNorm may have been folded since
    "img_range": _Unseen("in testing"),
    **{key: _Unseen("in testing") for key in ("input_range", "act_type", "res_scale", "rgb_mean")},
    **{key: _Unseen("in testing") for key in ("attention_heads", "attention_window", "deformable_groups")},
    **{key: _Unseen("in testing", lambda values: values or ()) for key in ("input_mean", "input_std")},
    "backbone.variant": _Unseen("always", lambda name: str(name).startswith("tf")),  # folding and rounding keep it
    **{f"backbone.{key}": _Unseen("always") for key in ("stride_on", "padding", "bn_eps", "strides", "downsample")},
}
_ONLY_IN_TRAINING = {f"backbone.{key}" for key in ("frozen", "pretrained", "calibration_batches")}
# These change neither the weights nor their use.
_HARMLESS = {
    *("use_checkpoint", "drop_path_rate", "dropout", "cpu_cache_length"),
    *("use_checkpoint_attn", "use_checkpoint_ffn", "no_checkpoint_attn_blocks", "no_checkpoint_ffn_blocks"),
}
_compared: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()  # several layers of loading ask


def spec_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """`(dotted key, old, new)` among the keys that both sides have: a later release may give a network more."""
    if "net_type" in then and "net_type" in now:  # a spec leaves the usual scale out
        then, now = ({**spec, **_scale_of(spec)} for spec in (then, now))
    for key in (key for key in then if key in now and key not in _HARMLESS):
        old, new = then[key], now[key]
        if key == "backbone" and isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from ((f"backbone.{inner}", was, is_now) for inner, was, is_now in spec_differences(old, new))
        elif old != new:
            yield key, old, new


def _scale_of(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {key: spec.get(key) or usual for key, usual in _USUAL_SCALE.items()}


def described_network(path: StrPath) -> tuple[str, Mapping[str, Any]]:
    """The section, such as `netG`, and the spec that a file states. A foreign file's spec is empty."""
    options = read_description(path).get("options") or {}
    return next(((name, spec) for name, spec in options.items() if name.startswith("net") and spec), ("netG", {}))


def require_same_network(network: nn.Module, path: StrPath, *, testing: bool = False, within: str = "") -> None:
    """Refuse, or warn of, a file of ours whose tensors would fit `network` and compute something else.

    Args:
        testing: Refuse what only testing refuses too.
        within: Compare only the keys that begin so, such as `backbone.`.
    """
    if not (built := getattr(network, "spec", None)) or str(path) in _compared.setdefault(network, set()):
        return
    try:
        section, trained = described_network(path)
    except InputError:  # loading comes next, with the user's own key, and says what is wrong
        return
    if is_reference(str(trained.get("net_type"))) and trained["net_type"] == built.get("net_type"):
        keys = dict.fromkeys([*trained, *built])  # what `**kwargs` takes is in a spec only where it is given
        trained, built = keys | dict(trained), keys | dict(built)
    if trained.get("net_type") != built.get("net_type") and is_same_network(trained, built):
        trained = {"net_type": built["net_type"], **_scale_of(trained)}
    texts = []
    for key, old, new in spec_differences(trained, built):
        rule = _UNSEEN.get(key, _Unseen("never"))
        effects = [rule.effect(old), rule.effect(new)]
        if not key.startswith(within) or key in _ONLY_IN_TRAINING or (effects[0] == effects[1] is not None):
            continue
        texts.append(
            f"{path} was trained with {section}.{key} {json.dumps(old)}, but the options say {json.dumps(new)}."
        )
        if None not in effects and (rule.refused == "always" or (testing and rule.refused == "in testing")):
            raise InputError(f"{texts[-1]} Even if its tensors fit, they would give wrong results.")
        if key == "net_type":  # another network's keys mean something else
            break
    for text in texts:
        logger.warning(text)
    _compared[network].add(str(path))

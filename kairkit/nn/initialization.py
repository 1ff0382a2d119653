"""Drawing a network's first weights.

Two attributes steer this. A module whose `pretrained` is true is left alone, with all that is inside it. A residual
block names the last normalisation of its branch in `last_norm`, such as "bn3".
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import pydantic
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd

from kairkit.config.schema import Options
from kairkit.core.errors import UnknownName, did_you_mean

logger = logging.getLogger("train")

Draw = Callable[[Tensor], object]

_KEEP = ("default", "none")
_WEIGHTS: dict[str, Callable[[Tensor, float], object]] = {
    "normal": lambda weight, gain: weight.normal_(std=0.1).clamp_(-1, 1).mul_(gain),
    "uniform": lambda weight, gain: weight.uniform_(-0.2, 0.2).mul_(gain),
    "xavier_normal": lambda weight, gain: nn.init.xavier_normal_(weight, gain).clamp_(-1, 1),
    "xavier_uniform": nn.init.xavier_uniform_,
    "kaiming_normal": lambda weight, gain: nn.init.kaiming_normal_(weight).clamp_(-1, 1).mul_(gain),
    "kaiming_uniform": lambda weight, gain: nn.init.kaiming_uniform_(weight).mul_(gain),
    "orthogonal": lambda weight, gain: weight.copy_(nn.init.orthogonal_(weight.new_empty(weight.shape))).mul_(gain),
}
_BATCHNORM_WEIGHTS: dict[str, Draw] = {"uniform": partial(nn.init.uniform_, a=0.1, b=1.0), "constant": nn.init.ones_}


class InitOptions(Options):
    init_type: str = "default"
    """How convolutions and linear layers start: `default` or `none` (as the network builds them), `normal`, `uniform`,
    `xavier_normal`, `xavier_uniform`, `kaiming_normal`, `kaiming_uniform`, `orthogonal`, `trunc_normal` (std 0.02) or
    `trunc_normal@STD`."""
    init_bn_type: Literal["uniform", "constant"] = "uniform"
    """How BatchNorm weights start: between 0.1 and 1, or at 1. Not used by `default`, `none` and `trunc_normal`."""
    init_gain: pydantic.NonNegativeFloat = 1.0
    """Factor on the drawn weights. Not used by `default`, `none` and `trunc_normal`."""
    last_gamma: float | None = None
    """First weight of the last normalisation in each residual branch, often 0."""

    @pydantic.field_validator("init_type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        _rules(name, "uniform", 1)
        return name


def initialize(network: nn.Module, options: InitOptions) -> None:
    init_weights(network, options.init_type, options.init_bn_type, options.init_gain)
    if options.last_gamma is not None:
        _set_last_gamma(network, options.last_gamma)


@torch.no_grad()
def init_weights(
    net: nn.Module, init_type: str = "xavier_uniform", init_bn_type: str = "uniform", gain: float = 1
) -> None:
    """Redraw weights and zero biases in place, as `InitOptions` describes."""
    rules = _rules(init_type, init_bn_type, gain)
    for module in _fresh_modules(net):
        # Spectral normalisation computes `weight` from `weight_orig`.
        weight = getattr(module, "weight_orig", getattr(module, "weight", None))
        for kinds, draw in rules:
            if isinstance(module, kinds) and weight is not None:
                draw(weight)
                if isinstance(bias := getattr(module, "bias", None), Tensor):
                    bias.zero_()
                if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                    weight[module.padding_idx] = 0


def _rules(init_type: str, init_bn_type: str, gain: float) -> list[tuple[tuple[type, ...], Draw]]:
    """Which kinds of layer are redrawn, and how."""
    name = str(init_type).lower()
    if name in _KEEP:
        return []
    if name.partition("@")[0] == "trunc_normal":
        return [
            ((_ConvNd, nn.Linear, nn.Embedding), partial(nn.init.trunc_normal_, std=_std_in(name))),
            ((_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm), nn.init.ones_),
        ]
    draw = _look_up(_WEIGHTS, name, "init_type", also=(*_KEEP, "trunc_normal"))
    return [
        ((_ConvNd, nn.Linear), lambda weight: draw(weight, gain)),
        ((_BatchNorm,), lambda weight: _look_up(_BATCHNORM_WEIGHTS, init_bn_type, "init_bn_type")(weight)),
    ]


def _std_in(name: str) -> float:
    try:
        std = float(name.partition("@")[2]) if "@" in name else 0.02
    except ValueError:
        std = math.nan
    if not 0 < std < math.inf:
        raise UnknownName(f'"{name}" needs a positive number after the @, as in "trunc_normal@0.02"')
    return std


def _look_up(table: dict[str, Any], name: str, key: str, also: tuple[str, ...] = ()) -> Any:
    if name not in table:
        hint = did_you_mean(str(name), [*table, *also], f"Choose from {', '.join([*table, *also])}.")
        raise UnknownName(f'there is no {key} "{name}".{hint}')
    return table[name]


def _set_last_gamma(network: nn.Module, gamma: float) -> None:
    modules = list(_fresh_modules(network))
    norms = [block.get_submodule(name) for block in modules if isinstance(name := getattr(block, "last_norm", 0), str)]
    for norm in norms:
        nn.init.constant_(norm.get_parameter("weight"), gamma)
    if not norms:
        logger.warning("last_gamma changes nothing: no freshly built residual block has a normalisation.")
    neighbours = (pair for module in modules if isinstance(module, nn.Sequential) for pair in pairwise(module))
    if gamma == 0 and any(first in norms and isinstance(second, nn.ReLU) for first, second in neighbours):
        logger.warning(
            "With last_gamma 0 these residual branches never learn, because a ReLU follows their normalisation and "
            'passes no gradient at zero. Use a small value such as 0.1, or act_mode "BL".'
        )


def _fresh_modules(module: nn.Module) -> Iterator[nn.Module]:
    if not getattr(module, "pretrained", False):
        yield module
        for child in module.children():
            yield from _fresh_modules(child)

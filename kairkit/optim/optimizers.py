"""Optimisers from the options `<Label>_optimizer_*`."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat
from torch import nn
from torch.optim import SGD, Adam, Optimizer

from kairkit.config.registry import Registry
from kairkit.config.schema import Block, Options
from kairkit.config.user_code import is_reference
from kairkit.core.backends import backend_of
from kairkit.core.errors import InputError
from kairkit.optim.fused import can_fuse, has_sparse_gradients, prepare_fused, steps_as
from kairkit.optim.lars import Groups
from kairkit.optim.schedules import ScheduleOptions

Fraction = Annotated[float, Field(ge=0, lt=1)]


OPTIMIZERS = Registry(
    "optimiser",
    {
        "adam": "torch.optim:Adam",
        "adamw": "torch.optim:AdamW",
        "sgd": "torch.optim:SGD",
        "lars": "kairkit.optim.lars:LARS",
        "muon": "kairkit.optim.muon:Muon",
        "soap": "kairkit.optim.soap:SOAP",
    },
)
_OPTION_OF_ARGUMENT = {"weight_decay": "wd", "betas": "betas", "momentum": "momentum", "nesterov": "nesterov"}


class OptimizerOptions(Options):
    type: Annotated[str, OPTIMIZERS] = "adam"
    """The optimiser. `adam` adds the decay to the gradient; `adamw` applies it to the weights. `lars` is SGD with
    each tensor's step scaled to its norm, for large batches; it spares biases and normalisation layers. `muon`
    orthogonalises the momentum of wide weights and is `adamw` for the rest; short runs get much further with it. `soap`
    is `adamw` along the principal axes of each weight's gradients: dearer still, and for small networks worth it. Or
    an `Optimizer` of your own."""
    args: dict[str, Any] = {}
    """Further keyword arguments for the optimiser, such as `eps`. `soap` also takes `refresh`, the steps between
    two updates of its axes (40)."""
    lr: NonNegativeFloat = 1e-4
    """Base learning rate."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Adam's decay of its two moments."""
    momentum: Fraction = 0.9
    """The momentum of SGD, LARS and Muon."""
    nesterov: bool = False
    """SGD: use Nesterov's momentum."""
    wd: NonNegativeFloat = 0
    """Weight decay."""
    wd_skip_norm_bias: bool = False
    """Spare biases and normalisation layers from weight decay."""
    clipgrad: float | None = None
    """Largest norm of all gradients together. Null or 0: no clipping."""
    reuse: bool = False
    """Also write the optimiser as KAIR's `<step>_optimizer<Label>.pth`. A resume is exact either way."""


def optimizer_declarations(label: str) -> tuple[Block, Block]:
    return (
        Block(("train",), OptimizerOptions, f"{label}_optimizer_"),
        Block(("train",), ScheduleOptions, f"{label}_scheduler_"),
    )


def build_optimizer(
    modules: Iterable[nn.Module],
    opt_train: Mapping[str, Any],
    label: str,
    slow: Iterable[nn.Parameter] = (),
    slow_factor: float = 1,
) -> Optimizer:
    """An optimiser of the modules' trainable parameters, in their order: optimiser files go by position.

    The `slow` ones follow the others, at `slow_factor` times the rate.
    """
    options = OptimizerOptions.read(opt_train, f"{label}_optimizer_", "train")
    networks = nn.ModuleList(modules)
    parameters = [parameter for parameter in networks.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError(f"Nothing to train: keep a network with trainable parameters in self.net{label}.")
    slow_ids = set(map(id, slow))
    groups = _groups([parameter for parameter in parameters if id(parameter) not in slow_ids], options)
    if slow := [parameter for parameter in parameters if id(parameter) in slow_ids]:
        groups += [group | {"lr": options.lr * slow_factor} for group in _groups(slow, options)]
    kind, key = OPTIMIZERS.resolve(options.type), f"train.{label}_optimizer"
    # Only fused kernels can skip a step on a GPU without a wait. A CPU keeps KAIR's numbers unless `fast`.
    wanted = opt_train.get("fast") or (backend_of(parameters[0].device).is_gpu and steps_as(kind, Adam, SGD))
    ruled_out = options.args.get("foreach") or options.args.get("differentiable") or has_sparse_gradients(networks)
    fused = bool(wanted) and not ruled_out and can_fuse(parameters)
    try:
        optimizer = kind(groups, **_arguments(kind, options, fused))
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}_type: {options.type} does not take the options {key}_*: {error}") from error
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"{key}_type: {options.type} gives a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    if isinstance(optimizer, Adam | SGD) and optimizer.defaults.get("fused"):
        prepare_fused(optimizer)
    return optimizer


def _groups(parameters: list[nn.Parameter], options: OptimizerOptions) -> Groups:
    if not options.wd_skip_norm_bias:
        return [{"params": parameters}]
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


def _arguments(kind: Any, options: OptimizerOptions, fused: bool) -> dict[str, Any]:
    """The settings that `kind` names. One of the user's also gets all that were changed, so that none is dropped."""
    named, arguments = inspect.signature(kind).parameters, {"lr": options.lr}
    for argument, option in _OPTION_OF_ARGUMENT.items():
        value = getattr(options, option)
        if argument in named or (is_reference(options.type) and value != OptimizerOptions.model_fields[option].default):
            arguments[argument] = value
    if "nesterov" in arguments and not options.momentum:
        arguments["nesterov"] = False
    return arguments | ({"fused": True} if fused and "fused" in named else {}) | options.args

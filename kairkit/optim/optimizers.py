"""Optimisers from the options `<Label>_optimizer_*`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.optim.lars import LARS, Groups
from kairkit.optim.muon import Muon
from kairkit.optim.schedules import ScheduleOptions

Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizerOptions(Options):
    type: Literal["adam", "adamw", "sgd", "lars", "muon"] = "adam"
    """The optimiser. `adam` adds the decay to the gradient; `adamw` applies it to the weights. `lars` is SGD with
    each tensor's step scaled to its norm, for large batches; it spares biases and normalisation layers. `muon`
    orthogonalises the momentum of wide weights and is `adamw` for the rest; short runs get much further with it."""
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


_OPTIMIZERS: dict[str, Callable[[Groups, OptimizerOptions, bool | None], Optimizer]] = {
    "adam": lambda groups, o, fused: Adam(groups, o.lr, o.betas, weight_decay=o.wd, fused=fused),
    "adamw": lambda groups, o, fused: AdamW(groups, o.lr, o.betas, weight_decay=o.wd, fused=fused),
    "sgd": lambda groups, o, fused: SGD(
        groups, o.lr, o.momentum, weight_decay=o.wd, nesterov=o.nesterov and o.momentum > 0, fused=fused
    ),
    "lars": lambda groups, o, _: LARS(groups, o.lr, o.momentum, o.wd),
    "muon": lambda groups, o, _: Muon(groups, o.lr, o.momentum, o.betas, o.wd),
}


def optimizer_declarations(label: str) -> tuple[Block, Block]:
    return (
        Block(("train",), OptimizerOptions, f"{label}_optimizer_"),
        Block(("train",), ScheduleOptions, f"{label}_scheduler_"),
    )


def build_optimizer(modules: Iterable[nn.Module], opt_train: Mapping[str, Any], label: str) -> Optimizer:
    """An optimiser of the modules' trainable parameters, in their order: optimiser files go by position."""
    options = OptimizerOptions.read(opt_train, f"{label}_optimizer_", "train")
    parameters = [parameter for parameter in nn.ModuleList(modules).parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError(f"Nothing to train: keep a network with trainable parameters in self.net{label}.")
    groups: Groups = [{"params": parameters}]
    if options.wd_skip_norm_bias:
        groups = [
            {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
            {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
    return _OPTIMIZERS[options.type](groups, options, True if opt_train.get("fast") else None)

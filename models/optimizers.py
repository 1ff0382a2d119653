"""Optimisers from the options `<Label>_optimizer_*`, and their files."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from models.muon import Muon
from models.schedules import ScheduleOptions
from utils.utils_errors import InputError
from utils.utils_files import StrPath, atomic_write
from utils.utils_schema import Block, Options
from utils.utils_weights import load_tensors

Fraction = Annotated[float, Field(ge=0, lt=1)]
Groups = list[dict[str, Any]]

logger = logging.getLogger("train")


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


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling, in SimCLR's form: the rate enters before the momentum."""

    def __init__(self, params: Groups, lr: float, momentum: float, weight_decay: float, trust: float = 0.001) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if (update := weight.grad) is None:
                    continue
                if weight.ndim > 1:
                    update = update.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), group["trust"] * size / length, 1.0)
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                weight.sub_(state["momentum_buffer"].mul_(group["momentum"]).add_(update, alpha=group["lr"]))
        return loss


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


def write_optimizer(path: StrPath, optimizer: Optimizer) -> None:
    state = optimizer.state_dict()
    for group in state["param_groups"]:  # plain floats and default flags, so that any torch on any device reads it
        group.update({key: float(group[key]) for key in ("lr", "initial_lr") if key in group})
        group.update({key: None for key in ("fused", "foreach") if key in group})
    with atomic_write(path) as file:
        torch.save(state, file)


def read_optimizer(path: StrPath, optimizer: Optimizer) -> None:
    """Take the moments from a file of any age or device. The options decide the rate, the betas and the decay."""
    saved = load_tensors(path)
    set_optimizer_state(optimizer, saved, str(path), keep_settings=True)
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups):
        for key in ("initial_lr", "betas", "weight_decay"):
            now = ours.get(key, ours["lr"] if key == "initial_lr" else None)
            if key in theirs and now is not None and not torch.tensor(theirs[key]).eq(torch.tensor(now)).all():
                logger.warning(f"{path} was trained with {key} {theirs[key]}; the options say {now}, which is used.")


def set_optimizer_state(optimizer: Optimizer, saved: Any, source: str, *, keep_settings: bool) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= set(saved):
        raise InputError(f"{source} is not the state of an optimiser.")
    if [len(group["params"]) for group in saved["param_groups"]] != [len(g["params"]) for g in optimizer.param_groups]:
        raise InputError(f"{source} belongs to another network: its optimiser has another number of parameters.")
    groups = []
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups):
        if any((key in theirs) != (key in ours) for key in ("betas", "momentum", "trust")):
            raise InputError(f"{source} is the state of another kind of optimiser than {type(optimizer).__name__}.")
        for key, parameter in zip(theirs["params"], ours["params"]):
            moments = [saved["state"].get(key, {}).get(name) for name in ("exp_avg", "momentum_buffer")]
            if any(moment is not None and moment.shape != parameter.shape for moment in moments):
                raise InputError(f"{source} belongs to another network: the shapes of its parameters differ.")
        settings = {} if keep_settings else {k: v for k, v in theirs.items() if k not in ("fused", "foreach")}
        groups.append({**ours, **settings, "params": theirs["params"]})
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    for parameter, moments in optimizer.state.items():  # fused kernels take the memory layouts to be alike
        for name, moment in moments.items():
            if isinstance(moment, torch.Tensor) and moment.ndim > 1 and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)

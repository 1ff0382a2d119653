"""`train`: its length, optimisers and schedule."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from kairkit.config.basicsr import losses
from kairkit.config.basicsr.kinds import Kind
from kairkit.config.basicsr.sections import Section

# By their name: ours, and the arguments that have keys of their own here, with torch's defaults where ours differ.
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": ("adam", {"betas": None, "weight_decay": None}),
    "AdamW": ("adamw", {"betas": None, "weight_decay": 0.01}),
    "SGD": ("sgd", {"momentum": 0, "nesterov": None, "weight_decay": None}),
    "Adamax": ("torch.optim:Adamax", {"betas": None, "weight_decay": None}),
    "ASGD": ("torch.optim:ASGD", {"weight_decay": None}),
    "RMSprop": ("torch.optim:RMSprop", {"momentum": 0, "weight_decay": None}),
    "Rprop": ("torch.optim:Rprop", {}),
}
_SCHEDULES = {
    "MultiStepLR": "MultiStepLR",
    "MultiStepRestartLR": "MultiStepLR",
    "CosineAnnealingRestartLR": "cosine_cycles",
    "CosineAnnealingRestartCyclicLR": "cosine_cycles",
    "TrueCosineAnnealingLR": "cosine",
    "CosineAnnealingLR": "cosine",
    "LinearLR": "linear",
}
_NAFNETS_LARGEST_NORM = 0.01
_Decay = Annotated[float, Field(ge=0, lt=1)]


def translate(top: Section, kind: Kind) -> None:
    train = top.section("train", required=True)
    train.put("train", {})
    train.put("train.total_iter", train.need("total_iter", NonNegativeInt), "total_iter")
    train.copy("ema_decay", "train.E_decay", _Decay)
    schedule = train.section("scheduler")
    for label in "GD" if kind.is_gan else "G":
        _optimizer(train.section(f"optim_{label.lower()}", required=True), f"train.{label}_optimizer")
        _schedule(train, schedule, f"train.{label}_scheduler")
    if kind.is_nafnets and train.get("use_grad_clip", bool, True):
        train.put("train.G_optimizer_clipgrad", _NAFNETS_LARGEST_NORM, "use_grad_clip")
    losses.translate(top, train, kind)
    train.without_effect(f"with {kind.name}", "optim_d", "gan_opt", "ldl_opt", "net_d_iters", "net_d_init_iters")


def _optimizer(block: Section, ours: str) -> None:
    if name := block.choose("type", _OPTIMIZERS):
        our_name, defaults = _OPTIMIZERS[name]
        block.put(f"{ours}_type", our_name, "type")
        block.put(f"{ours}_lr", block.need("lr", NonNegativeFloat), "lr")
        for key, default in defaults.items():
            block.copy(key, f"{ours}_{'wd' if key == 'weight_decay' else key}", default=default)
        block.put(f"{ours}_args", block.rest() or None)
        block.put(f"{ours}_*", None)  # as messages name them all


def _schedule(train: Section, block: Section, ours: str) -> None:
    """Their step n takes the rate at n - 1."""
    if (warmup := train.get("warmup_iter", int, -1)) > 0:
        train.put(f"{ours}_warmup", warmup, "warmup_iter")
        train.put(f"{ours}_warmup_delays", False, "warmup_iter")
    if not (name := block.choose("type", _SCHEDULES)):
        return
    block.takes_any_key = False
    block.put(f"{ours}_type", curve := _SCHEDULES[name], "type")
    if curve == "MultiStepLR":
        milestones = block.need("milestones", list[NonNegativeInt], [])
        block.put(f"{ours}_milestones", [step + 1 for step in milestones if step], "milestones")
        block.copy("gamma", f"{ours}_gamma", NonNegativeFloat)
        if "restarts" in block or "restart_weights" in block:
            restarts = block.get("restarts", list[NonNegativeInt], [0])
            block.put(f"{ours}_restarts", [step + 1 for step in restarts], "restarts")
    elif curve == "cosine_cycles":
        block.put(f"{ours}_cycles", block.need("periods", list[PositiveInt]), "periods")
    elif curve == "cosine":
        block.put(f"{ours}_t_max", block.need("T_max", PositiveInt), "T_max")
    if curve in ("MultiStepLR", "cosine_cycles"):
        block.copy("restart_weights", f"{ours}_restart_factors", list[NonNegativeFloat])
    if name == "CosineAnnealingRestartCyclicLR":
        block.copy("eta_mins", f"{ours}_eta_mins", list[NonNegativeFloat])
    elif curve.startswith("cosine"):
        block.copy("eta_min", f"{ours}_eta_min", NonNegativeFloat)

"""From the `train` section to G's loss: one, or a list."""

import inspect
import logging
from collections.abc import Callable, Mapping
from itertools import chain, count
from typing import Annotated, Any

import pydantic
from torch import Tensor, nn

from kairkit.config.registry import Choice, Declaration, Registry
from kairkit.config.schema import Block, Options, signature_options
from kairkit.core.errors import InputError, UnknownName, did_you_mean

from .loss import CharbonnierLoss
from .loss_list import LossList, Term
from .loss_ssim import DissimilarityLoss, SSIMLoss

logger = logging.getLogger("train")

LOSSES = Registry(
    "loss",
    {
        "l1": "torch.nn:L1Loss",
        "l2": "torch.nn:MSELoss",
        "l2sum": "kairkit.models.loss:SummedSquaresLoss",
        "charbonnier": "kairkit.models.loss:CharbonnierLoss",
        "ssim": "kairkit.models.loss_ssim:SSIMLoss",
        "ms_ssim": "kairkit.models.loss_ssim:MultiScaleSSIMLoss",
        "ms_ssim_l1": "kairkit.models.loss_ssim:MultiScaleSSIML1Loss",
        "psnr": "kairkit.models.loss:PSNRLoss",
        "perceptual": "kairkit.models.loss_features:FeatureLoss",
        "fft": "kairkit.models.loss_frequency:FFTLoss",
        "focal_frequency": "kairkit.models.loss_frequency:FocalFrequencyLoss",
        "ldl": "kairkit.models.loss_ldl:LDLLoss",
        "sobel": "kairkit.models.loss_colour:SobelLoss",
        "colour": "kairkit.models.loss_colour:ColourLoss",
        "luma": "kairkit.models.loss_colour:LumaLoss",
        "cosine": "kairkit.models.loss_colour:CosineLoss",
    },
)
_TAKEN_NAMES = ("step", "phase", "epoch", "lr", "skipped", "G_loss", "F_loss", "D_loss", "D_real", "D_fake")


class EntryOptions(Options):
    """An entry of a list of losses. Its other keys are the loss's arguments."""

    type: Annotated[str, LOSSES]
    """The loss."""
    weight: pydantic.NonNegativeFloat = 1
    """Factor on it. At 0 it is left out."""
    name: str | None = pydantic.Field(None, pattern=r"^[\w-]+$")
    """What the log calls it. By default its type."""
    sharpen: bool = False
    """Compare with the sharpened target."""


def _checked_entries(entries: Any) -> Any:
    if not isinstance(entries, list):
        raise ValueError('should be a list, such as [{"type": "l1"}, {"type": "fft", "weight": 0.05}]')
    return [_checked_entry(entry, number) for number, entry in enumerate(entries)]


def _checked_entry(entry: Any, number: int) -> dict[str, Any]:
    entry = {"type": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, Mapping):
        raise ValueError(f'entry {number} should be a section with the key "type"')
    try:
        options = EntryOptions.read(entry)
        checked = {key: value for key, value in entry.items() if value is not None and not key.startswith("_")}
        if LOSSES.built_in(options.type):
            arguments = signature_options(LOSSES.resolve(options.type))
            known = [*EntryOptions.model_fields, *arguments.model_fields]
            if unknown := [key for key in checked if key not in known]:
                hint = did_you_mean(unknown[0], known, f"It takes {', '.join(known)}.")
                raise InputError(f'{options.type} takes no "{unknown[0]}".{hint}')
            checked |= arguments.read(entry).model_dump(mode="json", exclude_unset=True, warnings=False)
    except InputError as error:
        raise ValueError(f"entry {number}: {error}") from None
    return checked | options.model_dump(exclude_unset=True) | {"weight": options.weight}


class LossOptions(Options):
    losses: Annotated[list[str | dict[str, Any]], pydantic.BeforeValidator(_checked_entries)] | None = None
    """The losses to add up, each as `{"type": ..., "weight": ...}` with its own arguments. Replaces the keys for a
    single loss."""
    lossfn_type: str = "l1"
    """The single loss between output and target: a built-in one, or your own class or function."""
    lossfn_weight: float = 1.0
    """Factor on the loss. For `ssim`, a positive one minimises 1 - SSIM and a negative one multiplies SSIM itself."""
    charbonnier_eps: pydantic.NonNegativeFloat = 1e-9
    """What `charbonnier` adds to each squared difference before taking the root."""
    lossfn_args: dict[str, Any] = {}
    """Keyword arguments for the loss."""

    @property
    def entries(self) -> list[dict[str, Any]]:
        return [entry for entry in self.losses or () if isinstance(entry, dict)]


def loss_declarations(prefix: str = "G_") -> list[Declaration]:
    return [Block(("train",), LossOptions, prefix), Choice(("train",), f"{prefix}lossfn_type", LOSSES, default="l1")]


def define_loss(opt_train: Mapping[str, Any] | None, prefix: str = "G_") -> tuple[nn.Module, float]:
    """The loss, to be called with output and target, and its weight. One that sums has `reduction == "sum"`."""
    options = LossOptions.read(opt_train, prefix, where="train")
    if options.losses is not None:
        return _listed(options, prefix), 1.0
    try:
        factory = LOSSES.resolve(options.lossfn_type)
    except UnknownName as error:
        raise UnknownName(f"train.{prefix}lossfn_type: {error}") from None
    if factory is SSIMLoss and options.lossfn_weight > 0:
        logger.info("The ssim loss is 1 - SSIM. With a positive weight KAIR minimises SSIM, which destroys the image.")
        factory = DissimilarityLoss
    where = f"train.{prefix}lossfn_args: {options.lossfn_type} cannot be built with {options.lossfn_args}"
    return _built(factory, options.lossfn_args, options, where), options.lossfn_weight


def _listed(options: LossOptions, prefix: str) -> LossList:
    singles = [key for key in ("lossfn_type", "lossfn_weight", "lossfn_args") if key in options.model_fields_set]
    if changed := [prefix + key for key in singles if getattr(options, key) != LossOptions.model_fields[key].default]:
        logger.warning(f"train.{prefix}losses is given, so these have no effect: {', '.join(changed)}.")
    terms: list[Term] = []
    for number, entry in enumerate(options.entries):
        own = EntryOptions.read(entry)
        if own.weight:
            factory = LOSSES.resolve(own.type)
            arguments = {key: value for key, value in entry.items() if key not in EntryOptions.model_fields}
            where = f"train.{prefix}losses: entry {number} ({own.type})"
            loss = _built(DissimilarityLoss if factory is SSIMLoss else factory, arguments, options, where)
            name = _free_name(own.name or own.type.rpartition(":")[2], [*_TAKEN_NAMES, *(term.name for term in terms)])
            terms.append(Term(name, loss, own.weight, own.sharpen))
    if not terms:
        raise InputError(f"train.{prefix}losses: needs a loss with a weight above 0.")
    return LossList(terms)


def _free_name(name: str, taken: list[str]) -> str:
    return next(each for each in chain([name], (f"{name}_{number}" for number in count(2))) if each not in taken)


def _built(factory: Any, arguments: dict[str, Any], options: LossOptions, where: str) -> nn.Module:
    if factory is CharbonnierLoss:
        arguments = {"eps": options.charbonnier_eps} | arguments
    try:
        loss: Any = factory(**arguments) if inspect.isclass(factory) else _FunctionLoss(factory, arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: {error}") from error
    return loss if isinstance(loss, nn.Module) else _FunctionLoss(loss, {})


class _FunctionLoss(nn.Module):
    def __init__(self, function: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.needs_average = getattr(function, "needs_average", False)
        inspect.signature(function).bind("output", "target", *["average"] * self.needs_average, **arguments)
        self.function, self.arguments = function, arguments
        self.reduction = arguments.get("reduction", getattr(function, "reduction", "mean"))

    def forward(self, output: Tensor, target: Tensor, *average: Tensor) -> Tensor:
        return self.function(output, target, *average, **self.arguments)

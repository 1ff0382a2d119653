"""From the `train` section to a pixel loss."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from torch import Tensor, nn

from kairkit.config.registry import Choice, Declaration, Registry
from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError, UnknownName

from .loss import CharbonnierLoss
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
    },
)


class LossOptions(Options):
    lossfn_type: str = "l1"
    """The loss between output and target: `l1`, `l2`, `l2sum`, `charbonnier`, `ssim`, or your own class or function."""
    lossfn_weight: float = 1.0
    """Factor on the loss. For `ssim`, a positive one minimises 1 - SSIM and a negative one multiplies SSIM itself."""
    charbonnier_eps: pydantic.NonNegativeFloat = 1e-9
    """What `charbonnier` adds to each squared difference before taking the root."""
    lossfn_args: dict[str, Any] = {}
    """Keyword arguments for a loss of your own."""


def loss_declarations(prefix: str = "G_") -> list[Declaration]:
    return [Block(("train",), LossOptions, prefix), Choice(("train",), f"{prefix}lossfn_type", LOSSES, default="l1")]


def define_loss(opt_train: Mapping[str, Any] | None, prefix: str = "G_") -> tuple[nn.Module, float]:
    """The loss, to be called with output and target, and its weight. One that sums has `reduction == "sum"`."""
    options = LossOptions.read(opt_train, prefix, where="train")
    try:
        factory = LOSSES.resolve(options.lossfn_type)
    except UnknownName as error:
        raise UnknownName(f"train.{prefix}lossfn_type: {error}") from None

    arguments = options.lossfn_args
    if factory is CharbonnierLoss:
        arguments = {"eps": options.charbonnier_eps} | arguments
    if factory is SSIMLoss and options.lossfn_weight > 0:
        logger.info("The ssim loss is 1 - SSIM. With a positive weight KAIR minimises SSIM, which destroys the image.")
        factory = DissimilarityLoss
    try:
        loss: Any = factory(**arguments) if inspect.isclass(factory) else _FunctionLoss(factory, arguments)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"train.{prefix}lossfn_args: {arguments} do not suit {options.lossfn_type}: {error}"
        ) from error
    return loss if isinstance(loss, nn.Module) else _FunctionLoss(loss, {}), options.lossfn_weight


class _FunctionLoss(nn.Module):
    def __init__(self, function: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
        super().__init__()
        inspect.signature(function).bind("output", "target", **arguments)
        self.function, self.arguments = function, arguments
        self.reduction = arguments.get("reduction", getattr(function, "reduction", "mean"))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target, **self.arguments)

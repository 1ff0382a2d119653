"""A part of a network, such as a pretrained one, that begins to train late or trains at a rate of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import nn

from kairkit.config.schema import Options
from kairkit.core.errors import InputError


class BackboneTrainingOptions(Options):
    lr_mul: NonNegativeFloat = 1
    """Factor on the rate of G's `backbone`."""
    frozen_iter: NonNegativeInt = 0
    """The backbone stays as it is for so many steps, while the rest adapts to it."""
    keep_statistics: bool = False
    """The backbone's BatchNorm layers use their stored statistics and never change them, while their weights train.
    For a pretrained backbone with few images or small batches."""


@dataclass
class SlowStart:
    """Each step lies between `hold` and `release`, so that no checkpoint or validation meets a held network."""

    parameters: list[nn.Parameter] = field(default_factory=list)
    first_step: int = 0
    factor: float = 1
    normalizations: list[nn.Module] = field(default_factory=list)
    """Their statistics wait with the parameters, or with `keeps_statistics` for ever."""
    keeps_statistics: bool = False
    _waits: bool = False
    _paused: list[nn.Module] = field(default_factory=list)

    @classmethod
    def of_backbone(cls, network: nn.Module | None, options: BackboneTrainingOptions) -> "SlowStart":
        if not (given := options.model_dump(exclude_defaults=True)):
            return cls()
        if not isinstance(backbone := getattr(network, "backbone", None), nn.Module):
            raise InputError(f"train.backbone_{min(given)}: netG has no part named `backbone`. Remove the key.")
        parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        normalizations = [layer for layer in backbone.modules() if getattr(layer, "track_running_stats", False)]
        return cls(parameters, options.frozen_iter + 1, options.lr_mul, normalizations, options.keep_statistics)

    @property
    def with_own_rate(self) -> Iterable[nn.Parameter]:
        return self.parameters if self.factor != 1 else ()

    def hold(self, step: int) -> bool:
        """Take out of this step what does not train yet. Returns whether that differs from the step before."""
        self.release()
        waited, self._waits = self._waits, step < self.first_step
        for parameter in self.parameters if self._waits else ():
            parameter.requires_grad_(False)
        if self._waits or self.keeps_statistics:
            self._paused = [layer.eval() for layer in self.normalizations if layer.training]
        return waited != self._waits

    def release(self) -> None:
        for parameter in self.parameters if self._waits else ():
            parameter.requires_grad_(True)
        while self._paused:
            self._paused.pop().train()

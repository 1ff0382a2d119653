"""Learning rates as pure functions of the step, so that a resume needs nothing but its number."""

import inspect
import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.optim import Optimizer

from kairkit.config.registry import Registry
from kairkit.config.schema import Options
from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError
from kairkit.optim.replay import Replay

_CURVES = {
    "MultiStepLR": "_milestones",
    "CosineAnnealingWarmRestarts": "_restarts",
    "step": "_steps",
    "cosine": "_cosine",
    "cosine_cycles": "_cycles",
    "linear": "_linear",
    "plateau": "_plateau",
    "constant": "_constant",
}
SCHEDULES = Registry("schedule", {name: f"{__name__}:Schedule.{method}" for name, method in _CURVES.items()})

_NEEDS = {
    "MultiStepLR": "milestones",
    "CosineAnnealingWarmRestarts": "periods",
    "step": "step_size",
    "cosine_cycles": "cycles",
}


class ScheduleOptions(Options):
    type: Annotated[str, SCHEDULES] | None = None
    """The schedule. By default `MultiStepLR` if there are milestones, else `constant`. One of your own is a torch
    `LRScheduler`, or a function from the position to a factor on the rate."""
    args: dict[str, Any] = {}
    """Keyword arguments for a schedule of your own."""
    unit: Literal["step", "epoch"] = "step"
    """What the lengths of this schedule count. With `epoch` the rate changes once an epoch."""
    per_step: bool = False
    """With lengths in epochs, change the rate at every step all the same."""
    warmup: NonNegativeFloat = 0
    """Length of a linear warm-up before the schedule."""
    warmup_multiplier: float = pydantic.Field(1, ge=1)
    """Above 1, warm-up climbs from the base rate to this multiple of it, where the schedule starts. At 1, from 0."""
    warmup_delays: bool = True
    """Start the schedule after the warm-up. If false, the warm-up takes the place of its beginning."""
    milestones: list[NonNegativeInt] | None = None
    """`MultiStepLR`: where the rate falls, counted from the run's start."""
    restarts: list[NonNegativeInt] = []
    """`MultiStepLR`: where the rate returns to its peak, counted likewise."""
    cycles: Annotated[list[PositiveInt], pydantic.Field(min_length=1)] | None = None
    """`cosine_cycles`: the length of each fall."""
    restart_factors: list[NonNegativeFloat] | None = None
    """The share of the peak that each of `restarts` or `cycles` begins with. By default all of it."""
    eta_mins: list[NonNegativeFloat] | None = None
    """`cosine_cycles`: the lowest rate of each cycle, in place of `eta_min`."""
    gamma: NonNegativeFloat = 0.1
    """`MultiStepLR`, `step`, `plateau`: the factor of each fall."""
    step_size: PositiveFloat | None = None
    """`step`: the length between falls."""
    t_max: PositiveFloat | None = None
    """`cosine`, `linear`: the length of the fall, after warm-up. By default the rest of the run."""
    periods: PositiveInt | None = None
    """`CosineAnnealingWarmRestarts`: the length of the first cycle."""
    restart_weights: PositiveInt = 1
    """`CosineAnnealingWarmRestarts`: each cycle is this many times as long as the one before."""
    eta_min: NonNegativeFloat = 0
    """The cosines, `linear` and `plateau`: the lowest rate."""
    patience: NonNegativeInt = 2
    """`plateau`: validations without a new best that may pass before the rate falls."""

    def arguments_for(self, own: Any) -> dict[str, Any]:
        """`args`, and of the keys that torch's schedulers share with ours those that are set and that `own` names."""
        shared = {"gamma", "milestones", "step_size", "eta_min"} & self.model_fields_set
        return {key: getattr(self, key) for key in inspect.signature(own).parameters if key in shared} | self.args

    @pydantic.model_validator(mode="after")
    def _has_its_length(self) -> "ScheduleOptions":
        if (key := _NEEDS.get(self.type or "")) and getattr(self, key) is None:
            raise ValueError(f"{key}: is required for the schedule {self.type}.")
        counted = "cycles" if self.type == "cosine_cycles" else "restarts"
        for key in ("restart_factors", "eta_mins"):
            if (values := getattr(self, key)) is not None and len(values) != (count := len(getattr(self, counted))):
                raise ValueError(f"{key}: has {len(values)} entries for {count} {counted}.")
        if self.args and not is_reference(self.type or ""):
            raise ValueError("args: is for a schedule of your own. The built-in ones have a key for each setting.")
        return self


class Schedule:
    """Sets an optimiser's rates for any step, in any order.

    Args:
        steps_per_epoch: Needed for lengths in epochs.
        total_steps: Needed for a cosine over the whole run.
        improved: For each validation so far, whether it set a new best.
        head_start: Steps to add in counting epochs, if earlier steps had another batch size.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        options: ScheduleOptions,
        steps_per_epoch: float | None = None,
        total_steps: int | None = None,
        improved: Callable[[], Sequence[bool]] = tuple,
        head_start: float = 0,
    ) -> None:
        self.optimizer, self.options, self.improved = optimizer, options, improved
        self.kind = options.type or ("MultiStepLR" if options.milestones else "constant")
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._curve = SCHEDULES.resolve(self.kind)
        peaks = [base * options.warmup_multiplier for base in self.base_lrs]
        self._own = (
            Replay(self._curve, optimizer, peaks, options.arguments_for(self._curve))
            if is_reference(self.kind)
            else None
        )
        self.last_epoch = 0  # torch's name for the step
        if options.unit == "epoch" and not steps_per_epoch:
            raise InputError('A schedule with the unit "epoch" needs train.iters_per_epoch, which main_train.py sets.')
        epoch = steps_per_epoch if options.unit == "epoch" and steps_per_epoch else 1.0
        self._head_start = head_start if options.unit == "epoch" else 0
        self._by_epoch = options.unit == "epoch" and not options.per_step
        self._steps_per_tick = epoch if self._by_epoch else 1.0  # the rate changes once a tick
        self._ticks_per_unit = 1.0 if self._by_epoch else epoch
        self._warmup = round(options.warmup * self._ticks_per_unit)
        self._delay = self._warmup * options.warmup_delays
        self._t_max = (options.t_max or 0) * self._ticks_per_unit
        if self.kind in ("cosine", "linear") and not self._t_max:
            if total_steps is None:
                raise InputError(
                    f"A {self.kind} schedule needs a length: train.total_iter, total_epoch or its own t_max."
                )
            self._t_max = max(self._since_warmup(self._tick(total_steps)) + 1, 1)

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        tick = self._tick(self.last_epoch)
        if self._own and not self._warming_up(tick):
            self._own.reach(self._since_warmup(tick))
            return
        for group, base in zip(self.optimizer.param_groups, self.base_lrs):
            group["lr"] = self.rate(base, self.last_epoch)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def rate(self, base: float, step: int) -> float:
        tick, peak = self._tick(step), base * self.options.warmup_multiplier
        if self._warming_up(tick):
            start = base if self.options.warmup_multiplier > 1 else 0.0
            return start + (peak - start) * tick / self._warmup
        return self._curve(self, peak, tick)

    def _warming_up(self, tick: int) -> bool:
        return bool(self._warmup) and tick < self._warmup + self.options.warmup_delays

    def _tick(self, step: int) -> int:
        """Epochs count from 0 and steps from 1, so a warm-up in steps wastes none at rate zero."""
        place = step + self._head_start
        return math.floor(max(place - 1, 0) / self._steps_per_tick + 1e-9) if self._by_epoch else round(place)

    def _since_warmup(self, tick: int) -> int:
        return max(tick - self._delay - (0 if self._by_epoch and not self._delay else 1), 0)

    def _constant(self, peak: float, tick: int) -> float:
        return peak

    def _milestones(self, peak: float, tick: int) -> float:
        options, unit = self.options, self._ticks_per_unit
        restarts = zip(options.restarts, options.restart_factors or repeat(1))
        since, factor = max((restart for restart in restarts if restart[0] * unit <= tick), default=(-1, 1))
        passed = sum(since < milestone and milestone * unit <= tick for milestone in options.milestones or ())
        return peak * factor * options.gamma**passed

    def _restarts(self, peak: float, tick: int) -> float:
        position, length = float(tick - self._delay), (self.options.periods or 1) * self._ticks_per_unit
        while self.options.restart_weights > 1 and position >= length:
            position, length = position - length, length * self.options.restart_weights
        return _cosine_between(peak, self.options.eta_min, position % length / length)

    def _steps(self, peak: float, tick: int) -> float:
        length = (self.options.step_size or 1) * self._ticks_per_unit
        return peak * self.options.gamma ** (self._since_warmup(tick) // length)

    def _cosine(self, peak: float, tick: int) -> float:
        return _cosine_between(peak, self.options.eta_min, min(self._since_warmup(tick) / self._t_max, 1))

    def _cycles(self, peak: float, tick: int) -> float:
        """A cycle's end belongs to it, and the last one's rate stays."""
        options, position = self.options, self._since_warmup(tick) / self._ticks_per_unit
        floors = options.eta_mins or repeat(options.eta_min)
        for length, factor, floor in zip(options.cycles or (), options.restart_factors or repeat(1), floors):
            if position <= length:
                return _cosine_between(floor + factor * (peak - floor), floor, position / length)
            position -= length
        return floor

    def _linear(self, peak: float, tick: int) -> float:
        return peak + (self.options.eta_min - peak) * min(self._since_warmup(tick) / self._t_max, 1)

    def _plateau(self, peak: float, tick: int) -> float:
        falls = stale = 0
        for improved in self.improved():
            stale = 0 if improved else stale + 1
            if stale > self.options.patience:
                falls, stale = falls + 1, 0
        return max(peak * self.options.gamma**falls, self.options.eta_min)


def _cosine_between(peak: float, floor: float, share: float) -> float:
    return floor + (peak - floor) * (1 + math.cos(math.pi * share)) / 2

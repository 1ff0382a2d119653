"""Several losses, each with its name, its weight and its target."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.degradations.sharpening import sharpen_batch

_sharpen: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("sharpen", default=sharpen_batch)


class Term(NamedTuple):
    name: str
    loss: Any
    weight: float
    sharpen: bool = False

    @property
    def needs_average(self) -> bool:
        """Whether the loss takes the output of G's moving average as a third argument."""
        return getattr(self.loss, "needs_average", False)


class LossList(nn.Module):
    """Called as one loss, it gives the weighted sum."""

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__()
        self.losses = nn.ModuleList(term.loss for term in terms)
        self._settings = [(term.name, term.weight, term.sharpen) for term in terms]

    @property
    def terms(self) -> list[Term]:
        return [Term(name, loss, weight, sharp) for loss, (name, weight, sharp) in zip(self.losses, self._settings)]

    def forward(self, output: Tensor, target: Tensor, average: Tensor | None = None) -> Tensor:
        return torch.stack(list(weighted_values(self.terms, output, target, average).values())).sum()


def terms_of(loss: Any, weight: float) -> list[Term]:
    """A single loss is a list of one."""
    if isinstance(loss, LossList):
        return [term._replace(weight=weight * term.weight) for term in loss.terms]
    return [Term("G_loss", loss, weight)]


def take_frames_as_images(loss: Any) -> None:
    """Let the built-in losses, which are for images, take clips. One of the user's gets them whole."""
    for term in terms_of(loss, 1):
        if type(term.loss).__module__.startswith(f"{__package__}.loss"):
            term.loss.register_forward_pre_hook(_frames_as_images)


def _frames_as_images(_loss: nn.Module, clips: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(clip.flatten(0, -4) for clip in clips)


def sharpened(target: Tensor) -> Tensor:
    return _sharpen.get()(target)


@contextmanager
def sharpening_once() -> Iterator[None]:
    """Within the block, `sharpened` keeps its result for each tensor, which must not be changed in place."""
    token = _sharpen.set(functools.cache(sharpen_batch))
    try:
        yield
    finally:
        _sharpen.reset(token)


def weighted_values(
    terms: Sequence[Term], output: Tensor, target: Tensor, average: Tensor | None = None, micro_batches: int = 1
) -> dict[str, Tensor]:
    sharp = sharpened(target) if any(term.sharpen for term in terms) else target
    values = {}
    for term in terms:
        # The stepper averages over micro-batches, where a sum has to add up.
        parts = micro_batches if getattr(term.loss, "reduction", None) == "sum" else 1
        value = term.loss(output, sharp if term.sharpen else target, *[average] * term.needs_average)
        if term.name != "G_loss":  # a single loss is the stepper's to judge
            _require_usable(value, term.name, output)
        values[term.name] = term.weight * parts * value
    return values


def _require_usable(value: object, name: str, output: Tensor) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"train.G_losses: {name} should give a tensor with a single number, not {found}.")
    if output.requires_grad and not value.requires_grad:
        raise InputError(f"train.G_losses: {name} has no gradient, so it would train nothing. Is it detached?")

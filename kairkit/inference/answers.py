"""What a model says of an image, where that is no picture. Imports no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Label:
    name: str
    """The likeliest class."""
    probability: float
    probabilities: dict[str, float] = field(repr=False)
    """Of every class, the likeliest first."""


class Box(NamedTuple):
    """In pixels of the upright image, from its top left corner."""

    x1: float
    y1: float
    x2: float
    y2: float
    score: float

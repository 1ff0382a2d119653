"""Synthetic scenes for grounding: coloured shapes, and a phrase that fits exactly one of them."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

SIDE = 128
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 90, 230),
    "yellow": (235, 220, 50),
    "purple": (160, 60, 200),
    "white": (240, 240, 240),
}
KINDS: dict[str, Callable[..., None]] = {
    "circle": ImageDraw.ImageDraw.ellipse,
    "square": ImageDraw.ImageDraw.rectangle,
    "triangle": lambda pen, b, colour: pen.polygon([(b[0], b[3]), (b[2], b[3]), ((b[0] + b[2]) / 2, b[1])], colour),
}
PLACES = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}  # the axis, and the way along it
WORDS = ("the", *COLOURS, *KINDS, *PLACES)

_SHAPES = (4, 5)
_SIZES = (22, 40)
_GAP = 3
_CLEAR_LEAD = 16  # pixels by which "the left square" is further left than any other square


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    box: tuple[int, int, int, int]
    """x1, y1, x2, y2."""

    def centre(self, axis: int) -> float:
        return (self.box[axis] + self.box[axis + 2]) / 2

    def touches(self, other: "Shape") -> bool:
        return all(self.box[a] < other.box[a + 2] + _GAP and other.box[a] < self.box[a + 2] + _GAP for a in (0, 1))


@dataclass(frozen=True)
class Scene:
    shapes: list[Shape]
    background: tuple[int, ...]
    target: Shape
    phrase: str

    def draw(self) -> np.ndarray:
        """`SIDE` x `SIDE` x 3 in uint8."""
        picture = Image.new("RGB", (SIDE, SIDE), self.background)
        pen = ImageDraw.Draw(picture)
        for shape in self.shapes:
            left, top, right, bottom = shape.box
            KINDS[shape.kind](pen, (left, top, right - 1, bottom - 1), COLOURS[shape.colour])  # far edges included
        return np.asarray(picture)


def make_scene(seed: int) -> Scene:
    """The target is any of the shapes alike, so without the phrase about one guess in four is right."""
    rng = random.Random(seed)
    shapes = _scatter(rng)
    target = rng.choice(shapes)
    background = tuple(rng.randint(0, 60) for _ in range(3))
    return Scene(shapes, background, target, rng.choice(list(_phrases(target, shapes))))


def _scatter(rng: random.Random) -> list[Shape]:
    shapes: list[Shape] = []
    # No two look alike, but kinds and colours each repeat, so that neither word is enough by itself.
    looks = rng.sample(list(product(KINDS, rng.sample(list(COLOURS), 3))), rng.randint(*_SHAPES))
    for kind, colour in looks:
        for _ in range(50):
            size = rng.randint(*_SIZES)
            left, top = rng.randint(0, SIDE - size), rng.randint(0, SIDE - size)
            shape = Shape(kind, colour, (left, top, left + size, top + size))
            if not any(map(shape.touches, shapes)):
                shapes.append(shape)
                break
        else:
            return _scatter(rng)
    return shapes


def _phrases(target: Shape, shapes: list[Shape]) -> Iterator[str]:
    yield f"the {target.colour} {target.kind}"
    rivals = [shape for shape in shapes if shape.kind == target.kind and shape != target]
    for place, (axis, way) in PLACES.items():
        if rivals and all(way * (target.centre(axis) - rival.centre(axis)) >= _CLEAR_LEAD for rival in rivals):
            yield f"the {place} {target.kind}"

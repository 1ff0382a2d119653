"""Boxes as CSV files write them. Here a box is x1, y1, x2, y2 in pixels."""

import math
import re
from collections.abc import Callable
from typing import Literal

Box = tuple[float, float, float, float]
BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx"]

_CORNERS: dict[str, Callable[[float, float, float, float], Box]] = {
    "xyxy": lambda x1, y1, x2, y2: (x1, y1, x2, y2),
    "xywh": lambda x, y, w, h: (x, y, x + w, y + h),
    "cxcywh": lambda x, y, w, h: (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
    "yxyx": lambda y1, x1, y2, x2: (x1, y1, x2, y2),
}
_SLACK = 1  # pixels: rounding, or counting from 1, puts many a published box this far out


def parse_box(text: str, box_format: BoxFormat) -> Box:
    """From four numbers in any brackets or none. Raises ValueError."""
    try:
        numbers = [float(part) for part in re.split(r"\s*[,;]\s*|\s+", text.strip("[]() \n").replace("\u2212", "-"))]
    except ValueError:
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(
            f'bbox should be four numbers with points for decimals, such as "[8, 5, 60.5, 42]", not {text}'
        )
    x1, y1, x2, y2 = box = _CORNERS[box_format](*numbers)
    if x2 <= x1 or y2 <= y1:
        raise ValueError(f'the box {text} has no area when read as "{box_format}". Mend it, or set box_format.')
    if max(numbers) <= 1:
        raise ValueError(f"the box {text} seems to be in fractions of the image. Give it in pixels.")
    return box


def turn_box(box: Box, turn: tuple[bool, int, int], height: int, width: int) -> Box:
    """From the stored pixels to the upright image, which has this size. `turn` is from `upright_turn`."""
    transposed, row_step, column_step = turn
    x1, y1, x2, y2 = (box[1], box[0], box[3], box[2]) if transposed else box
    if column_step < 0:
        x1, x2 = width - x2, width - x1
    if row_step < 0:
        y1, y2 = height - y2, height - y1
    return x1, y1, x2, y2


def fit_box(box: Box, height: int, width: int) -> Box | None:
    """The box cut to the image. None if it reaches outside by more than a pixel, or nothing of it is left."""
    x1, y1, x2, y2 = fitted = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    inside = all(abs(ours - theirs) <= _SLACK for ours, theirs in zip(fitted, box))
    return fitted if inside and x1 < x2 and y1 < y2 else None

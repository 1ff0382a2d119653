"""A contact sheet: for each sample its pictures side by side, and a caption."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_LEAST_SIDE, _LARGEST_SIDE, _WIDTH = 128, 512, 1700
_LETTER, _LINE, _GAP = 13, 18, 4
_PAPER, _INK = (32, 32, 32), (235, 235, 235)


class Cell(NamedTuple):
    pictures: Mapping[str, np.ndarray]
    """By their titles: 8-bit grey or RGB, h x w x C."""
    caption: str


def draw_sheet(cells: Sequence[Cell]) -> Image.Image:
    drawn = [_drawn(cell) for cell in cells]
    width, height = (max(sides) + 3 * _GAP for sides in zip(*(image.size for image in drawn)))
    columns = min(max(1, _WIDTH // width), len(drawn))
    sheet = Image.new("RGB", (columns * width + 3 * _GAP, math.ceil(len(drawn) / columns) * height), _PAPER)
    for number, image in enumerate(drawn):
        sheet.paste(image, (number % columns * width + 3 * _GAP, number // columns * height + _GAP))
    return sheet


def _drawn(cell: Cell) -> Image.Image:
    """Pixels are repeated and never smoothed. Of large pictures the middle is shown."""
    height, width = max((picture.shape[:2] for picture in cell.pictures.values()), key=math.prod)
    zoom = math.ceil(_LEAST_SIDE / max(height, width))
    panels = {title: _panel(picture, zoom * height, zoom * width) for title, picture in cell.pictures.items()}
    full_width = sum(panel.width + _GAP for panel in panels.values()) - _GAP
    image = Image.new("RGB", (full_width, max(panel.height for panel in panels.values()) + 2 * _LINE), _PAPER)
    pen, font, left = ImageDraw.Draw(image), ImageFont.load_default(_LETTER), 0
    for title, panel in panels.items():
        pen.text((left, 0), title, _INK, font)
        image.paste(panel, (left, _LINE))
        left += panel.width + _GAP
    pen.text((0, image.height - _LINE + 1), " ".join(cell.caption.split()), _INK, font)
    return image


def _panel(picture: np.ndarray, height: int, width: int) -> Image.Image:
    zoom = max(1, min(height // picture.shape[0], width // picture.shape[1]))
    top, left = (max(side - _LARGEST_SIDE // zoom, 0) // 2 for side in picture.shape[:2])
    middle = np.ascontiguousarray(picture[top : picture.shape[0] - top, left : picture.shape[1] - left])
    return Image.fromarray(cv2.resize(middle, None, None, zoom, zoom, cv2.INTER_NEAREST))

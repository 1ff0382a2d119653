"""Crops as one picture for a paper: in each row the whole image with a frame, and then that part of each."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from kairkit.analysis.compare.crops import Crop
from kairkit.run.report.scoreboard import MARK

_LEAST_SIDE, _GAP = 256, 8
_LETTER, _LINE = 0.08, 0.14  # as shares of a panel's side
_MOST_IN_A_ROW = 10


def draw_figure(crops: Sequence[Crop]) -> np.ndarray:
    """Pixels are repeated and never smoothed: those of the largest crop a whole number of times."""
    largest = max(crop.square.side for crop in crops)
    rows = [row for crop in crops for row in _rows(crop, largest * math.ceil(_LEAST_SIDE / largest))]
    figure = Image.new("RGB", (max(row.width for row in rows), len(rows) * rows[0].height), "white")
    for number, row in enumerate(rows):
        figure.paste(row, (0, number * row.height))
    return np.asarray(figure)


def _rows(crop: Crop, side: int) -> list[Image.Image]:
    tiles = [(crop.name, _overview(crop, side))]
    for panel in crop.panels:
        tiles.append((panel.title, _rgb(crop.square.cut(panel.picture)).resize((side, side), Image.Resampling.NEAREST)))
    count = math.ceil(len(tiles) / math.ceil(len(tiles) / _MOST_IN_A_ROW))
    return [_row(tiles[at : at + count], side) for at in range(0, len(tiles), count)]


def _overview(crop: Crop, side: int) -> Image.Image:
    whole = _rgb(crop.panels[-1].picture)
    zoom = side / max(whole.size)
    small = whole.resize((max(round(zoom * whole.width), 1), max(round(zoom * whole.height), 1)))
    left, top, extent = (zoom * length for length in crop.square)
    ImageDraw.Draw(small).rectangle((left, top, left + extent, top + extent), outline="red", width=2)
    return small


def _row(tiles: Sequence[tuple[str, Image.Image]], side: int) -> Image.Image:
    row = Image.new("RGB", (len(tiles) * (side + _GAP) - _GAP, round(side * (1 + _LINE)) + _GAP), "white")
    for number, (title, tile) in enumerate(tiles):
        left, text = number * (side + _GAP), _in_ascii(title)
        row.paste(tile, (left + (side - tile.width) // 2, (side - tile.height) // 2))
        length = ImageFont.load_default(_LETTER * side).getlength(text)
        font = ImageFont.load_default(max(_LETTER * side * min(0.95 * side / (length or 1), 1), 1))
        ImageDraw.Draw(row).text((left + side / 2, side * (1 + _LINE / 2)), text, "black", font, anchor="mm")
    return row


def _in_ascii(title: str) -> str:
    """Pillow's own font has little else."""
    letters = unicodedata.normalize("NFKD", " ".join(title.replace(MARK, "*").split()))
    return "".join(sign for sign in letters if not unicodedata.combining(sign)).encode("ascii", "replace").decode()


def _rgb(picture: np.ndarray) -> Image.Image:
    return Image.fromarray(np.broadcast_to(picture, (*picture.shape[:2], 3)).copy())

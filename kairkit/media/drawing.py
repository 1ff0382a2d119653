"""Pictures for grounding: as the network sees them, and with boxes and the phrase drawn in."""

import textwrap
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from kairkit.media.arrays import to_uint8

_COLOURS = {"true": (0, 255, 120), "predicted": (255, 130, 0)}
_CAPTION_LINES = 2


def stretch(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """An 8-bit image of this height and width, from one of any type."""
    shrinking = size[0] <= image.shape[0] or size[1] <= image.shape[1]
    resized = cv2.resize(image, (size[1], size[0]), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
    return to_uint8(resized)


def draw_boxes(image: np.ndarray, size: Sequence[int], phrase: str, boxes: Mapping[str, Sequence[float]]) -> np.ndarray:
    """The RGB image at this height and width, with the boxes in it, and under it the phrase and a key to them.

    `boxes` has `true`, `predicted` or both, as x1, y1, x2, y2 in pixels of `size`.
    """
    height, width = size
    letter = max(13, max(size) // 40)
    font, line = ImageFont.load_default(letter), round(1.3 * letter)
    full_width = max(width, 12 * letter)
    caption = textwrap.wrap(phrase, int(1.8 * full_width / letter), max_lines=_CAPTION_LINES, placeholder="...")

    photo = Image.fromarray(stretch(image, size))
    for index, (name, box) in enumerate(boxes.items()):  # each thinner than the last, so that equal boxes both show
        ImageDraw.Draw(photo).rectangle(box, outline=_COLOURS[name], width=max(2, letter // 6) * (len(boxes) - index))
    picture = Image.new("RGB", (full_width, height + line * (len(caption) + 1) + 4))
    picture.paste(photo)
    pen, left = ImageDraw.Draw(picture), 4.0
    for index, text in enumerate(caption):
        pen.text((left, height + 2 + index * line), text, "white", font)
    for name in boxes:
        pen.text((left, height + 2 + len(caption) * line), name, _COLOURS[name], font)
        left += font.getlength(name) + letter
    return np.array(picture)

"""Between the planes of a video frame and RGB in [0, 1]. It is done in floats, as FFmpeg's own way shifts levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

# The codes are those of ITU-T H.273, which FFmpeg uses too.
BT709, UNTAGGED, PAL, NTSC = 1, 2, 5, 6
RED_AND_BLUE = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    PAL: (0.299, 0.114),
    NTSC: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
"""By matrix, their shares in luma."""

# Cubic filters that halve chroma: across onto the even columns, and down onto the middle of two rows.
_HALVE_ACROSS = np.array([-1, 0, 9, 16, 9, 0, -1], np.float32) / 32
_HALVE_DOWN = np.array([-3, -9, 29, 111, 111, 29, -9, -3], np.float32) / 256

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class Colours:
    """What a video says of its values."""

    matrix: int = UNTAGGED
    primaries: int = UNTAGGED
    transfer: int = UNTAGGED
    is_full_range: bool = False

    def guessed(self, size: Size) -> "Colours":
        """With what players assume at this size in place of each missing tag."""
        is_sd = _is_sd(size)
        primaries = {576: PAL, 480: NTSC, 486: NTSC}.get(size[0], BT709) if is_sd else BT709
        own, usual = (self.matrix, self.primaries, self.transfer), (NTSC if is_sd else BT709, primaries, BT709)
        matrix, primaries, transfer = (guess if tag == UNTAGGED else tag for tag, guess in zip(own, usual))
        return Colours(matrix, primaries, transfer, self.is_full_range)

    def resized(self, old: Size, new: Size) -> "Colours":
        """The tags with which the same values look the same at a new size."""
        return self.guessed(old) if old != new and (_is_sd(old) or _is_sd(new)) else self


def _is_sd(size: Size) -> bool:
    return size[0] <= 576 and size[1] < 1280


def to_rgb(planes: Sequence[np.ndarray], bits: int, colours: Colours, *, is_centred: bool = False) -> np.ndarray:
    """h x w x 3 from Y, Cb and Cr, or h x w x 1 from Y alone.

    Args:
        is_centred: Chroma lies amid its columns as in JPEG, and not on the first of them.
    """
    black, luma_span, chroma_span = _levels(bits, colours)
    luma = (planes[0].astype(np.float32) - black) / luma_span
    if len(planes) == 1:
        return luma.clip(0, 1)[..., None]
    size = luma.shape[0], luma.shape[1]
    chroma = (cv2.merge(list(planes[1:])).astype(np.float32) - 2 ** (bits - 1)) / chroma_span
    if chroma.shape[:2] != size:
        down, across = (1 / 2 ** round(np.log2(full / part)) for full, part in zip(size, chroma.shape))
        places = np.array([[across, 0, (across - 1) / 2 * is_centred], [0, down, (down - 1) / 2]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        chroma = cv2.warpAffine(chroma, places, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    rgb = cv2.transform(cv2.merge([luma, chroma]), np.linalg.inv(_matrix(colours, size)))
    return rgb.clip(0, 1, out=rgb)


def to_yuv420(pixels: np.ndarray, bits: int, colours: Colours) -> list[np.ndarray]:
    """Y, Cb and Cr from h x w x 3 or h x w x 1, with chroma of half the height and width."""
    black, luma_span, chroma_span = _levels(bits, colours)
    rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
    luma, *chroma = cv2.split(cv2.transform(rgb, _matrix(colours, (rgb.shape[0], rgb.shape[1]))))
    levels = [luma * luma_span + black]
    for plane in chroma:
        smooth = cv2.sepFilter2D(plane, -1, _HALVE_ACROSS, _HALVE_DOWN, anchor=(3, 3), borderType=cv2.BORDER_REPLICATE)
        levels.append(smooth[::2, ::2] * chroma_span + 2 ** (bits - 1))
    return [plane.round().clip(0, 2**bits - 1).astype(sample_type(bits)) for plane in levels]


def sample_type(bits: int) -> np.dtype:
    return np.dtype("u1" if bits <= 8 else "<u2")


def _levels(bits: int, colours: Colours) -> tuple[int, int, int]:
    """Black, and the spans of luma and of chroma."""
    if colours.is_full_range:
        return 0, 2**bits - 1, 2**bits - 1
    return 16 << (bits - 8), 219 << (bits - 8), 224 << (bits - 8)


def _matrix(colours: Colours, size: Size) -> np.ndarray:
    """From RGB to luma in [0, 1] and chroma in [-0.5, 0.5]."""
    red, blue = RED_AND_BLUE[colours.guessed(size).matrix]
    luma = np.array([red, 1 - red - blue, blue])
    return np.stack([luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)])

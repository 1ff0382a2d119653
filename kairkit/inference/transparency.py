"""Keeping the colours that nobody sees, under full transparency, from leaking into those that are seen."""

import cv2
import numpy as np

from kairkit.media.arrays import white_of
from kairkit.media.picture import Picture


def with_hidden_filled(picture: Picture) -> np.ndarray | None:
    """The pixels, with each hidden one set to the nearest visible one. None if that changes nothing."""
    if picture.alpha is None or not (hidden := picture.alpha[..., 0] <= 0).any() or hidden.all():
        return None
    # Each visible pixel gets a label, in the order of rows, and each hidden one that of the nearest.
    _, labels = cv2.distanceTransformWithLabels(hidden.view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    filled = picture.pixels[~hidden][labels.astype(np.int32, copy=False) - 1]
    return None if np.array_equal(filled, picture.pixels) else filled


def resized_alpha(alpha: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """At this height and width."""
    if alpha.shape[:2] == size:
        return alpha
    plane = alpha if alpha.dtype in (np.uint8, np.uint16) else alpha.astype(np.float64)
    resized = cv2.resize(plane, (size[1], size[0]), interpolation=cv2.INTER_CUBIC)[..., None]
    return resized.clip(0, max(white_of(alpha.dtype), alpha.max())).astype(alpha.dtype)  # floats overshoot

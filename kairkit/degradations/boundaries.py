"""Padding that lets an image wrap around smoothly, for methods that take blur to be circular.

After Liu and Jia, Reducing Boundary Artifacts in Image Deconvolution, 2008.
"""

import numpy as np

from kairkit.core.errors import InputError


def pad_to_wrap(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Extend h x w (x C) at the bottom and the right with smooth paths to its opposite edges. The result is float64."""
    extra_rows, extra_columns = height - image.shape[0], width - image.shape[1]
    if min(extra_rows, extra_columns) < 0:
        raise InputError(f"An image of {image.shape[0]} x {image.shape[1]} cannot be padded to {height} x {width}.")
    pixels = np.atleast_3d(image).astype(np.float64)
    below = _bridge(pixels, extra_rows)
    beside = _bridge(pixels.swapaxes(0, 1), extra_columns).swapaxes(0, 1)
    corner = np.zeros((extra_rows + 2, extra_columns + 2, pixels.shape[2]))
    corner[[0, -1]] = beside[[-1, 0]]
    corner[:, [0, -1]] = below[:, [-1, 0]]
    _fill_smoothly(corner)
    # `below` starts one row early, with the image's last. USRNet's published results were made so.
    upper, lower = np.hstack([pixels, beside[:, 1:-1]]), np.hstack([below[:-2], corner[1:-1, 1:-1]])
    return np.vstack([upper, lower]).reshape(height, width, *image.shape[2:])


def _bridge(pixels: np.ndarray, length: int) -> np.ndarray:
    """The last row, `length` rows that lead on from it, and the first row."""
    bridge = np.concatenate([pixels[-1:], np.linspace(pixels[-1], pixels[0], length), pixels[:1]])
    _fill_smoothly(bridge)
    return bridge


def _fill_smoothly(frame: np.ndarray) -> None:
    """Keep the outermost pixels of h x w x C, and make each of the others the mean of its four neighbours."""
    from scipy import fft

    inside = frame[1:-1, 1:-1]
    if not inside.size:
        return
    inside[...] = 0
    from_edges = frame[:-2, 1:-1] + frame[2:, 1:-1] + frame[1:-1, :-2] + frame[1:-1, 2:]
    # Sines are the eigenvectors of the Laplacian with fixed edges.
    rows, columns = (2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1)) for side in inside.shape[:2])
    eigenvalues = np.add.outer(rows, columns)[..., None]
    inside[...] = fft.idstn(fft.dstn(from_edges, type=1, axes=(0, 1)) / eigenvalues, type=1, axes=(0, 1))

"""Blur, reduction and JPEG on h x w x C arrays. A window of a large image costs no more than a small image."""

import cv2
import numpy as np

from kairkit.media.arrays import to_float, white_of
from kairkit.media.patches import Window
from kairkit.media.resize import imresize_np

_MOST_BANDS_IN_OPENCV = 128
_BICUBIC_REACH = 2  # in pixels of the reduced image


def reduce_window(image: np.ndarray, window: Window, scale: int, kernel: np.ndarray | None = None) -> np.ndarray:
    """One window of the image's bicubic reduction, after a wrapping blur if there is a kernel.

    Only the pixels that reach the window are touched, yet the result is that of degrading the whole image.

    Args:
        image: Of any depth, with sides that `scale` divides.
        window: In pixels of the reduced image.
    """
    # Where the image's edge cuts the margin short, the resize mirrors there just as it would in the whole.
    top, left = max(0, window.top - _BICUBIC_REACH), max(0, window.left - _BICUBIC_REACH)
    bottom = min(image.shape[0] // scale, window.top + window.height + _BICUBIC_REACH)
    right = min(image.shape[1] // scale, window.left + window.width + _BICUBIC_REACH)
    source = Window(top, left, bottom - top, right - left).scaled(scale)
    pixels = to_float(source.cut(image)) if kernel is None else _blur_window(image, source, kernel)
    return window._replace(top=window.top - top, left=window.left - left).cut(imresize_np(pixels, 1 / scale))


def blur(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolve float32 with a kernel of odd sides. The border mirrors without repeating the edge pixel."""
    if image.ndim == 3 and image.shape[2] > _MOST_BANDS_IN_OPENCV:
        return np.dstack([blur(np.ascontiguousarray(band), kernel) for band in np.moveaxis(image, 2, 0)])
    taps = _significant_part(kernel)[::-1, ::-1]  # OpenCV correlates
    rows, columns = taps.sum(axis=1), taps.sum(axis=0) / taps.sum()
    if np.abs(np.outer(rows, columns) - taps).max() < 1e-12:
        return np.atleast_3d(cv2.sepFilter2D(image, -1, columns, rows))
    return np.atleast_3d(cv2.filter2D(image, -1, taps.astype(np.float32)))


def blur_and_decimate(image: np.ndarray, kernel: np.ndarray, scale: int) -> np.ndarray:
    """USRNet's protocol: a wrapping blur, truncated to 8 bits, of which every `scale`-th pixel is kept.

    Takes any depth, with sides that `scale` divides, and returns uint8.
    """
    from scipy import fft

    height, width = image.shape[:2]
    rows, columns = ((np.arange(side) - side // 2) % length for side, length in zip(kernel.shape, (height, width)))
    wrapped = np.bincount((rows[:, None] * width + columns).ravel(), kernel.ravel(), height * width)
    spectrum = fft.rfft2(image.transpose(2, 0, 1).astype(np.float64, order="C"))
    spectrum *= fft.rfft2(wrapped.reshape(height, width) * (255 / white_of(image.dtype)))
    # Keeping every s-th row adds up the spectrum's s bands, which leaves less to transform back.
    bands = spectrum.reshape(len(spectrum), scale, height // scale, -1).mean(axis=1)
    levels = fft.irfft2(bands, (height // scale, width))[..., ::scale]
    # The allowance keeps rounding error from taking a level off flat areas.
    return np.clip(levels + 1e-9, 0, 255).astype(np.uint8).transpose(1, 2, 0)


def shift_up_left(image: np.ndarray, distance: float) -> np.ndarray:
    """Move h x w (x C) along both axes by linear interpolation, repeating the edge. The result is float64."""
    for _ in range(2):  # each pass moves the first axis, then swaps it with the second
        sources = np.clip(np.arange(len(image)) + distance, 0, len(image) - 1)
        before, after = image[np.floor(sources).astype(int)], image[np.ceil(sources).astype(int)]
        weight = (sources % 1).reshape(-1, *[1] * (image.ndim - 1))
        image = ((1 - weight) * before + weight * after).swapaxes(0, 1)
    return np.ascontiguousarray(image)


def jpeg_round_trip(image: np.ndarray, quality: int) -> np.ndarray:
    """Compress uint8 grey or RGB with libjpeg's defaults, and decode it again."""
    colour = image.shape[2] == 3
    source = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if colour else image
    encoded, data = cv2.imencode(".jpg", source, [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if encoded else None
    if decoded is None:
        raise ValueError(f"JPEG cannot hold an image of shape {image.shape}.")
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB) if colour else decoded[..., None]


def _blur_window(image: np.ndarray, window: Window, kernel: np.ndarray) -> np.ndarray:
    """One window of an image's wrapping blur, as float32."""
    kernel = _significant_part(kernel)
    above, beside = kernel.shape[0] // 2, kernel.shape[1] // 2
    wide = Window(window.top - above, window.left - beside, window.height + 2 * above, window.width + 2 * beside)
    pixels = wide.cut(image)
    if min(wide.top, wide.left) < 0 or pixels.shape[:2] != (wide.height, wide.width):
        rows, columns = wide.top + np.arange(wide.height), wide.left + np.arange(wide.width)
        pixels = image[np.ix_(rows % image.shape[0], columns % image.shape[1])]
    return Window(above, beside, window.height, window.width).cut(blur(to_float(pixels), kernel))


def _significant_part(kernel: np.ndarray) -> np.ndarray:
    """The kernel about its centre, without taps too small for float32 to notice. They are slow to multiply, too."""
    kernel = np.where(np.abs(kernel) > 1e-13, kernel, 0)
    rows, columns = np.nonzero(np.abs(kernel) > 1e-8)
    height, width = kernel.shape
    top, left = min(rows.min(), height - 1 - rows.max()), min(columns.min(), width - 1 - columns.max())
    return kernel[top : height - top, left : width - left]

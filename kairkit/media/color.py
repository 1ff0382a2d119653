"""YCbCr as in MATLAB (BT.601, studio range). uint8 gives rounded uint8; floats in [0, 1] give unrounded floats."""

import numpy as np

# Both matrices have one row for each output channel, and give values on the 0-255 scale.
_TO_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]])
_YCBCR_OFFSET = np.array([16.0, 128.0, 128.0])
_TO_RGB = 255 * np.array(
    [[0.00456621, 0.0, 0.00625893], [0.00456621, -0.00153632, -0.00318811], [0.00456621, 0.00791071, 0.0]]
)
_RGB_OFFSET = np.array([-222.921, 135.576, -276.836])


def rgb2ycbcr(img: np.ndarray, only_y: bool = True) -> np.ndarray:
    """h x w x 3 to the h x w plane Y, or to all three planes."""
    rows = 0 if only_y else slice(None)
    return _like(img, _levels(img) @ _TO_YCBCR[rows].T / 255 + _YCBCR_OFFSET[rows])


def bgr2ycbcr(img: np.ndarray, only_y: bool = True) -> np.ndarray:
    return rgb2ycbcr(img[..., ::-1], only_y)


def ycbcr2rgb(img: np.ndarray) -> np.ndarray:
    return _like(img, np.clip(_levels(img) @ _TO_RGB.T + _RGB_OFFSET, 0, 255))


def _white(img: np.ndarray) -> int:
    return np.iinfo(img.dtype).max if img.dtype.kind == "u" else 1


def _levels(img: np.ndarray) -> np.ndarray:
    return np.multiply(img, 255 / _white(img), dtype=np.float64)


def _like(img: np.ndarray, levels: np.ndarray) -> np.ndarray:
    values = levels * (_white(img) / 255)
    return (values.round() if img.dtype.kind == "u" else values).astype(img.dtype)

"""JPEG imitated in floating point, as Real-ESRGAN is trained with it: any real quality, and no other rounding."""

import cv2
import numpy as np

_BLOCK = 8
# The standard's tables K.1 and K.2. Real-ESRGAN applies them transposed, so a row here is a horizontal frequency.
_LUMA_STEPS = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
).T
_CHROMA_STEPS = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99
)
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_GREY = 128 / 255
_FINEST = 1e-4  # at quality 100 the steps would be 0


def _dct_basis() -> np.ndarray:
    frequencies, places = np.ogrid[:_BLOCK, :_BLOCK]
    waves = np.cos((2 * places + 1) * frequencies * np.pi / (2 * _BLOCK))
    return (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)


_DCT = _dct_basis()
_INVERSE_DCT = np.ascontiguousarray(_DCT.T)


def float_jpeg(image: np.ndarray, quality: float) -> np.ndarray:
    """Compress and decode float32 grey or RGB, h x w x C. Input and result are clipped to [0, 1]."""
    height, width, channels = image.shape
    padded = cv2.copyMakeBorder(image.clip(0, 1), 0, -height % 16, 0, -width % 16, cv2.BORDER_REPLICATE)
    coarseness = max(50 / quality if quality < 50 else 2 - quality / 50, _FINEST) / 255
    if channels == 1:
        decoded = _quantised(padded - _GREY, coarseness * _LUMA_STEPS)[..., None] + _GREY
    else:
        luma, *chromas = cv2.split(cv2.transform(padded, np.column_stack([_TO_YCBCR, [-_GREY, 0, 0]])))
        planes = [_quantised(luma, coarseness * _LUMA_STEPS)]
        for chroma in chromas:
            half = _quantised(cv2.resize(chroma, None, None, 0.5, 0.5, cv2.INTER_AREA), coarseness * _CHROMA_STEPS)
            planes.append(cv2.resize(half, None, None, 2, 2, cv2.INTER_NEAREST))
        decoded = cv2.transform(cv2.merge(planes), np.column_stack([_TO_RGB, [_GREY] * 3]))
    return decoded[:height, :width].clip(0, 1)


def _quantised(plane: np.ndarray, steps: np.ndarray) -> np.ndarray:
    row_steps = np.tile(steps.astype(np.float32), plane.shape[1] // _BLOCK)  # 8 x w, for a row of blocks
    spectra = _in_blocks(plane, _DCT, _INVERSE_DCT).reshape(-1, *row_steps.shape)
    spectra /= row_steps
    np.rint(spectra, out=spectra)
    spectra *= row_steps
    return _in_blocks(spectra.reshape(plane.shape), _INVERSE_DCT, _DCT)


def _in_blocks(plane: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ block @ right` for each block, as many small products: BLAS would start threads for a large one."""
    height, width = plane.shape
    rows = left @ plane.reshape(-1, _BLOCK, width)
    return (rows.reshape(height // _BLOCK, -1, _BLOCK) @ right).reshape(height, width)

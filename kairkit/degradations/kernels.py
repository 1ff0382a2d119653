"""Blur kernels: formulas, random draws, MATLAB files, and the 15 numbers by which SRMD knows a kernel.

A kernel is a float64 array of odd sides that sums to 1.
"""

import functools
import logging
import math
from pathlib import Path

import cv2
import numpy as np

from kairkit.core.errors import InputError, import_extra, raise_if_out_of_memory
from kairkit.core.files import StrPath, open_to_read, patiently, user_path
from kairkit.core.names import ROOT
from kairkit.degradations.operations import shift_up_left

SRMD_KERNEL_SIDE = 15
SRMD_CODE_LENGTH = 15
USRNET_KERNEL_SIDE = 25

logger = logging.getLogger("train")


def anisotropic_gaussian(side: int, angle: float, along: float, across: float, shift: float = 0.0) -> np.ndarray:
    """A Gaussian with the variances `along` and `across` an axis at `angle`, moved up and left by `shift`."""
    offsets = np.arange(side) - (side - 1) / 2 + shift
    return gaussian_at(offsets, offsets, angle, along, across)


def gaussian_at(rows: np.ndarray, columns: np.ndarray, angle: float, along: float, across: float) -> np.ndarray:
    """That Gaussian on any grid, given how far its `rows` and `columns` lie from the peak."""
    rows = rows[:, None]
    cos, sin = math.cos(angle), math.sin(angle)
    distance = (columns * cos + rows * sin) ** 2 / max(along, 1e-12)
    distance += (rows * cos - columns * sin) ** 2 / max(across, 1e-12)
    kernel = np.exp(-0.5 * (distance - distance.min()))
    return kernel / kernel.sum()


def isotropic_gaussian(side: int, sigma: float) -> np.ndarray:
    """MATLAB's `fspecial('gaussian', side, sigma)`."""
    kernel = anisotropic_gaussian(side, 0, sigma**2, sigma**2)
    kernel[kernel < 2**-52 * kernel.max()] = 0
    return kernel / kernel.sum()


def shift_for_decimation(kernel: np.ndarray, scale: int) -> np.ndarray:
    """Move a square kernel up and left, so that blur and decimation stay aligned with the image's centre."""
    shifted = shift_up_left(kernel, (scale - 1) / 2)
    return shifted / shifted.sum()


def random_srmd_kernel(rng: np.random.Generator, max_variance: float = 10.1) -> np.ndarray:
    along = rng.uniform(0.1, max_variance)
    return anisotropic_gaussian(SRMD_KERNEL_SIDE, rng.uniform(0, math.pi), along, rng.uniform(0.1, along))


def random_shifted_gaussian(rng: np.random.Generator) -> np.ndarray:
    """USRNet's Gaussian. As in its training, the shift suits a scale of its own drawing, not the sample's."""
    along, across = rng.uniform(0.6, 12, 2)
    return anisotropic_gaussian(USRNET_KERNEL_SIDE, rng.uniform(0, math.pi), along, across, rng.integers(4) / 2)


def random_motion_kernel(
    rng: np.random.Generator, height: int = USRNET_KERNEL_SIDE, width: int = USRNET_KERNEL_SIDE
) -> np.ndarray:
    """USRNet's camera shake: the trace of a random path, sometimes enlarged."""
    trace = _trace_of(_random_path(rng), rng)[:height, :width]
    kernel: np.ndarray = np.zeros((height, width))
    _middle_of(kernel, *trace.shape)[...] = trace
    if rng.random() < 0.25:
        rows, columns = (int(rng.integers(side, 5 * side + 1)) for side in (height, width))
        kernel = _middle_of(cv2.resize(kernel, (columns, rows)), height, width)
    if kernel.sum() < 0.1:
        kernel = isotropic_gaussian(max(height, width), rng.uniform(0.1, 6.1))
        if height == width:  # normalising twice would change the last bits of seeded samples
            return kernel
        kernel = _middle_of(kernel, height, width)
    return kernel / kernel.sum()


def _middle_of(kernel: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (kernel.shape[0] - height) // 2, (kernel.shape[1] - width) // 2
    return kernel[top : top + height, left : left + width]


def _random_path(rng: np.random.Generator, steps: int = 250) -> np.ndarray:
    """The 2 x steps shadow of a point that drifts and turns in space, ever less jerkily."""
    time, rate = np.arange(1, steps), 2 * math.pi / steps
    turns, pushes = rng.standard_normal((2, 3, steps - 1)) / (time + 1)
    growth = (1 + rate) ** time
    angles = growth * np.cumsum(rate * turns / growth, axis=1)  # each is (1 + rate) * the last + rate * turn
    x, y, z = rng.standard_normal((3, 1)) + np.cumsum(pushes, axis=1)
    cos, sin = np.cos(angles), np.sin(angles)
    y, z = cos[0] * y - sin[0] * z, sin[0] * y + cos[0] * z
    x = cos[1] * x + sin[1] * z
    path = np.zeros((2, steps))
    path[:, 1:] = np.cumsum([cos[2] * x - sin[2] * y, sin[2] * x + cos[2] * y], axis=1)
    return path


def _trace_of(path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How long the path stays in each cell of a grid of random size over its bounding box, smoothed."""
    unit = (path - path.min(axis=1, keepdims=True)) / np.ptp(path, axis=1, keepdims=True)
    for _ in range(100):
        side = round(min(27, 5 + rng.exponential(1 / 0.15))) | 1
        rows, columns = (unit * side).astype(int)
        inside = (rows < side - 1) & (columns < side - 1)  # USRNet was trained without the last row and column
        if inside.any():
            counts = np.bincount(rows[inside] * side + columns[inside], minlength=side**2).reshape(side, side)
            trace = cv2.GaussianBlur(counts.astype(np.float64), (3, 3), 1, borderType=cv2.BORDER_CONSTANT)
            return trace / trace.sum()
    return np.zeros((1, 1))


def srmd_test_kernel() -> np.ndarray:
    """The nearly sharp kernel that SRMD is validated with."""
    return anisotropic_gaussian(SRMD_KERNEL_SIDE, math.pi, 0.1, 0.1)


def kernel_code(kernel: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """SRMD's description of a 15 x 15 kernel. A model understands it only in the basis it was trained with."""
    return basis @ kernel.ravel(order="F")


def srmd_basis(path: StrPath | None = None) -> np.ndarray:
    """The 15 x 225 basis from `path`, else from KAIR's file in its usual place, else a computed one."""
    path = path or _usual_place("srmd_pca_matlab.mat") or _usual_place("srmd_pca_pytorch.mat")
    if not path:
        logger.warning(
            "There is no kernels/srmd_pca_matlab.mat, so SRMD's kernel code uses a computed basis. That suits new "
            'models. Published SRMD weights need that file of KAIR\'s: put it there, or name it in "kernel_path".'
        )
        return _computed_basis()
    basis, shape = _read_mat(path, ("P", "p"))[0], (SRMD_CODE_LENGTH, SRMD_KERNEL_SIDE**2)
    if basis.shape != shape:
        raise InputError(f"{path} holds a matrix of shape {basis.shape}, but SRMD's basis has the shape {shape}.")
    return basis.astype(np.float32)


@functools.cache
def _computed_basis() -> np.ndarray:
    """The leading principal directions of 500 fixed kernels, the weakest first."""
    rng = np.random.default_rng(0)
    kernels = np.stack([random_srmd_kernel(rng, 12.1).ravel(order="F") for _ in range(500)])
    basis = np.linalg.svd(kernels, full_matrices=False)[2][:SRMD_CODE_LENGTH][::-1]
    signs = np.sign(basis @ rng.standard_normal(basis.shape[1]))  # which LAPACK leaves to chance
    return (basis * signs[:, None]).astype(np.float32)


def usrnet_test_kernel(path: StrPath | None = None, index: int = 0) -> np.ndarray:
    """A kernel from `path`, else from KAIR's file in its usual place, else the formula of that file's first."""
    path = path or _usual_place("kernels_12.mat")
    if not path and index:
        raise InputError(f'Kernel {index} is asked for, but there is no kernels/kernels_12.mat. Set "kernel_path".')
    if not path:
        logger.info("There is no kernels/kernels_12.mat. Using a Gaussian of sigma 0.7, which is its first kernel.")
        return isotropic_gaussian(USRNET_KERNEL_SIDE, 0.7)
    kernels = load_kernels(path)
    if index >= len(kernels):
        raise InputError(f"Kernel {index} is asked for, but {path} holds kernels 0 to {len(kernels) - 1}.")
    return kernels[index] / kernels[index].sum()


def load_kernels(path: StrPath) -> list[np.ndarray]:
    """The kernel, or cell array of kernels, that a MATLAB file holds as `kernels`. They are not normalised."""
    kernels = _read_mat(path, ("kernels", "kernel"))
    for number, kernel in enumerate(kernels):
        if kernel.ndim != 2 or not all(side % 2 for side in kernel.shape) or kernel.sum() <= 0:
            raise InputError(
                f"Kernel {number} of {path} has the shape {kernel.shape} and the sum {kernel.sum():g}. "
                "A kernel needs two odd sides, so that it has a centre, and a positive sum."
            )
    return kernels


def _usual_place(name: str) -> Path | None:
    places = (folder / "kernels" / name for folder in (Path.cwd(), ROOT))
    return next((place for place in places if place.is_file()), None)


def _read_mat(path: StrPath, names: tuple[str, ...]) -> list[np.ndarray]:
    """The matrix, or the cells, of the first variable in `names` that the file has."""
    path = user_path(path)
    try:
        with open_to_read(path) as file:
            read = _read_hdf5 if file.read(10) == b"MATLAB 7.3" else _read_classic
        matrices = [np.array(matrix, dtype=np.float64, order="C") for matrix in patiently(read, path, names)]
    except InputError:
        raise
    except Exception as error:  # on damaged data the parsers raise errors of many types
        raise_if_out_of_memory(error)
        cause = getattr(error, "strerror", None) or f"it is not a MATLAB file of numbers ({error})"
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if not matrices or not all(np.isfinite(matrix).all() for matrix in matrices):
        raise InputError(f"{path} has no variable named {' or '.join(names)} that holds finite numbers.")
    return matrices


def _read_classic(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    from scipy.io import loadmat

    variables = loadmat(str(path), variable_names=names)
    value = next((variables[name] for name in names if name in variables), np.empty(0, object))
    return list(value.ravel(order="F")) if value.dtype == object else [value]


def _read_hdf5(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    h5py = import_extra("h5py", "mat", f"{path}, a MATLAB 7.3 file,")
    with h5py.File(path) as file:
        value = next((file[name][()] for name in names if name in file), np.empty(0, object))
        return [file[cell][()].T for cell in value.ravel()] if value.dtype == object else [value.T]

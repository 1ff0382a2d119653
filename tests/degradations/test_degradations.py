"""Kernels and single operations, against direct formulas and KAIR's values."""

import itertools

import numpy as np
import pytest
from scipy import io, ndimage

from kairkit.core.errors import InputError
from kairkit.degradations import kernels
from kairkit.degradations.bsrgan import sharpen
from kairkit.degradations.operations import blur, blur_and_decimate, reduce_window
from kairkit.media.patches import Window
from utils.utils_image import imresize_np, to_float

LOPSIDED = kernels.anisotropic_gaussian(15, 0.6, 9, 1, shift=1.5)


def pixels(height, width, channels=3, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=(height, width, channels), dtype=dtype)


def convolve(image, kernel, border):
    return ndimage.convolve(image.astype(np.float64), kernel[..., None], mode=border)


@pytest.mark.parametrize("kernel", [None, LOPSIDED, kernels.srmd_test_kernel()])
@pytest.mark.parametrize(
    ("scale", "channels", "dtype"), [(1, 3, np.uint8), (2, 1, np.uint16), (3, 3, np.uint8), (4, 3, np.uint8)]
)
def test_every_window_equals_that_of_the_whole(kernel, scale, channels, dtype):
    image = pixels(13 * scale, 14 * scale, channels, dtype)
    whole = imresize_np(to_float(image) if kernel is None else convolve(to_float(image), kernel, "wrap"), 1 / scale)
    for top, left in itertools.product(range(11), range(12)):
        window = Window(top, left, 3, 3)
        assert np.abs(reduce_window(image, window, scale, kernel) - window.cut(whole)).max() < 2e-6


@pytest.mark.parametrize("kernel", [LOPSIDED, kernels.shift_for_decimation(kernels.isotropic_gaussian(25, 0.5), 4)])
def test_blur_is_a_mirrored_convolution(kernel):
    image = to_float(pixels(20, 31))
    assert np.abs(blur(image, kernel) - convolve(image, kernel, "mirror")).max() < 2e-6


@pytest.mark.parametrize(("height", "width", "scale"), [(21, 33, 3), (24, 20, 4), (9, 11, 1), (10, 30, 2)])
def test_blur_and_decimate_truncates_a_wrapping_convolution(height, width, scale):
    image = pixels(height, width)
    expected = np.floor(convolve(image, LOPSIDED, "wrap"))[::scale, ::scale]
    assert np.array_equal(blur_and_decimate(image, LOPSIDED, scale), expected)
    assert np.array_equal(blur_and_decimate(image * np.uint16(257), LOPSIDED, scale), expected)
    assert (blur_and_decimate(np.full_like(image, 200), LOPSIDED, scale) == 200).all()


@pytest.mark.parametrize("draw", [kernels.random_motion_kernel, kernels.random_shifted_gaussian])
def test_random_kernels_are_kernels(draw):
    drawn = np.stack([draw(np.random.default_rng(seed)) for seed in range(500)])
    assert drawn.shape == (500, 25, 25) and drawn.min() >= 0 and np.allclose(drawn.sum(axis=(1, 2)), 1)


def test_defaults_are_computed_with_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    basis = kernels.srmd_basis()
    assert "computed basis" in caplog.text
    assert np.allclose(basis @ basis.T, np.eye(15), atol=1e-5)
    kernel = kernels.anisotropic_gaussian(15, 1, 6, 2)
    restored = (kernels.kernel_code(kernel, basis) @ basis).reshape(15, 15, order="F")
    assert np.linalg.norm(restored - kernel) < 0.05 * np.linalg.norm(kernel)
    assert np.array_equal(kernels.usrnet_test_kernel(), kernels.isotropic_gaussian(25, 0.7))
    with pytest.raises(InputError, match="kernel_path"):
        kernels.usrnet_test_kernel(index=3)


def test_files_are_found_in_the_usual_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels").mkdir()
    cells = np.empty((1, 2), object)
    cells[0, 0], cells[0, 1] = np.ones((3, 3)), 2 * LOPSIDED
    io.savemat("kernels/kernels_12.mat", {"kernels": cells})
    io.savemat("kernels/srmd_pca_pytorch.mat", {"p": np.eye(15, 225)})
    assert np.allclose(kernels.usrnet_test_kernel(index=1), LOPSIDED)
    assert np.array_equal(kernels.srmd_basis(), np.eye(15, 225))
    with pytest.raises(InputError, match="holds kernels 0 to 1"):
        kernels.usrnet_test_kernel(index=2)


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (kernels.load_kernels, None, "No such file"),
        (kernels.load_kernels, b"not MATLAB", "not a MATLAB file"),
        (kernels.load_kernels, {"other": np.ones((3, 3))}, "no variable named kernels"),
        (kernels.load_kernels, {"kernels": np.ones((4, 4))}, "odd sides"),
        (kernels.srmd_basis, {"P": np.ones((15, 15))}, "shape"),
    ],
)
def test_bad_kernel_file_is_named(tmp_path, read, content, message):
    path = tmp_path / "mine.mat"
    if content:
        path.write_bytes(content) if isinstance(content, bytes) else io.savemat(path, content)
    with pytest.raises(InputError, match=rf"mine\.mat.*{message}"):
        read(path)


def test_matlab_73_cells_are_transposed(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "new.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        cell = file.create_dataset("#refs#/a", data=LOPSIDED.T)
        file.create_dataset("kernels", data=[[cell.ref]], dtype=h5py.ref_dtype)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert np.array_equal(kernels.load_kernels(path), [LOPSIDED])


def test_matlab_73_file_of_kair(reference):
    pytest.importorskip("h5py")
    loaded = kernels.load_kernels(reference / "kair/kernels/Levin09.mat")
    assert [len(kernel) for kernel in loaded] == [19, 17, 15, 27, 13, 21, 23, 23]


def test_kernels_match_kair(reference):
    golden = np.load(reference / "kair/cases/data/degradations.npz")
    basis = kernels.srmd_basis(reference / "kair/kernels/srmd_pca_matlab.mat")
    ours = {
        "iso_25_1.7": kernels.isotropic_gaussian(25, 1.7),
        "iso_7_2.5": kernels.isotropic_gaussian(7, 2.5),
        "shifted_x2": kernels.shift_for_decimation(golden["iso_25_1.7"], 2),
        "shifted_x4": kernels.shift_for_decimation(golden["iso_25_1.7"], 4),
        "usrnet_gaussian": kernels.anisotropic_gaussian(25, 0.7, 9, 2, shift=1),
    }
    for number in range(4):
        side, *shape = golden[f"aniso_{number}_params"]
        ours[f"aniso_{number}"] = kernels.anisotropic_gaussian(int(side), *shape)
    ours |= {f"aniso_{number}_code": kernels.kernel_code(ours[f"aniso_{number}"], basis) for number in range(3)}
    for name, kernel in ours.items():
        assert np.abs(kernel - golden[name]).max() < 1e-7, name
    first = kernels.usrnet_test_kernel(reference / "kair/kernels/kernels_12.mat")
    assert np.abs(first - kernels.isotropic_gaussian(25, 0.7)).max() < 1e-7


def test_operations_match_kair(reference):
    golden = np.load(reference / "kair/cases/data/degradations.npz")
    image = golden["image"]
    ours = {
        "srmd_x3": reduce_window(image, Window(0, 0, 16, 20), 3, golden["aniso_1"]),
        "mirror_blur": blur(to_float(image), golden["shifted_x4"]),
        "sharpened": sharpen(to_float(image)),
    }
    for name, result in ours.items():
        assert np.abs(result - golden[name]).max() < 1e-5, name
    motion = kernels.load_kernels(reference / "kair/kernels/kernels_12.mat")[8]
    error = np.abs(blur_and_decimate(image, motion, 3).astype(int) - golden["classical_x3_uint8"])
    assert error.max() <= 1 and error.mean() <= 0.01

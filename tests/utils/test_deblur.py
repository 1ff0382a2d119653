"""`utils_deblur`, against formulas and KAIR's recorded numbers."""

import random

import numpy as np
import pytest
from scipy import ndimage, signal

from kairkit.core.errors import InputError
from utils import utils_deblur

IMAGE = np.random.RandomState(0).rand(6, 7, 3)


@pytest.mark.parametrize(("side", "sigma"), [(25, 1.6), (4, 0.5)])
def test_a_gaussian_is_the_product_of_two_windows(side, sigma):
    window = signal.windows.gaussian(side, sigma)
    expected = np.outer(window, window) / window.sum() ** 2
    np.testing.assert_allclose(utils_deblur.fspecial("gaussian", side, sigma=sigma), expected, atol=1e-16)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["average", 2], np.full((2, 2), 0.25)),
        (["laplacian", 0.2], np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 6),
        (["laplacian", -1], [[0, 1, 0], [1, -4, 1], [0, 1, 0]]),
        (["prewitt"], [[1, 1, 1], [0, 0, 0], [-1, -1, -1]]),
        (["sobel"], [[1, 2, 1], [0, 0, 0], [-1, -2, -1]]),
    ],
)
def test_the_other_filters_are_matlabs(arguments, expected):
    np.testing.assert_allclose(utils_deblur.fspecial(*arguments), expected)


def test_an_unknown_filter_names_the_known_ones():
    with pytest.raises(NotImplementedError, match=r"no filter 'motion'\. Choose from average, gaussian"):
        utils_deblur.fspecial("motion", 9, 0)


@pytest.mark.parametrize(("arguments", "shape"), [((), (37, 37)), ((5,), (5, 5)), ((9, 30), (9, 30))])
def test_camera_shake_has_the_size_asked_for_and_follows_the_seed(arguments, shape):
    random.seed(0)
    kernels = np.array([utils_deblur.blurkernel_synthesis(*arguments) for _ in range(40)])
    assert kernels.shape[1:] == shape and kernels.min() >= 0 and len(np.unique(kernels, axis=0)) == 40
    np.testing.assert_allclose(kernels.sum(axis=(1, 2)), 1)
    random.seed(0)
    assert np.array_equal(utils_deblur.blurkernel_synthesis(*arguments), kernels[0])


def test_camera_shake_is_as_concentrated_as_kairs():
    peaks = [utils_deblur.blurkernel_synthesis(25).max() for _ in range(500)]
    assert np.mean(peaks) == pytest.approx(0.048, abs=0.006)  # of 1,500 of KAIR's, within three standard errors


def test_wrapping_gives_kairs_numbers():
    padded = utils_deblur.wrap_boundary_liu(IMAGE, [11.0, 13.0])
    assert padded.shape == (11, 13, 3)
    assert padded.ravel() @ np.sin(np.arange(padded.size)) == pytest.approx(-1.280747372309, abs=1e-12)


def test_the_padding_beside_an_image_is_harmonic_across_the_wrap():
    curvature = ndimage.laplace(utils_deblur.wrap_boundary_liu(IMAGE[..., 0], [11, 13]), mode="wrap")
    np.testing.assert_allclose(curvature[1:5, 7:], 0, atol=1e-12)


@pytest.mark.parametrize("size", [(6, 7), (7, 8), (6, 12), (9, 7)])
@pytest.mark.parametrize("channels", [slice(None), slice(1), 0])
def test_any_padding_keeps_the_image_and_its_range(size, channels):
    image = IMAGE[..., channels]
    padded = utils_deblur.wrap_boundary_liu(image, size)
    assert padded.shape == (*size, *image.shape[2:]) and np.array_equal(padded[:6, :7], image)
    assert (padded.min(), padded.max()) == (image.min(), image.max())


def test_padding_cannot_shrink():
    with pytest.raises(InputError, match="6 x 7 cannot be padded to 8 x 6"):
        utils_deblur.wrap_boundary_liu(IMAGE, [8, 6])

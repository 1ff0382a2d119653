"""`utils_sisr` and DPIR's helpers, against formulas and KAIR's recorded numbers."""

import random

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from kairkit.core.errors import InputError
from utils import utils_image, utils_mosaic, utils_pnp
from utils import utils_sisr as sr

IMAGE = np.random.default_rng(0).random((12, 18, 3))
KERNEL = np.random.default_rng(1).dirichlet(np.ones(15)).reshape(3, 5)  # lopsided, so that a flip shows


def wrapped_blur(image):
    return sum(tap * np.roll(image, (row - 1, column - 2), (0, 1)) for (row, column), tap in np.ndenumerate(KERNEL))


def tensor(array):
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)[None]


@pytest.mark.parametrize("side", [7, 8])
def test_an_anisotropic_gaussian_is_a_normal_density(side):
    along, across = np.array([np.cos(0.7), np.sin(0.7)]), np.array([-np.sin(0.7), np.cos(0.7)])
    covariance = 5 * np.outer(along, along) + 0.4 * np.outer(across, across)
    offsets = np.arange(side) - (side - 1) / 2
    density = stats.multivariate_normal(cov=covariance).pdf(np.dstack(np.meshgrid(offsets, offsets)))
    np.testing.assert_allclose(sr.anisotropic_Gaussian(side, 0.7, 5, 0.4), density / density.sum(), rtol=1e-10)


@pytest.mark.parametrize(
    ("draw", "arguments", "shape", "recorded"),
    [
        (sr.gen_kernel, (), (25, 25), 0.004428718980),
        (sr.gen_kernel, (np.array([12, 15]),), (15, 12), -0.004271297090),
        (sr.shifted_anisotropic_Gaussian, (), (15, 15), -0.000028546506),
        (sr.shifted_anisotropic_Gaussian, ((12, 12), (2, 3), 1, 4, 0.2), (12, 12), 0.056342285476),
    ],
)
def test_a_seed_draws_kairs_kernel(draw, arguments, shape, recorded):
    random.seed(0)
    np.random.seed(0)
    kernel = draw(*arguments)
    assert kernel.shape == shape
    assert kernel.ravel() @ np.sin(np.arange(kernel.size)) == pytest.approx(recorded, abs=1e-12)


@pytest.mark.parametrize("sf", [1, 2, 3])
def test_each_degradation_blurs_and_reduces_in_its_own_order(sf):
    np.testing.assert_allclose(sr.classical_degradation(IMAGE, KERNEL, sf), wrapped_blur(IMAGE)[::sf, ::sf])
    small = utils_image.imresize_np(IMAGE, 1 / sf)
    np.testing.assert_array_equal(sr.bicubic_degradation(IMAGE, sf), small)
    np.testing.assert_allclose(sr.dpsr_degradation(IMAGE, KERNEL, sf), wrapped_blur(small), atol=1e-6)
    expected = utils_image.imresize_np(wrapped_blur(IMAGE), 1 / sf)
    np.testing.assert_allclose(sr.srmd_degradation(IMAGE, KERNEL, sf), expected, atol=1e-6)


@pytest.mark.parametrize("channels", [slice(None), 0])
def test_blurred_integers_are_truncated(channels):
    levels = utils_image.single2uint(IMAGE[..., channels])
    small = sr.classical_degradation(levels, KERNEL, 2)
    assert small.dtype == np.uint8 and np.array_equal(small, np.floor(wrapped_blur(levels))[::2, ::2])


@pytest.mark.parametrize(("sf", "upper_left", "distance"), [(1, True, 0), (4, True, -1.5), (3, False, 1)])
def test_a_shift_interpolates_and_leaves_its_argument(sf, upper_left, distance):
    image = IMAGE.astype(np.float32)
    expected = ndimage.shift(image, (distance, distance, 0), np.float64, order=1, mode="nearest")
    colour, plane = sr.shift_pixel(image, sf, upper_left), sr.shift_pixel(image[..., 0], sf, upper_left)
    assert (colour.dtype, plane.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(colour, expected, atol=1e-7)
    np.testing.assert_allclose(plane, expected[..., 0])
    assert np.array_equal(image, IMAGE.astype(np.float32))


@pytest.mark.parametrize(("center", "start"), [(False, 0), (True, 1)])
def test_upsampling_puts_pixels_where_downsampling_takes_them(center, start):
    cell = np.zeros((4, 4, 1))
    cell[start, start] = 1
    large = sr.upsample_np(IMAGE, 4, center)
    assert np.array_equal(large, np.kron(IMAGE, cell)) and np.array_equal(sr.downsample_np(large, 4, center), IMAGE)


def test_the_crop_for_arrays_does_not_pose_as_kairs_for_tensors():
    assert np.array_equal(sr.modcrop_np(IMAGE, 5), IMAGE[:10, :15]) and not hasattr(sr, "modcrop")


@pytest.mark.parametrize("sf", [1, 2, 3])
def test_the_data_step_solves_its_normal_equations(sf):
    estimate, small, alpha = IMAGE[..., 0], IMAGE[::sf, ::sf, 1], 0.05
    impulses = np.eye(estimate.size).reshape(*estimate.shape, -1)
    degrade = wrapped_blur(impulses)[::sf, ::sf].reshape(small.size, -1)
    expected = np.linalg.solve(
        degrade.T @ degrade + alpha * np.eye(estimate.size), degrade.T @ small.ravel() + alpha * estimate.ravel()
    )
    spectra = sr.pre_calculate(tensor(small), tensor(KERNEL), sf)
    solution = sr.data_solution(tensor(estimate), *spectra, torch.tensor(alpha, dtype=torch.float64), sf)
    np.testing.assert_allclose(solution[0, 0], expected.reshape(estimate.shape), atol=1e-12)


def test_a_kernel_larger_than_the_image_is_explained():
    with pytest.raises(InputError, match=r"\(3 x 5\) is larger"):
        sr.pre_calculate(torch.zeros(1, 1, 2, 2), tensor(KERNEL), 2)


@pytest.mark.parametrize(("w", "middle"), [(1, 12), (0, 20), (0.25, 18)])
def test_the_schedule_runs_between_equal_ratios_and_equal_steps(w, middle):
    weights, levels = utils_pnp.get_rho_sigma(2 / 255, 3, 36, 4, w)
    np.testing.assert_allclose(levels * 255, [36, middle, 4], rtol=1e-6)
    np.testing.assert_allclose(weights, 0.23 * (2 / np.array([36, middle, 4])) ** 2, rtol=1e-6)
    assert torch.tensor(levels).dtype == torch.float32


def test_a_mosaic_is_rggb():
    rgb = utils_image.single2uint(IMAGE)
    raw, sites, mosaic, mask = utils_mosaic.mosaic_CFA_Bayer(rgb)
    expected = np.dstack([rgb[::2, ::2, 0], rgb[::2, 1::2, 1], rgb[1::2, ::2, 1], rgb[1::2, 1::2, 2]])
    assert np.array_equal(sites, expected) and raw.dtype == sites.dtype == mosaic.dtype == np.uint8
    assert np.array_equal(mask, np.tile(np.eye(3)[[[0, 1], [1, 2]]], (6, 9, 1)))
    assert np.array_equal(mosaic, rgb * mask) and np.array_equal(raw, mosaic.sum(axis=2))
    with pytest.raises(InputError, match="even sides"):
        utils_mosaic.mosaic_CFA_Bayer(rgb[1:])


def test_demosaicing_keeps_what_was_recorded_and_restores_slopes():
    _, sites, _, mask = utils_mosaic.mosaic_CFA_Bayer(IMAGE)
    assert np.array_equal(utils_mosaic.dm_matlab(tensor(sites))[tensor(mask)], tensor(IMAGE)[tensor(mask)])
    slopes = np.dstack([*np.indices((12, 18)), np.ones((12, 18))]) @ IMAGE[0, :3]
    restored = utils_mosaic.dm_matlab(tensor(utils_mosaic.mosaic_CFA_Bayer(slopes)[1]))
    torch.testing.assert_close(restored[..., 2:-2, 2:-2], tensor(slopes)[..., 2:-2, 2:-2])


def test_demosaicing_corrects_by_the_gains_of_the_paper():
    """A lone sample gives the other two colours at its place 1/2, 5/8 or 3/4 of its value."""
    sites = torch.eye(4)[:, :, None, None] * torch.nn.functional.pad(torch.ones(1, 1), (2, 2, 2, 2))
    restored = utils_mosaic.dm_matlab(sites)
    colours = [restored[site, :, 4 + site // 2, 4 + site % 2].tolist() for site in range(4)]
    assert colours == [[1, 1 / 2, 3 / 4], [5 / 8, 1, 5 / 8], [5 / 8, 1, 5 / 8], [3 / 4, 1 / 2, 1]]

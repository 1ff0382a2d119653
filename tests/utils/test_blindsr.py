"""The patches of `utils_blindsr`. The degradations themselves are tested in tests/degradations."""

import random

import numpy as np
import pytest

from kairkit.core.errors import InputError
from utils import utils_blindsr as blindsr

# Red tells a pixel's row, and green its column.
RAMPS = np.dstack([*np.indices((99, 130)) / 130, np.full((99, 130), 0.5)]).astype(np.float32)
either = pytest.mark.parametrize("degrade", [blindsr.degradation_bsrgan, blindsr.degradation_bsrgan_plus])


@either
@pytest.mark.parametrize("sf", [2, 4])
def test_both_patches_show_the_same_random_place(degrade, sf):
    image, corners, offsets = RAMPS.copy(), set(), []
    for _ in range(12):
        small, clean = degrade(image, sf, lq_patchsize=16)
        top, left = np.rint(clean[0, 0, :2] * 130).astype(int)
        assert top % sf == left % sf == 0 and np.array_equal(clean, RAMPS[top : top + 16 * sf, left : left + 16 * sf])
        assert small.shape == (16, 16, 3) and small.dtype == np.float32 and 0 <= small.min() <= small.max() <= 1
        corners.add((top, left))
        offsets.append(np.abs(small.mean(axis=(0, 1)) - clean.mean(axis=(0, 1))).max() * 130)
    assert len(corners) > 6 and np.median(offsets) < 2  # pixels of the clean image
    assert np.array_equal(image, RAMPS)


@either
def test_pythons_seed_fixes_the_patches(degrade):
    def small(seed):
        random.seed(seed)
        return degrade(RAMPS, lq_patchsize=24)[0]

    assert np.array_equal(small(0), small(0)) and not np.array_equal(small(0), small(1))


def test_sharpening_reaches_the_clean_patch():
    edge = np.full((32, 32, 3), 0.25, np.float32)
    edge[16:] = 0.75
    _, clean = blindsr.degradation_bsrgan_plus(edge, use_sharp=True, lq_patchsize=8)
    assert clean[15].max() < 0.2 and clean[16].min() > 0.8


@either
@pytest.mark.parametrize(
    ("image", "arguments", "message"),
    [
        (RAMPS, {"lq_patchsize": 25}, "each side needs 100 pixels"),
        (RAMPS[..., :1], {"lq_patchsize": 8}, "need an RGB image"),
        (RAMPS, {"lq_patchsize": 8, "isp_model": object()}, "isp_model must be None"),
    ],
)
def test_what_cannot_be_degraded_is_explained(degrade, image, arguments, message):
    with pytest.raises(InputError, match=message):
        degrade(image, **arguments)

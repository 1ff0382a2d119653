"""Padding, tiles, self-ensemble and KAIR's inference modes."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kairkit.core.errors import InputError, RunError
from kairkit.inference.tiling import run_network
from kairkit.nn.limits import Limits
from utils.utils_model import describe_model, describe_params, find_last_checkpoint, test_mode

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)
sides = st.integers(1, 60)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def enlarge(x, scale):
    return x.repeat_interleave(scale, -2).repeat_interleave(scale, -1)


class Recorder:
    """The identity, which notes the sizes that it is given and runs out of memory above `capacity` pixels."""

    def __init__(self, capacity=float("inf")):
        self.capacity, self.sizes = capacity, []

    def __call__(self, x):
        if x.shape[-2:].numel() > self.capacity:
            raise torch.OutOfMemoryError
        self.sizes.append(tuple(x.shape[-2:]))
        return x


@seeded
@given(
    h=sides,
    w=sides,
    tile=st.integers(3, 40),
    radius=st.integers(0, 3),
    stride=st.sampled_from([1, 2, 3, 4]),
    scale=st.integers(1, 3),
    minimum=st.integers(1, 20),
    states_scale=st.booleans(),
)
def test_tiles_equal_the_whole_when_the_overlap_covers_the_reach(
    h, w, tile, radius, stride, scale, minimum, states_scale
):
    kernel = noise(2 * (stride * scale) ** 2, stride**2, 2 * radius + 1, 2 * radius + 1) - 0.5

    def network(x):
        assert min(x.shape[-2:]) >= minimum
        return F.pixel_shuffle(F.conv2d(F.pixel_unshuffle(x, stride), kernel, padding=radius), stride * scale)

    reach = radius * stride + stride - 1
    limits = Limits(scale=scale if states_scale else None, multiple=stride, minimum=minimum, grid=stride, reach=reach)
    L = noise(2, 1, h, w)
    whole = run_network(network, L, limits, tile=0)
    assert whole.shape == (2, 2, h * scale, w * scale)
    torch.testing.assert_close(run_network(network, L, limits, tile=tile), whole, atol=1e-4, rtol=0)


@seeded
@given(
    h=sides,
    w=sides,
    tile=st.integers(3, 40),
    overlap=st.integers(0, 30),
    scale=st.integers(1, 3),
    grid=st.integers(1, 8),
)
def test_blending_weights_sum_to_one(h, w, tile, overlap, scale, grid):
    L = noise(1, 2, h, w)
    E = run_network(lambda x: enlarge(x, scale), L, Limits(grid=grid), tile=tile, overlap=overlap)
    torch.testing.assert_close(E, enlarge(L, scale))


def test_tiles_that_disagree_are_blended_without_a_step():
    ramp = torch.linspace(0, 1, 256).expand(1, 1, 8, 256)

    def largest_step(overlap):
        E = run_network(lambda x: x.mean().expand_as(x), ramp, Limits(), tile=64, overlap=overlap)
        return E.diff(dim=-1).abs().max()

    assert largest_step(None) < largest_step(0) / 25


def test_only_large_images_are_tiled(monkeypatch):
    def sizes(h, w, memory, **options):
        monkeypatch.setattr("kairkit.core.backends.Backend.memory", lambda backend, device: memory)
        recorder, L = Recorder(), noise(1, 1, h, w)
        assert torch.equal(run_network(recorder, L, Limits(scale=1, reach=17), **options), L)
        return recorder.sizes

    assert sizes(1356, 2040, 16 << 30) == [(1356, 2040)]
    assert max(sizes(1356, 2040, 2 << 30)) == (512, 512)
    assert max(sizes(2000, 3000, 512 << 30)) == (512, 512)
    assert sizes(2000, 3000, 2 << 30, tile=0) == [(2000, 3000)]


def test_an_unknown_scale_is_learnt_before_choosing_tiles():
    L = noise(1, 1, 300, 300)
    torch.testing.assert_close(run_network(lambda x: enlarge(x, 2), L, Limits()), enlarge(L, 2))


def test_running_out_of_memory_leads_to_tiles():
    L, limits = noise(1, 1, 200, 240), Limits(reach=4)
    assert torch.equal(run_network(Recorder(capacity=80 * 80), L, limits), L)
    with pytest.raises(RunError, match="even for tiles"):
        run_network(Recorder(capacity=4), L, limits)


def test_self_ensemble_averages_the_eight_views():
    kernel, L = noise(1, 1, 3, 3), noise(1, 1, 9, 14)
    symmetric = sum(view.rot90(turns, (2, 3)) for view in (kernel, kernel.flip(3)) for turns in range(4)) / 8
    E = run_network(lambda x: F.conv2d(x, kernel, padding=1), L, Limits(reach=1), tile=5, x8=True)
    torch.testing.assert_close(E, F.conv2d(L, symmetric, padding=1))


def test_bad_requests_are_explained():
    L = noise(1, 1, 40, 40)
    with pytest.raises(InputError, match="negative"):
        run_network(Recorder(), L, Limits(), tile=-1)
    with pytest.raises(InputError, match="no whole multiple"):
        run_network(lambda x: x[..., 1:, 1:], L, Limits(), tile=16, overlap=2)
    with pytest.raises(InputError, match="no test mode 6"):
        test_mode(Recorder(), L, mode=6)


@pytest.mark.parametrize("mode", range(6))
@pytest.mark.parametrize(("h", "w", "min_size"), [(3, 300, 16), (70, 45, 4), (33, 47, 20)])
def test_kairs_modes_take_any_size(mode, h, w, min_size):
    def network(x):
        assert mode == 0 or x.shape[-1] % 3 == x.shape[-2] % 3 == 0
        return enlarge(x, 2)

    L = noise(1, 1, h, w)
    torch.testing.assert_close(
        test_mode(network, L, mode, refield=16, min_size=min_size, sf=2, modulo=3), enlarge(L, 2)
    )


def test_golden_modes(reference):
    folder = reference / "kair" / "cases" / "training"
    golden, arrays = json.loads((folder / "utilities.json").read_text()), np.load(folder / "utilities.npz")
    for case in golden["test_mode"]:

        def network(x, scale=case["arguments"].get("sf", 1)):  # noqa: B008
            rows, columns = torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-1])
            return enlarge(x + x.mean() + 0.01 * rows + 0.003 * columns * x, scale)

        L = np.random.RandomState(case["L"]["seed"]).uniform(case["L"]["low"], case["L"]["high"], case["L"]["shape"])
        E = test_mode(network, torch.from_numpy(L).float(), **case["arguments"])
        np.testing.assert_allclose(E, arrays[case["output"]], rtol=0, **golden["tolerance"])


def test_the_last_checkpoint_is_found_by_its_whole_name(tmp_path):
    folder = tmp_path / "run [1]"
    assert find_last_checkpoint(folder, pretrained_path="start.pth") == (0, "start.pth")
    folder.mkdir()
    for name in ("9_G.pth", "010_G.pth", "latest_G.pth", "best70_G.pth", "20_optimizerG.pth", "30_G.pth.bak"):
        (folder / name).touch()
    assert find_last_checkpoint(folder) == (10, str(folder / "010_G.pth"))


def test_descriptions():
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
    assert describe_model(network).startswith("\nmodels name: Sequential\nParams number: 24\nNet structure:\n")
    assert " |  1.000 |  1.000 |  1.000 |  0.000 | torch.Size([2]) || 1.weight\n" in describe_params(network)
    assert "num_batches_tracked" not in describe_params(network)

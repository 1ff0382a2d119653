"""Each figure against one that is worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import deform_conv2d

from kairkit.nn.live_tensors import LiveTensors, bytes_of
from kairkit.nn.operations import counting_operations

TOKENS = torch.rand(2, 5, 8)
IMAGE = torch.rand(1, 4, 6, 6)
ATTENTION = 4 * 10 * 8 * 8 + 2 * 10 * 5 * 8  # four projections, then scores and their weighted sum
CASES = {
    "grouped": (nn.Conv2d(4, 8, 3, groups=2), [IMAGE], 4 * 4 * 8 * 2 * 9),
    "transposed": (nn.ConvTranspose2d(4, 8, 2, stride=2, groups=2), [IMAGE], 6 * 6 * 4 * 4 * 4),
    "fused attention": (F.scaled_dot_product_attention, [TOKENS[None]] * 3, 2 * 10 * 5 * 8),
    "attention layer": (nn.MultiheadAttention(8, 2, batch_first=True).eval(), [TOKENS] * 3, ATTENTION),
    "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), [TOKENS], ATTENTION + 2 * 10 * 128),
    "lstm": (nn.LSTM(8, 3, 2, bidirectional=True), [TOKENS], 10 * 2 * 4 * 3 * ((8 + 3) + (6 + 3))),
    "gru": (nn.GRU(8, 3), [TOKENS], 10 * 3 * 3 * (8 + 3)),
    "deformable": (deform_conv2d, [IMAGE, torch.zeros(1, 18, 4, 4), torch.rand(8, 2, 3, 3)], 4 * 4 * 8 * 2 * 9),
    "matrix and vector": (torch.matmul, [TOKENS[0], TOKENS[0, 0]], 5 * 8),
}


@pytest.mark.parametrize("name", CASES)
def test_multiply_adds_of_layers_that_torch_may_fuse(name):
    layer, inputs, expected = CASES[name]
    with torch.no_grad(), counting_operations() as found:
        layer(*inputs)
    assert sum(found.multiply_adds.values()) == expected
    assert not found.not_counted
    assert torch.backends.mha.get_fastpath_enabled()


def test_only_heavy_operators_without_a_formula_are_named():
    with counting_operations() as found:
        torch.fft.rfft2(F.interpolate(IMAGE, scale_factor=2, mode="bilinear").relu().softmax(1))
        F.grid_sample(F.normalize(IMAGE), torch.zeros(1, 2, 2, 2), align_corners=True)
        torch._int_mm(torch.ones(32, 8, dtype=torch.int8), torch.ones(8, 8, dtype=torch.int8))
    assert found.not_counted == ["aten._fft_r2c", "aten._int_mm", "aten.grid_sampler_2d"]
    assert not found.multiply_adds


def test_views_and_work_in_place_take_no_memory_and_freed_tensors_give_theirs_back():
    older = torch.zeros(1000)
    with LiveTensors() as live:
        older.view(10, 100).add_(1)
        assert live.peak == 0
        corner = (older + 1)[:1]  # holds all of its 4,000 bytes
        for _ in range(3):
            older.double()
        assert live.peak == 4000 + 8000
        del corner
        older.repeat(3)
    assert live.peak == 12000
    assert bytes_of([older, older[:5]]) == 4000

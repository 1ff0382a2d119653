"""What the video networks are made of: sampling, flow and blocks."""

import math
from itertools import product

import pytest
import torch
from torch import nn
from torchvision.ops import deform_conv2d

from models.parts.video.blocks import Block, Recompute
from models.parts.video.deformable import deformable_attention, deformable_conv
from models.parts.video.flow import warp, warp_corners
from models.parts.video.spynet import SPyNet


def bilinear(plane, y, x):
    corners = product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1))
    inside = [(row, column) for row, column in corners if 0 <= row < len(plane) and 0 <= column < len(plane[0])]
    return sum(plane[row][column] * (1 - abs(y - row)) * (1 - abs(x - column)) for row, column in inside)


def attention_by_loops(queries, keys, values, offsets, window, heads):
    """For a batch of one."""
    _, channels, height, width = queries.shape
    stacks, moves, groups = torch.cat([keys, values], dim=2)[0].tolist(), offsets[0].tolist(), offsets.shape[2]

    def sample(source, tap, channel, y, x):
        down, across = (plane[y][x] for plane in moves[source][channel * groups // (2 * channels)][tap])
        row, column = (place - window[0] // 2 for place in divmod(tap, window[1]))
        return bilinear(stacks[source][channel], y + row + down, x + column + across)

    output, places = torch.empty_like(queries), list(product(range(len(stacks)), range(math.prod(window))))
    for y, x, run in product(range(height), range(width), torch.arange(channels).view(heads, -1).tolist()):
        found_keys, found_values = (
            queries.new_tensor([[sample(*place, start + channel, y, x) for channel in run] for place in places])
            for start in (0, channels)
        )
        output[0, run, y, x] = (found_keys @ queries[0, run, y, x] / len(run) ** 0.5).softmax(0) @ found_values
    return output


def attention_inputs(channels, groups, window, size):
    shapes = (channels,), (2, channels), (2, channels), (2, groups, math.prod(window), 2)
    return [torch.randn(1, *shape, *size, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("groups", "heads", "window"), [(4, 3, (3, 3)), (3, 2, (1, 3)), (1, 1, (4, 2))])
def test_deformable_attention_equals_a_loop_over_its_samples(groups, heads, window):
    inputs = attention_inputs(6, groups, window, (3, 4))
    with torch.no_grad():
        expected = attention_by_loops(*inputs, window, heads)
        torch.testing.assert_close(deformable_attention(*inputs, window, heads), expected, atol=1e-12, rtol=0)


def test_deformable_attention_has_the_true_gradient():
    inputs = attention_inputs(4, 2, (1, 2), (1, 2))
    assert torch.autograd.gradcheck(lambda *tensors: deformable_attention(*tensors, (1, 2), heads=2), inputs)


@pytest.mark.parametrize(("neighbours", "groups"), [(1, 2), (2, 3)])
def test_deformable_conv_and_its_gradients_are_torchvisions(neighbours, groups):
    shapes = (2, 6 * neighbours, 4, 5), (2, groups, 9, 2, 4, 5), (2, groups, 9, 4, 5), (6, 6, 3, 3), (6,)
    x, offsets, gains, weight, bias = inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    ours = deformable_conv(*inputs)
    theirs = deform_conv2d(x, offsets.flatten(1, 3), weight, bias, padding=1, mask=gains.flatten(1, 2))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (ours, theirs)))


def test_the_four_corners_are_whole_pixels():
    image = torch.arange(1.0, 13).view(1, 1, 3, 4)
    corners = warp_corners(image, torch.tensor([0.5, -0.25]).view(1, 2, 1, 1).expand(1, 2, 3, 4))
    assert corners[0, :, 1, 1].tolist() == [2, 6, 3, 7]
    assert corners[0, :, 0, 3].tolist() == [0, 4, 0, 0]


def test_half_precision_features_are_sampled_at_exact_positions():
    row = torch.rand(1, 1, 1, 1000).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        moved = warp(row, torch.tensor([1.0, 0]).view(1, 2, 1, 1).expand(1, 2, 1, 1000))
    torch.testing.assert_close(moved[..., :-1], row[..., 1:], atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("size", [(8, 8), (32, 16), (8, 40)])
def test_spynet_takes_small_frames_and_scales_the_flow_to_them(size):
    spynet = SPyNet().requires_grad_(False)
    for parameter in spynet.parameters():
        parameter.zero_()
    spynet.basic_module[0].basic_module[-1].bias.copy_(torch.tensor([1.0, 2.0]))  # in pixels of a 32nd of the size
    with torch.autocast("cpu", torch.bfloat16):
        flows = spynet(torch.rand(1, 2, *size, 3), resolutions=2)
    expected = torch.tensor([size[1] / math.ceil(size[1] / 32), 2 * size[0]])
    torch.testing.assert_close(flows[0], expected.expand(1, 1, *size, 2))
    torch.testing.assert_close(flows[1], expected.expand(1, 1, size[0] // 2, size[1] // 2, 2) / 2)


def test_each_branch_is_dropped_by_sample_and_only_in_training():
    branches = nn.Linear(1, 1), nn.Linear(1, 1)
    for branch, value in zip(branches, (1.0, 10.0)):
        nn.init.constant_(branch.bias, value)
    block, clips = Block(1, *branches, 0.2, Recompute(False, False)), torch.zeros(4000, 2, 1, 1, 1)
    first, second = block(clips).flatten(1).T
    assert torch.equal(first, second)
    sums, counts = first.unique(return_counts=True)
    assert sums.tolist() == [0, 1.25, 12.5, 13.75]
    assert (counts / 4000).tolist() == pytest.approx([0.04, 0.16, 0.16, 0.64], abs=0.03)
    assert block.eval()(clips).unique().tolist() == [11]

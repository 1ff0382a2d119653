"""The anchors, the losses and the network of grounding, against calculations by hand."""

import math

import pytest
import torch

from kairkit.core.errors import InputError
from models.loss_grounding import GroundingLossOptions, grounding_losses
from models.model_grounding import GROUNDERS
from models.parts.anchors import anchor_shapes, decode, encode, from_pixels, iou, level_anchors, to_pixels
from models.select_network import build_network

SLIM = {"net_type": "zsgnet", "backbone": {"name": "resnet18", "width": 4}, "nc": 4, "nb": 1, "n_words": 5}
SLIM |= {"emb_dim": 4, "lstm_dim": 3}
WORDS, LENGTHS = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])


def slim(**changes):
    torch.manual_seed(0)
    return build_network(SLIM | changes, GROUNDERS).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("side", "levels", "sides"), [(300, [3, 8], [38, 19, 10, 5, 3, 1]), (600, [4, 7], [38, 19, 10, 5])]
)
def test_the_papers_levels(side, levels, sides):
    offsets, scores, anchors = slim(levels=levels)(torch.rand(2, 3, side, side), WORDS, LENGTHS)
    count = 9 * sum(cells**2 for cells in sides)
    assert (offsets.shape, scores.shape, anchors.shape) == ((2, count, 4), (2, count), (1, count, 4))
    assert side != 300 or count == 17_460
    assert scores.mean() == pytest.approx(-4, abs=0.2)


def test_anchors_go_by_row_column_ratio_and_scale():
    expected = []
    for row in range(2):
        for column in range(3):
            y, x = -1 + (2 * row + 1) / 2, -1 + (2 * column + 1) / 3
            for ratio, scale in [(0.5, 4), (0.5, 5), (2, 4), (2, 5)]:
                h, w = 2 / 2 * scale * math.sqrt(ratio), 2 / 3 * scale / math.sqrt(ratio)
                expected.append([y - h / 2, x - w / 2, y + h / 2, x + w / 2])
    torch.testing.assert_close(level_anchors(2, 3, anchor_shapes([0.5, 2], [4, 5])), torch.tensor(expected))


def test_the_heads_outputs_are_in_the_anchors_order():
    class Oracle(torch.nn.Module):
        """Gives each anchor its cell's centre, which the last two channels hold, and its own number."""

        def forward(self, x):
            return torch.cat([part for k in range(9) for part in (x[:, -2:], x[:, -2:], 0 * x[:, :1] + k)], dim=1)

    network = slim()
    network.head = Oracle()
    offsets, scores, (anchors,) = network(torch.rand(2, 3, 40, 72), WORDS, LENGTHS)
    torch.testing.assert_close(offsets[0, :, :2], (anchors[:, :2] + anchors[:, 2:]) / 2)
    assert scores[1].tolist() == list(range(9)) * (len(anchors) // 9)


def test_a_box_returns_from_its_offsets_on_a_wide_image():
    pixels, size = torch.tensor([[50.0, 10, 200, 40]]), torch.tensor([[100, 400]])
    box, anchors = from_pixels(pixels, size), level_anchors(2, 3, anchor_shapes([0.5, 2], [1]))
    torch.testing.assert_close(box, torch.tensor([[-0.8, -0.75, -0.2, 0]]))
    torch.testing.assert_close(to_pixels(decode(encode(box, anchors), anchors), size), pixels.expand(12, 4))
    assert iou(torch.tensor([0.0, 0, 2, 2]), torch.tensor([[1.0, 1, 3, 3], [5, 5, 6, 6]])).tolist() == pytest.approx(
        [1 / 7, 0]
    )


ANCHORS = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 0.8], [-1, -1, 0, 0]])
BOXES = torch.tensor([[0, 0, 1, 1], [-1, -1, -0.5, -0.5]])  # matched by two anchors, and by none above the threshold
SCORES = [[1.0, -1.0, 0.5], [0.0, -2.0, 2.0]]


def losses(scores, **options):
    return grounding_losses(torch.zeros(2, 3, 4), scores, ANCHORS, BOXES, GroundingLossOptions(**options))


def test_the_losses_by_hand():
    scores = torch.tensor(SCORES, dtype=torch.float64, requires_grad=True)
    found, cost, gradient = losses(scores, lamb_reg=3), 0, []
    for score, positive in zip(SCORES[0] + SCORES[1], [1, 1, 0, 0, 0, 1]):
        p = 1 / (1 + math.exp(-score))
        weight = 0.75 * (1 - p) ** 2 if positive else 0.25 * p**2
        cost -= weight * math.log(p if positive else 1 - p) / 3
        gradient.append(weight * (p - positive) / 3)  # the weight carries none
    found["score_loss"].backward()
    assert found["score_loss"].item() == pytest.approx(cost)
    assert scores.grad.flatten().tolist() == pytest.approx(gradient)
    first, second = (0.125**2 + math.log(1.25) ** 2) / 2 / 2, 0.25**2 + math.log(0.5) ** 2
    assert found["box_loss"].item() == pytest.approx(3 * (first + second) / 2)


def test_the_other_score_losses_by_hand():
    plain = sum(math.log1p(math.exp(-sign * s)) for s, sign in zip(SCORES[0] + SCORES[1], [1, -1, -1, -1, -1, 1])) / 2
    softmax = sum(math.log(sum(map(math.exp, row))) - row[best] for row, best in zip(SCORES, [0, 2])) / 2
    assert losses(torch.tensor(SCORES), use_multi=False, use_focal=False)["score_loss"] == pytest.approx(plain)
    assert losses(torch.tensor(SCORES), use_multi=False, use_softmax=True)["score_loss"] == pytest.approx(softmax)
    with pytest.raises(InputError, match=r"use_softmax.*use_multi"):
        GroundingLossOptions.read({"use_softmax": True})


def test_padding_changes_no_phrase_and_each_direction_reads_all_of_it():
    network = slim()
    phrase = network.read(WORDS, LENGTHS)[1]
    torch.testing.assert_close(network.read(WORDS[1:, :2], LENGTHS[1:])[0], phrase)
    for other in ([1, 5], [4, 1]):
        assert (network.read(torch.tensor([other]), LENGTHS[1:])[0] != phrase).all()


def test_the_phrase_may_scale_the_images_channels():
    network, seen = slim(modulate=True, levels=[5, 5]), []
    network.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, :4]))
    images = torch.rand(2, 3, 64, 64)
    network(images, WORDS, LENGTHS)
    gains = network.read(WORDS, LENGTHS) @ network.gains.weight.flatten(1).T + 1
    (level,) = network.pyramid(network.backbone.stages(images))
    torch.testing.assert_close(seen[0], level * gains[:, :, None, None])
    assert not any(key.startswith("gains") for key in slim().state_dict())


@pytest.mark.parametrize("modulate", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_lang": False}, {"use_img": False}, {"do_norm": True}])
def test_a_blind_network_ignores_just_that_input(options, modulate):
    network, images = slim(**options, modulate=modulate), torch.rand(2, 3, 32, 32)
    scores = network(images, WORDS, LENGTHS)[1]
    assert torch.equal(network(images, WORDS.flip(0), LENGTHS.flip(0))[1], scores) == ("use_lang" in options)
    assert torch.equal(network(1 - images, WORDS, LENGTHS)[1], scores) == ("use_img" in options)


@pytest.mark.parametrize("scales", ["[1, 2**(1/3), 2**(2/3)]", [1, "2**(1/3)", "4**(1/3)"], " 1, 2**(1/3), 2**(1-1/3)"])
def test_anchors_may_be_written_as_arithmetic(scales):
    torch.testing.assert_close(slim(ratios="[1/2, +1, -(-2)]", scales=scales).shapes, slim().shapes)


@pytest.mark.parametrize(
    "scales",
    [
        "[len('ab')]",
        "[9**9**9**9]",
        "[1/0]",
        "[1]*9",
        "[[1]]",
        "[True]",
        "[(-8)**0.5]",
        "[1e999]",
        "[0]",
        "[]",
        "[1,",
        [1] * 17,
        "-" * 100_000 + "1",
    ],
    ids=lambda scales: str(scales)[:20],
)
def test_anything_else_is_refused(scales):
    with pytest.raises(InputError, match=r"netG\.scales"):
        slim(scales=scales)

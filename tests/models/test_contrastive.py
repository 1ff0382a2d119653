"""The mathematics of contrastive learning, against calculations by hand."""

import math
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kairkit.core.errors import InputError
from kairkit.metrics import neighbours
from kairkit.metrics.neighbours import knn_accuracy
from kairkit.optim.files import set_optimizer_state
from kairkit.optim.optimizers import build_optimizer
from models.loss_contrastive import info_nce, nt_xent
from models.model_moco import Queue


@pytest.mark.parametrize("views", [2, 3])
def test_nt_xent_equals_a_loop_over_pairs(views):
    z = (torch.randn(5, 1, 4) + torch.randn(5, views, 4)).requires_grad_()
    terms, wins = [], []
    for image in range(5):
        for anchor, positive in permutations(z[image], 2):
            others = [view for other in range(5) if other != image for view in z[other]]
            scores = torch.stack([F.cosine_similarity(anchor, view, 0) / 0.3 for view in (positive, *others)])
            terms.append(-(scores[0].exp() / scores.exp().sum()).log())
            wins.append(100.0 * (scores.argmax() == 0))
    expected, (loss, top1) = torch.stack(terms).mean(), nt_xent(z, 0.3)
    torch.testing.assert_close((loss, top1), (expected, torch.stack(wins).mean()))
    torch.testing.assert_close(torch.autograd.grad(loss, z), torch.autograd.grad(expected, z))


def test_nt_xent_of_collapsed_embeddings_is_chance_and_in_float32():
    loss, top1 = nt_xent(torch.ones(8, 2, 4, dtype=torch.bfloat16), 0.5)
    assert (loss.dtype, loss.item(), top1.item()) == (torch.float32, pytest.approx(math.log(15)), 0)


def test_info_nce_by_hand():
    queries, keys = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.6, 0.8], [0.8, 0.6]])
    loss, top1 = info_nce(queries, keys, torch.tensor([[0.0, 1], [-1, 0]]), 0.5)
    first, second = (math.log(1 + math.exp(a - 1.2) + math.exp(b - 1.2)) for a, b in ((0, -2), (2, 0)))
    assert (loss.item(), top1.item()) == (pytest.approx((first + second) / 2), 50)


def test_the_queue_replaces_its_oldest_keys_and_wraps():
    queue = Queue(5, 1)
    assert queue.keys.abs().eq(1).all()
    for keys, held, pointer in [
        (range(10, 13), [10, 11, 12], 3),
        (range(13, 16), [15, 11, 12, 13, 14], 1),
        (range(16, 23), [20, 21, 22, 18, 19], 3),  # more than it holds
    ]:
        queue.push(torch.tensor(keys).float()[:, None])
        assert (queue.keys[: len(held), 0].tolist(), queue.pointer) == (held, pointer)


def test_lars_scales_and_decays_weights_but_not_biases():
    layer = nn.Linear(3, 2)
    optimizer = build_optimizer([layer], {"G_optimizer_type": "lars", "G_optimizer_wd": 0.1}, "G")
    weight, bias, weight_velocity, bias_velocity = layer.weight.detach(), layer.bias.detach(), 0, 0
    for rate in (200.0, 50.0):
        optimizer.param_groups[0]["lr"] = rate
        layer.weight.grad, layer.bias.grad = torch.randn(2, 3), torch.randn(2)
        update = layer.weight.grad + 0.1 * weight
        weight_velocity = 0.9 * weight_velocity + rate * 0.001 * weight.norm() / update.norm() * update
        bias_velocity = 0.9 * bias_velocity + rate * layer.bias.grad
        weight, bias = weight - weight_velocity, bias - bias_velocity
        optimizer.step()
        torch.testing.assert_close((layer.weight, layer.bias), (weight, bias))


def test_lars_moves_a_weight_of_zero_and_refuses_the_state_of_sgd():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(layer.weight)
    lars, sgd = (build_optimizer([layer], {"G_optimizer_type": k, "G_optimizer_lr": 2}, "G") for k in ("lars", "sgd"))
    layer.weight.grad = torch.ones(2, 2)
    lars.step()
    assert layer.weight.eq(-2).all()
    with pytest.raises(InputError, match="another kind"):
        set_optimizer_state(lars, sgd.state_dict(), "file", keep_settings=True)


def test_nearest_neighbours_equal_a_loop(monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERIES_AT_ONCE", 16)
    labels = torch.arange(50) % 3
    features, correct = torch.randn(50, 6) + F.one_hot(labels, 6), 0
    for index, feature in enumerate(features):
        others = [(F.cosine_similarity(feature, features[j], 0).item(), labels[j]) for j in range(50) if j != index]
        votes = torch.zeros(3)
        for cosine, label in sorted(others)[-7:]:
            votes[label] += math.exp(cosine / 0.2)
        correct += int(votes.argmax() == labels[index])
    assert 20 < correct < 45
    assert knn_accuracy(features, labels, 7, 0.2) == 2 * correct


def test_nearest_neighbours_never_include_the_image_itself():
    assert knn_accuracy(torch.eye(4), torch.arange(4), 20, 0.1) == 0
    assert math.isnan(knn_accuracy(torch.ones(1, 4), torch.tensor([0]), 20, 0.1))
    assert math.isnan(knn_accuracy(torch.full((3, 4), torch.nan), torch.tensor([0, 0, 1]), 20, 0.1))

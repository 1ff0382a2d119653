"""LARS and Muon step many tensors in few operations, and give what a loop over the tensors would."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kairkit.optim import batched
from kairkit.optim.lars import LARS
from kairkit.optim.muon import Muon, orthogonalize
from kairkit.optim.optimizers import build_optimizer
from models.network_classifier import Classifier
from tests.support.pretend_gpu import pretend_gpu

SHAPES = [(16, 8, 3, 3), (4,), (40, 16, 1, 1), (16, 8, 3, 3), (3, 20), (40, 16, 1, 1), (16, 16), (16, 8, 3, 3), (0, 2)]


class Operations(TorchDispatchMode):
    """Views count too. Matrix products are left out of the result, as they would take seconds."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        if func.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
            return kwargs["out"] if "out" in kwargs else torch.zeros(*args[-2].shape[:2], args[-1].shape[2])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("kind", "most"), [("lars", 212), ("muon", 549)])
def test_a_step_of_resnet50_takes_few_operations(kind, most, device):
    network = Classifier("resnet50").to(memory_format=torch.channels_last)
    with pretend_gpu():
        optimizer = build_optimizer([network.to(device)], {"G_optimizer_type": kind, "G_optimizer_wd": 0.1}, "G")
        optimizer.found_inf = torch.zeros((), device=device)
        for weight in network.parameters():
            weight.grad = torch.ones_like(weight)
        for _ in range(2):  # the first also makes the state
            with Operations() as operations:
                optimizer.step()
    assert 0 < operations.count <= most


def weights_with_gradients(layout):
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    weights = [weight.contiguous(memory_format=layout) if weight.ndim == 4 else weight for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    weights[0].grad.zero_()
    return weights


@pytest.mark.parametrize("limit", [1, 2500, batched._BATCH])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("make", [lambda w: LARS(w, 0.1, 0.9, 0.01), lambda w: Muon(w, 0.1, 0.9, (0.9, 0.99), 0.01)])
def test_a_weight_steps_among_others_as_it_would_alone(monkeypatch, make, layout, limit):
    monkeypatch.setattr(batched, "_BATCH", limit)
    together, alone = weights_with_gradients(layout), weights_with_gradients(layout)
    for optimizer in (make(together), *(make([weight]) for weight in alone)):
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close(together, alone)


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (40, 16, 1, 1), (16, 16)])
def test_muons_step_is_the_orthogonalised_gradient(shape):
    weight = torch.zeros(shape)
    weight.grad = torch.randn(shape, generator=torch.manual_seed(0))
    Muon([weight], 1.0, 0.0, (0.9, 0.99), 0.0).step()
    matrix = weight.grad.flatten(1)
    torch.testing.assert_close(weight.flatten(1), -0.2 * max(matrix.shape) ** 0.5 * orthogonalize(matrix))

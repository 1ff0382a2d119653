import pytest
import torch

from kairkit.optim.soap import SOAP
from tests.support.pretend_gpu import pretend_gpu

RUN = {
    "train.G_optimizer_type": "soap",
    "train.G_optimizer_args": {"refresh": 3},
    "train.fast": True,
    "train.precision": "fp32",
}


@pytest.mark.parametrize("shape", [(), (32,), (2, 3000)])
def test_vectors_and_very_long_matrices_follow_adamw(shape):
    ours = torch.randn(shape, generator=torch.manual_seed(0)).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    optimizers = SOAP([ours], 0.01, (0.9, 0.99), 0.1, 0.3), torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), 0.3, 0.1)
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_correlated_inputs_slow_it_far_less_than_adam():
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2, 16).diag() @ torch.linalg.qr(torch.randn(16, 16)).Q
    truth, batches = torch.randn(4, 16), torch.randn(300, 64, 16) @ mixing

    def distance(kind):
        weight = torch.zeros(4, 16, requires_grad=True)
        optimizer = kind([weight], lr=0.05, betas=(0.9, 0.9), weight_decay=0)
        for inputs in batches:
            optimizer.zero_grad()
            (inputs @ (weight - truth).T).square().mean().backward()
            optimizer.step()
        return (weight - truth).norm()

    assert distance(SOAP) < 0.5 * distance(torch.optim.AdamW)


def test_zero_gradients_move_nothing():
    weight = torch.ones(4, 3, 3, 3, requires_grad=True)
    optimizer = SOAP([weight], 0.1, (0.9, 0.99), 0)
    for _ in range(3):
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
    assert weight.eq(1).all()


def test_a_run_resumes_exactly(project):
    project.train({**RUN, "task": "whole"}).ok()
    project.train({**RUN, "train.total_iter": 4}).ok()
    project.train(RUN).ok()
    project.assert_same_run(8)


def test_a_run_moves_to_a_gpu(project):
    project.train({**RUN, "train.total_iter": 4}).ok()
    with pretend_gpu():
        assert "Resuming from step 4" in project.train({**RUN, "gpu_ids": [0]}).ok().text


@pytest.mark.parametrize(("name", "value"), [("refresh", 0), ("refresh", 2.5), ("refresh", "often"), ("eps", 0)])
def test_a_bad_argument_is_refused(project, name, value):
    project.train({**RUN, "train.G_optimizer_args": {name: value}}).refused(f"{name} must be a positive")

import pytest
import torch

from kairkit.optim.muon import Muon, orthogonalize

MUON = {"train.G_optimizer_type": "muon", "netG.nc": 16, "train.fast": True, "train.precision": "fp32"}


@pytest.mark.parametrize("shape", [(16, 144), (40, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.manual_seed(0)), full_matrices=False)
    matrix = left @ torch.logspace(-3, -5, 16).diag() @ right
    core = left.T @ orthogonalize(matrix) @ right.T
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25
    assert (core - core.diag().diag()).abs().max() < 1e-3
    assert not orthogonalize(torch.zeros(shape)).any()


@pytest.mark.parametrize("shape", [(32,), (3, 32, 3, 3), (32, 1, 3, 3)])
def test_narrow_tensors_follow_adamw(shape):
    ours = torch.randn(shape, generator=torch.manual_seed(0)).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    optimizers = Muon([ours], 0.01, 0.95, (0.9, 0.99), 0.1), torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), 1e-8, 0.1)
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_convolution_follows_torchs_muon_on_the_flattened_weight():
    ours, theirs = torch.zeros(16, 8, 3, 3, requires_grad=True), torch.zeros(16, 72, requires_grad=True)
    reference = torch.optim.Muon([theirs], 0.01, 0.1, 0.95, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon([ours], 0.01, 0.95, (0.9, 0.99), 0.1)
    for seed in range(4):
        ours.grad = torch.randn(ours.shape, generator=torch.manual_seed(seed))
        theirs.grad = ours.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()  # theirs is rounded to bf16


def test_a_run_resumes_exactly_and_refuses_adams_state(project):
    project.train({**MUON, "task": "whole"}).ok()
    project.train({**MUON, "train.total_iter": 4}).ok()
    project.train({**MUON, "train.G_optimizer_type": "adam"}).refused("G_optimizer_type")
    project.train(MUON).ok()
    project.assert_same_run(8)

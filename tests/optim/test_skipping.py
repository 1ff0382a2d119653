"""Optimisers skip a step on the device, by the protocol of torch's GradScaler."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from kairkit.core.nested import map_tensors
from kairkit.optim.files import read_optimizer, write_optimizer
from kairkit.optim.lars import LARS
from kairkit.optim.optimizers import OPTIMIZERS, build_optimizer
from tests.support.pretend_gpu import pretend_gpu

KINDS = [kind for kind in OPTIMIZERS.entries if kind != "soap"]  # which the guard waits for
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def made(kind, device, layout=torch.contiguous_format, network=None, **settings):
    torch.manual_seed(0)
    if network is None:
        wide = [nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 24, 1), nn.Linear(24, 16)]
        network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *wide).to(memory_format=layout)
    settings = {"type": kind, "lr": 0.01, "wd": 0.1} | settings
    return build_optimizer([network.to(device)], {f"G_optimizer_{key}": value for key, value in settings.items()}, "G")


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def step(optimizer, seed, found_inf=0.0):
    """The gradients are contiguous, whatever the weights are."""
    generator = torch.Generator().manual_seed(seed)
    for weight in weights_of(optimizer):
        gradient = torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
        if found_inf:
            gradient.view(-1)[::2], gradient.view(-1)[1::2] = torch.nan, torch.inf
        weight.grad = gradient.to(weight.device, non_blocking=weight.is_cuda)
    if found_inf is None:
        return optimizer.step()
    optimizer.found_inf, optimizer.grad_scale = torch.full((), found_inf, device=weight.device), None
    optimizer.step()
    del optimizer.found_inf, optimizer.grad_scale


def held(optimizer):
    state = {"weights": weights_of(optimizer), "state": optimizer.state_dict()["state"]}
    return copy.deepcopy(map_tensors(state, lambda tensor: tensor.detach().cpu()))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def supports(optimizer):
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "device"), [*((kind, "cuda") for kind in KINDS), ("lars", "cpu"), ("muon", "cpu")])
def test_a_skipped_step_is_as_none_and_nobody_waits(kind, device, layout):
    with pretend_gpu() as gpu:
        ours, plain = made(kind, device, layout), made(kind, device, layout)
        assert supports(ours)
        for seed in range(3):  # the very first step is skipped too
            before, stalls = held(ours), (len(gpu.waits), len(gpu.blocking_copies))
            step(ours, seed, found_inf=1.0)
            assert (len(gpu.waits), len(gpu.blocking_copies)) == stalls
            assert_same(*((held(ours), before) if seed else (held(ours)["weights"], before["weights"])))
            step(ours, seed)
            step(plain, seed, found_inf=None)
            assert_same(held(ours), held(plain))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", [{}, {"nesterov": True, "wd_skip_norm_bias": True}, {"momentum": 0}])
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_from_the_cpu_to_a_gpu_and_back(tmp_path, kind, settings, layout):
    stays, path = made(kind, "cpu", **settings), tmp_path / "optimizer.pth"
    assert not stays.defaults.get("fused")
    step(stays, 0, found_inf=None)
    write_optimizer(path, stays)
    for seed, device in enumerate(["cuda", "cuda", "cpu"], 1):
        with pretend_gpu() if device == "cuda" else nullcontext():
            moved = made(kind, device, layout, **settings)
            for weight, value in zip(weights_of(moved), weights_of(stays)):
                weight.detach().copy_(value.detach())
            read_optimizer(path, moved)
            if device == "cuda":
                assert supports(moved)
                step(moved, seed, found_inf=1.0)
            step(moved, seed, found_inf=0.0 if device == "cuda" else None)
            write_optimizer(path, moved)
            found = held(moved)
        step(stays, seed, found_inf=None)
        torch.testing.assert_close(found["weights"], held(stays)["weights"])


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_a_task_may_load_an_old_unfused_state_itself(kind):
    old = made(kind, "cpu")
    step(old, 0, found_inf=None)
    saved = copy.deepcopy(old.state_dict())
    for state in saved["state"].values():  # as torch 1 wrote them
        state.update({"step": 1} if kind == "adam" else {"momentum_buffer": None})
    with pretend_gpu():
        ours, plain = made(kind, "cuda", torch.channels_last), made(kind, "cuda")
        for optimizer in (ours, plain):
            optimizer.load_state_dict(saved)
        step(ours, 1, found_inf=1.0)
        for optimizer in (ours, plain):
            step(optimizer, 1)
        torch.testing.assert_close(held(ours), held(plain))


def test_sgd_takes_in_a_weight_that_gets_its_first_gradient_late():
    with pretend_gpu():
        optimizer = made("sgd", "cuda")
        first = weights_of(optimizer)[0]
        first.grad = torch.ones_like(first)
        optimizer.step()
        step(optimizer, 0)
        assert all(weight.isfinite().all() for weight in weights_of(optimizer))


class Averaging(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class Clipping(LARS):
    def step(self, closure=None):
        return super().step(closure)


def gapped():
    return nn.ParameterList([torch.ones(4, 8, device="cuda")[:, ::2]])


@pytest.mark.parametrize(
    ("kind", "network", "arguments"),
    [
        ("sgd", None, {"dampening": 0.5}),
        ("adam", None, {"foreach": True}),
        ("adam", None, {"fused": False}),
        ("sgd", lambda: nn.Embedding(4, 4, sparse=True), {}),
        *((kind, lambda: nn.Linear(2, 2, dtype=torch.complex64), {}) for kind in ("adam", "lars")),
        *((kind, gapped, {}) for kind in ("adam", "lars")),
        ("torch.optim:RMSprop", None, {}),
        (f"{__name__}:Averaging", None, {}),
        (f"{__name__}:Averaging", None, {"fused": True}),
        (f"{__name__}:Clipping", None, {}),
    ],
)
def test_an_optimiser_that_cannot_skip_says_so_and_steps(kind, network, arguments):
    with pretend_gpu():
        optimizer = made(kind, "cuda", network=network and network(), args=arguments)
        assert not supports(optimizer)
        step(optimizer, 0, found_inf=None)


@pytest.mark.parametrize("kind", KINDS)
def test_apples_gpu_keeps_to_the_plain_kernels(kind):
    with pretend_gpu("mps"):
        optimizer = made(kind, "mps")
        assert not supports(optimizer)
        step(optimizer, 0, found_inf=None)


def test_fused_sgd_takes_a_sparse_gradient_that_no_layer_announced():
    found = []
    for arguments in ({"fused": True}, {}):
        optimizer = made("sgd", "cpu", network=nn.ParameterList([torch.ones(4, 2)]), wd=0, args=arguments)
        (table,) = weights_of(optimizer)
        nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
        optimizer.step()
        found.append(table)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["lars", "muon"])
def test_a_grad_scaler_may_leave_the_unscaling_to_the_optimiser(kind):
    ours, plain, scaler = made(kind, "cpu"), made(kind, "cpu"), torch.amp.GradScaler("cpu")
    scaler.scale(sum(weight.square().sum() for weight in weights_of(ours))).backward()
    sum(weight.square().sum() for weight in weights_of(plain)).backward()
    scaler.step(ours)
    plain.step()
    assert_same(held(ours), held(plain))

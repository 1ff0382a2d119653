"""Half precision, layouts and compilation on a CPU. test_networks.py has more for the restoration networks."""

import pytest
import torch
from torch import nn

from kairkit.engine.transfers import copied_ahead, read_numbers
from kairkit.engine.wrapper import Wrapper, to_channels_last
from kairkit.optim.ema import update_average
from models.loss_perceptual import PerceptualLoss
from tests.support.device_cases import CALIBRATING, NETWORKS, OTHERS, PACKED, total
from tests.support.harness import USER, assert_identical
from tests.support.pretend_gpu import pretend_gpu
from tests.support.recipes import write_formula_vgg
from tests.support.setups import BATCHNORM, GAN, tiny_model
from tests.support.tiny_networks import inputs_for, tiny_network

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, torch.float16) for name in NETWORKS if "vgg" not in name] + [(name, torch.bfloat16) for name in OTHERS],
)
def test_trains_in_half_precision(name, precision):
    network, inputs = NETWORKS[name]()
    to_channels_last(network)
    total(Wrapper(network, [CPU], precision, compile=False)(*inputs)).backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients) and any(map(torch.any, gradients))


def test_the_perceptual_loss_makes_no_tensor_on_another_device(tmp_path):
    loss = PerceptualLoss([2, 7], 1.0, use_range_norm=True, vgg_path=write_formula_vgg(tmp_path / "vgg.pth"))
    with pretend_gpu("mps"):
        assert loss.to("mps")(*torch.rand(2, 1, 3, 8, 8, device="mps")).is_mps


@pytest.mark.parametrize("fast", [False, True])
def test_vgg_follows_fast_and_its_loss_stays_in_float32(tmp_path, fast):
    train = {"fast": fast, "precision": "bf16", "gan_type": "gan", "D_lossfn_weight": 1, "F_lossfn_weight": 1}
    train |= {"F_feature_layer": [2, 7], "F_vgg_path": str(write_formula_vgg(tmp_path / "vgg.pth"))}
    with pretend_gpu():
        task, seen = tiny_model(train, model="gan", netD=GAN["netD"], gpu_ids=[0]), []
        layer, (x, y) = task.F_lossfn.vgg.features[2], torch.rand(2, 1, 3, 8, 8, device="cuda")
        layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        loss = task.F_lossfn(x.requires_grad_(), y)
        with task.evaluating():
            exact = task.F_lossfn(x, y)
        assert seen == [torch.bfloat16 if fast else torch.float32] * 2 + [torch.float32] * 2
        assert layer.weight.is_contiguous(memory_format=torch.channels_last) == fast
        assert loss.dtype == torch.float32 and loss.item() == pytest.approx(exact.item(), rel=0.02 * fast)
        assert torch.autograd.grad(loss, x)[0].any()


@pytest.mark.parametrize("name", [*(name for name in OTHERS if name not in PACKED + CALIBRATING), "swinir"])
def test_a_training_pass_compiles_without_a_graph_break(name):
    (network, inputs), results = NETWORKS[name](), []
    torch.compiler.reset()
    for forward in (network, torch.compile(network, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        results.append(forward(*inputs))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_a_run_compiles_once_and_gives_the_same_weights(project, monkeypatch, mode):
    graphs, modes, compile = [], [], torch.compile

    def counting_compile(function, mode):
        modes.append(mode)
        return compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counting_compile)
    project.train({**BATCHNORM, "task": "whole"}).ok()
    project.train({**BATCHNORM, "train.compile": mode}).ok()
    assert (len(graphs), modes) == (1, [None if mode is True else mode])
    assert_identical(project.load("8_G.pth"), project.load("8_G.pth", "whole"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (GAN, "ModelGAN"),
        ({"model": USER + "KairStyle"}, "KairStyle"),
        ({"train.accumulation_steps": 2}, "accumulation"),
    ],
)
def test_cuda_graphs_are_refused_by_name(project, changes, cause):
    project.train({**changes, "train.compile": "reduce-overhead"}, "--check").refused("train.compile", cause)


def test_numbers_are_read_exactly_whatever_their_types():
    numbers = [torch.tensor(0.1), torch.tensor(0.1, dtype=torch.float64), torch.tensor(0.1).bfloat16()]
    assert read_numbers(numbers) == [float(number) for number in numbers]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_copying_ahead_keeps_every_batch_and_stays_one_ahead(count):
    batches, drawn = [{"L": torch.rand(2, 1, 4, 4), "L_path": [f"{n}.png"]} for n in range(count)], []
    arrivals = [(batch, len(drawn)) for batch in copied_ahead((drawn.append(b) or b for b in batches), CPU)]
    assert_identical(arrivals, [(batch, min(number + 2, count)) for number, batch in enumerate(batches)])


def test_a_shared_weight_is_averaged_once():
    def tied(value):
        first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        second.weight = nn.init.constant_(first.weight, value)
        return nn.Sequential(first, second, first)

    update_average(average := tied(0), tied(1), decay=0.75)
    assert average[0].weight.item() == 0.25


def test_swinir_attends_alike_in_training_and_in_testing():
    network = tiny_network("swinir", drop_path_rate=0)
    for parameter in network.parameters():  # at its initial weights, attention is nearly uniform
        nn.init.normal_(parameter, std=0.5)
    inputs = inputs_for(network)
    torch.testing.assert_close(network.train()(*inputs), network.eval()(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("channels", "moves"), [(4, False), (16, True)])
def test_channels_last_spares_a_network_that_would_crash_in_it(channels, moves):
    network = nn.Sequential(nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 8, 1, stride=2))
    to_channels_last(network)
    assert network[0].weight.is_contiguous(memory_format=torch.channels_last) == moves


@pytest.mark.parametrize("size", [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_bf16_gradients_hold_no_stale_memory_on_the_smallest_maps(size):
    for _ in range(5):
        layer, x = torch.nn.Conv2d(32, 4, 3, 2, 1), torch.rand(2, 32, *size)
        (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
        stale = [torch.full((length,), torch.nan, dtype=torch.bfloat16) for length in (64, 512, 4096, 30_000) * 20]
        del stale
        (found,) = torch.autograd.grad(Wrapper(layer, [CPU], torch.bfloat16, compile=False)(x).sum(), layer.weight)
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("vectors", "width", "moves"), [("AVX2", 64, False), ("AVX2", 32, True), ("AVX512", 64, True)])
def test_fast_leaves_a_wide_network_in_the_layout_that_avx2_prefers(monkeypatch, vectors, width, moves):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    weight = tiny_model({"fast": True}, netG={"nc": width}).netG.module.model[-1].weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == moves

"""No built-in task, network or loss makes the host wait for the GPU in a training step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from kairkit.engine.stepper import Stepper
from models import select_loss
from models.backbones.quantization import Rounding, quantize
from models.model_clips import ModelClips
from models.network_clips import Recurrent
from models.network_swinir import SwinIR
from models.parts import clip_features
from models.parts.sequences import pack
from tests.support import pretend_gpu as pretence
from tests.support.device_cases import LOSSES, NETWORKS, PACKED, moved, total
from tests.support.harness import assert_identical
from tests.support.pretend_gpu import pretend_gpu
from tests.support.tasks import tiny_task

GPU = {"gpu_ids": [0], "train.checkpoint_test": 0}
RESNET = {"name": "resnet18", "width": 4, "widths": None, "strides": None}
LISTED = [{"type": name, "sharpen": name == "l1"} for name in select_loss.LOSSES.entries if name != "perceptual"]
UNEVEN = {"datasets.train.frame_step": 2, "datasets.train.segments": 64, "datasets.train.flip": True}


def quantized(scales):
    backbone = RESNET | {"variant": "quant", "scales": scales, "calibration_batches": 2}
    return {"netG": {"net_type": "classifier", "backbone": backbone}}


SETUPS = {
    "usrnet": ("plain4", {}),
    "usrnet in parts": ("plain4", {"train.accumulation_steps": 2, "datasets.train.dataloader_batch_size": 2}),
    **{loss: ("plain", {"train.G_lossfn_type": loss}) for loss in ("ssim", "charbonnier", "l2sum")},
    "a list of losses": ("plain", {"n_channels": 3, "netG.in_nc": 3, "netG.out_nc": 3, "train.G_losses": LISTED}),
    "label smoothing": ("classify", {"train.label_smoothing": 0.1}),
    "linear": ("classify", {"netG": {"backbone": RESNET | {"frozen": True}, "standardize": True}}),
    **{f"8 bits by {scales}": ("classify", quantized(scales)) for scales in ("channel", "tensor")},
    "simclr": ("simclr", {"train.G_optimizer_type": "lars"}),
    "burst": ("burst", {"netG.projector": [4], "train.contrastive_weight": 1, "train.img_loss_type": "simclr"}),
    "grounding": ("grounding", {"netG.modulate": True, "netG.do_norm": True}),
    "grounding by softmax": ("grounding", {"train.use_softmax": True, "train.use_multi": False}),
}


def stalls(gpu):
    """All but the engine's own reading of the log."""
    return [name for name in gpu.waits + gpu.blocking_copies if name != "transfers.read_numbers"]


def stalls_in_training(project, changes, monkeypatch):
    """Those of every step after the first, in which the optimiser and the cache's key are made."""
    run, found = Stepper.run, []

    def counted(stepper, *arguments):
        gpu.waits.clear()
        gpu.blocking_copies.clear()
        run(stepper, *arguments)
        found.append(stalls(gpu))

    with monkeypatch.context() as patch, pretend_gpu() as gpu:
        patch.setattr(Stepper, "run", counted)
        project.train(changes | GPU).ok()
    assert len(found) == 4
    return [name for step in found[1:] for name in step]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_task_does_not_stall(tmp_path, monkeypatch, setup):
    name, options = SETUPS[setup]
    project, changes, _ = tiny_task(name, tmp_path)
    assert not stalls_in_training(project, changes | options, monkeypatch)


@pytest.mark.parametrize("head", [{"netG.net_type": "cnn"}, {}, {"netG.cell": "lstm", "netG.bidirectional": True}])
def test_clips_do_not_stall_and_end_alike_whatever_the_cache_holds(tmp_path, monkeypatch, head):
    project, changes, _ = tiny_task("clips", tmp_path)
    read, classify, decoded, lengths = clip_features.read_frames, ModelClips.classify, [], set()
    monkeypatch.setattr(clip_features, "read_frames", lambda *clip: decoded.append(clip) or read(*clip))
    monkeypatch.setattr(ModelClips, "classify", lambda m, clips: lengths.update(map(len, clips)) or classify(m, clips))
    monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / "cache"))
    counts = {}
    for cache, gigabytes in {"off": "0", "late": "1", "empty": "1", "full": "1"}.items():
        with monkeypatch.context() as patch:
            patch.setenv("KAIRKIT_CACHE_GB", gigabytes)
            patch.setattr(clip_features, "_arriving", {})
            if cache == "late":  # the GPU is so far behind that no copy reaches the cache
                patch.setattr(pretence._Event, "query", lambda event: False)
            assert not stalls_in_training(project, changes | UNEVEN | head | {"task": cache}, monkeypatch)
        assert_identical(project.load("4_G.pth", cache), project.load("4_G.pth", "off"))
        counts[cache] = len(decoded)
        decoded.clear()
    assert counts["off"] > counts["late"] == counts["empty"] > counts["full"]
    assert len(lengths) > 1


class LongerCountsMore(Recurrent):
    def forward(self, features, lengths):
        return super().forward(features, lengths) * lengths[:, None]


class Weighted(ModelClips):
    def classify(self, clips):
        assert all(clip.is_cpu for clip in clips)
        return super().classify(clips) * self.batch["length"][:, None]


@pytest.mark.parametrize("own", [{"model": f"{__name__}:Weighted"}, {"netG.net_type": f"{__name__}:LongerCountsMore"}])
def test_a_users_clip_task_and_head_find_the_lengths_on_the_device(tmp_path, own):
    project, changes, _ = tiny_task("clips", tmp_path)
    with pretend_gpu():
        project.train(changes | GPU | own).ok()


def _swinir_with_drop_path():
    network = SwinIR(upscale=1, img_size=8, window_size=4, embed_dim=4, depths=[2], num_heads=[2], drop_path_rate=0.5)
    return network, [torch.rand(2, 3, 10, 12)]


@pytest.mark.parametrize("name", [*NETWORKS, "drop path"])
def test_a_network_does_not_stall(name):
    network, inputs = NETWORKS.get(name, _swinir_with_drop_path)()
    with pretend_gpu() as gpu:
        network.to("cuda")
        inputs = [*moved(inputs[:-1], "cuda"), inputs[-1]] if name in PACKED else moved(inputs, "cuda")
        gpu.blocking_copies.clear()
        total(network(*inputs))
    assert not stalls(gpu)


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "grounding"])  # which copies its anchors
def test_a_loss_does_not_stall(name):
    with pretend_gpu() as gpu:
        LOSSES[name](torch.rand(2, 3, 4, 4, device="cuda", requires_grad=True))
    assert not stalls(gpu)


def test_sequences_are_packed_as_by_torch():
    padded, lengths = torch.rand(5, 4, 2), torch.tensor([2, 4, 1, 4, 2])
    expected = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
    assert all(map(torch.equal, pack(padded, lengths), expected))


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_gpu_keeps_the_scales_of_the_first_batches_as_a_cpu_does(per_channel):
    layer = nn.Conv2d(2, 3, 3)
    quantize(layer, Rounding(per_channel, calibration_batches=2))
    twin, x = copy.deepcopy(layer), torch.rand(1, 2, 5, 5)

    def train(layer, x):
        for growth in (1, 3, 9, torch.inf):
            layer.weight.data *= 3
            layer(x * growth)
        return moved(dict(layer.state_dict()), "cpu")

    with pretend_gpu():
        found = train(twin.to("cuda"), x.to("cuda"))
    assert_identical(found, train(layer, x))
    assert found["rounder.batches_seen"] == 2

"""Each kind of weights file gives the result of a clean one, or a message that says what to change."""

import argparse
import copy
import logging
import os
import pathlib
import zipfile
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from kairkit.core.errors import InputError
from kairkit.weights.files import load_backbone, load_weights, read_weights, save_weights
from kairkit.weights.folding import fold_batchnorm
from kairkit.weights.tensorfile import load_tensors
from tests.support.tiny_networks import inputs_for, tiny_network


class Stack(nn.Module):
    def __init__(self, depth=6, outputs=1, norm=False):
        super().__init__()
        layers = [nn.Conv2d(1, 4, 3), nn.ReLU()]
        for _ in range(depth - 2):
            layers += [nn.Conv2d(4, 4, 1), *[nn.BatchNorm2d(4, eps=1e-4)] * norm, nn.LeakyReLU(0.5)]
        self.model = nn.Sequential(*layers, nn.Conv2d(4, outputs, 1))
        self(torch.rand(2, 1, 6, 6))  # moves the running statistics
        self.eval()

    def forward(self, x):
        return self.model(x)


class Masked(nn.Linear):
    derived_buffers = ("attn_mask",)

    def __init__(self, size):
        super().__init__(2, 2)
        self.register_buffer("attn_mask", torch.ones(size) if size else None)


class Config(dict):
    pass


class Trap:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def saved(tmp_path):
    def save(content, name="weights.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same_weights(network, source):
    torch.testing.assert_close(network.state_dict(), source.state_dict(), atol=0, rtol=0)


def assert_same_output(network, source):
    x = torch.rand(1, 1, 6, 6)
    torch.testing.assert_close(network(x), source(x))


def other_state():
    return Stack(norm=True).state_dict()


LAYOUTS = {
    "bare": lambda state: state,
    "params": lambda state: {"params_ema": other_state(), "params": state},
    "only_ema": lambda state: {"params_ema": state},
    "ddp": lambda state: {"model_state_dict": prefixed("module.", state), "weight_scale": {"a.b": torch.ones(1)}},
    "compiled": lambda state: {"encoder": prefixed("_orig_mod.module.", state), "loss": torch.tensor(1.0)},
    "unknown_wrapper": lambda state: {"netG": {"weights": state}, "step": 3},
    "with_scores": lambda state: {**state, "top1": torch.tensor(70.0), "arch": "stack"},
    "lightning": lambda state: {"state_dict": {**prefixed("net.", state), "loss.weight": torch.ones(1)}},
    "profiled": lambda state: {"total_ops": torch.zeros(1), "model.0.total_params": torch.zeros(1), **state},
    "training_script": lambda state: {
        "state_dict": state,
        "optimizer": torch.optim.Adam(Stack().parameters()).state_dict(),
        "args": argparse.Namespace(out=pathlib.Path("runs"), kind=int),
        "best": np.float64(31.2),
        "history": defaultdict(list, psnr=[np.arange(3)]),
        "config": Config(depth=Config(a=1, b=2)),
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_load_like_a_clean_file(saved, layout, zipped):
    source, network = Stack(norm=True), Stack(norm=True)
    load_weights(network, saved(LAYOUTS[layout](source.state_dict()), _use_new_zipfile_serialization=zipped))
    assert_same_weights(network, source)


def test_content_decides_the_format(saved, tmp_path):
    source = Stack()
    save_file(source.state_dict(), tmp_path / "really_safetensors.ckpt")
    for path in (tmp_path / "really_safetensors.ckpt", saved(source.state_dict(), "a.safetensors"), saved(source)):
        load_weights(network := Stack(), path)
        assert_same_weights(network, source)


def test_a_file_saved_on_a_gpu_loads(saved, monkeypatch):
    source = Stack()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        path = saved(source.state_dict())
    assert b"cuda:3" in path.read_bytes()
    load_weights(network := Stack(), path)
    assert_same_weights(network, source)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_saved_weights_are_bare_described_and_repeatable(tmp_path, name):
    source, description = Stack(norm=True), {"classes": ["猫"], "netG": {"nb": 6}}
    save_weights(tmp_path / name, source, description)
    save_weights(tmp_path / f"again_{name}", copy.deepcopy(source).to(memory_format=torch.channels_last), description)
    assert (tmp_path / name).read_bytes() == (tmp_path / f"again_{name}").read_bytes()
    assert read_weights(tmp_path / name).description == description
    tensors = torch.load(tmp_path / name, weights_only=True) if name == "a.pth" else load_file(tmp_path / name)
    (network := Stack(norm=True)).load_state_dict(tensors)
    assert_same_weights(network, source)
    save_weights(tmp_path / name, source, None)
    assert read_weights(tmp_path / name).description is None


def test_unusual_modules_survive_a_round_trip(tmp_path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    def build(calls):
        layer = Counting(2, 2)
        layer.calls = calls
        layer.register_buffer("epoch", torch.tensor(calls))
        layer.register_buffer("lowest", torch.tensor(torch.inf))
        return nn.ModuleDict({"module": layer})

    save_weights(tmp_path / "a.pth", source := build(7))
    load_weights(network := build(0), tmp_path / "a.pth")
    assert_same_weights(network, source)


def test_nothing_in_a_file_is_run(saved, tmp_path):
    marker, source = tmp_path / "marker", Stack()
    for trap in (Trap(os.mkdir, str(marker)), Trap(exec, f"open({str(marker)!r}, 'w')")):
        with pytest.raises(InputError, match="Nothing was run"):
            read_weights(saved({"params": source.state_dict(), "extra": trap}))
    path = saved({"params": source.state_dict(), "extra": Trap(logging.FileHandler, str(marker))})
    assert read_weights(path).wrapper == "params"
    with pytest.raises(InputError, match=r"logging\.FileHandler"):
        load_tensors(path)
    assert not marker.exists()


def test_a_choice_between_networks_is_left_to_the_user(saved):
    sources = [Stack() for _ in range(25)]
    sets = saved({str(index): source.state_dict() for index, source in enumerate(sources)}, "ircnn.pth")
    both = saved(prefixed("G.", sources[0].state_dict()) | prefixed("ema.", sources[1].state_dict()))
    for path, message in [(sets, "25 sets.*train.G_param_key.*IRCNN"), (both, r"G\., ema\..*train.G_param_key")]:
        with pytest.raises(InputError, match=message):
            load_weights(Stack(), path)
    for path, choice, index in [
        (sets, {"param_key": "12"}, 12),
        (both, {"param_key": "ema"}, 1),
        (both, {"prefix": "G"}, 0),
    ]:
        load_weights(network := Stack(), path, **choice)
        assert_same_weights(network, sources[index])


def test_the_key_that_the_messages_name_chooses_the_set(project, saved):
    plain, averaged = (tiny_network("dncnn", act_mode="R").state_dict() for _ in range(2))

    def restore(content, *assignment):
        flags = ["--input", "test/0.png", "--output", "out", *[word for each in assignment for word in ("--set", each)]]
        outcome = project.command("main_test", "--model_path", saved(content), *flags)
        return outcome, (project.folder / "out/0.png").read_bytes()

    _, expected = restore(averaged)
    both = {"params": plain, "params_ema": averaged}
    outcome, result = restore(both)
    assert "set train.G_param_key to params_ema" in outcome.ok().text and result != expected
    restore(both, "train.G_param_key=params_emma")[0].refused("'params_emma'", "params, params_ema", "G_param_key")
    for content, key in [(both, "params_ema"), ({"0": plain, "1": averaged}, "1"), (averaged, "params_ema")]:
        outcome, result = restore(content, f"train.G_param_key={key}")
        assert outcome.ok() and result == expected


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_folded_and_plain_stacks_load_into_each_other(tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "train")
    merged = Stack(norm=True)
    fold_batchnorm(merged)
    for source, norm in [(merged, True), (merged, False), (Stack(), True)]:
        save_weights(tmp_path / name, source)
        load_weights(network := Stack(norm=norm), tmp_path / name)
        assert_same_output(network, source)
    assert caplog.text.count("by position") == 2
    assert caplog.text.count("were folded") == 2


@pytest.mark.parametrize("name", ["dncnn", "srmd", "msrresnet0", "rrdb", "imdn", "drunet"])
def test_folded_weights_load_into_the_network_without_batchnorm(saved, name):
    source, network = (tiny_network(name, act_mode=mode, nb=3, bias=True).eval() for mode in ("BL", "L"))
    fold_batchnorm(source)
    load_weights(network, saved(source.state_dict()))
    inputs = inputs_for(network)
    torch.testing.assert_close(network(*inputs), source(*inputs))


@pytest.mark.parametrize("modes", [("upconv", "convtranspose"), ("convtranspose", "upconv")])
def test_a_gap_that_no_batchnorm_left_is_another_network(saved, modes):
    source, network = (tiny_network("msrresnet0", scale=3, upsample_mode=mode) for mode in modes)
    assert [p.shape for p in source.parameters()] == [p.shape for p in network.parameters()]
    with pytest.raises(InputError, match="does not fit"):
        load_weights(network, saved(source.state_dict()))


def test_a_file_loads_whose_batchnorm_is_only_partly_folded(saved):
    source, network = (nn.Sequential(nn.BatchNorm2d(1), Stack(norm=True)).eval() for _ in range(2))
    fold_batchnorm(source)
    load_weights(network, saved(source.state_dict()))
    assert_same_output(network, source)


def test_spandrel_renames_real_esrgans_keys(saved):
    pytest.importorskip("spandrel")
    source, state = tiny_network("rrdbnet", scale=4, gc=32).eval(), {}
    names = {"RRDB_trunk": "body", "RDB": "rdb", "trunk_conv": "conv_body", "upconv": "conv_up", "HRconv": "conv_hr"}
    for key, tensor in source.state_dict().items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        state[key] = tensor
    path = saved({"params_ema": state})
    network = tiny_network("spandrel", checkpoint=str(path)).eval()
    assert network.state_dict().keys() != state.keys()
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    load_weights(network, path)
    inputs = inputs_for(source)
    torch.testing.assert_close(network(*inputs), source(*inputs))


def test_a_refused_file_changes_nothing(saved):
    network = Stack(norm=True)
    before = copy.deepcopy(network)
    broken = Stack().state_dict()
    broken["model.2.bias"][0] = torch.nan
    for content, message in [
        (broken, "NaN or infinite"),
        (Stack(outputs=3).state_dict(), r"weight is 3x4x1x1 in the file but 1x4x1x1 in the network.*non-strictly"),
        (Stack(depth=5, norm=True).state_dict(), "missing from the file"),
        (torch.optim.Adam(network.parameters()).state_dict(), "an optimiser file"),
        ({"epoch": 3}, "no network's weights"),
        (torch.ones(3), "no network's weights"),
    ]:
        with pytest.raises(InputError, match=rf"weights\.pth.*{message}"):
            load_weights(network, saved(content))
    assert_same_weights(network, before)
    with pytest.raises(InputError, match="file has BatchNorm layers and the network has none"):
        load_weights(Stack(), saved(network.state_dict()))


def test_non_strict_loading_goes_by_name_and_shape(saved, caplog):
    source, network = Stack(outputs=4), Stack(outputs=16)
    tail = network.model[-1].weight.clone()
    load_weights(network, saved(OrderedDict(reversed(source.state_dict().items()))), strict=False)
    assert_same_weights(network.model[:-1], source.model[:-1])
    assert torch.equal(network.model[-1].weight, tail)
    assert "model.10.weight is 4x4x1x1 in the file" in caplog.text
    with pytest.raises(InputError, match="no tensor that fits"):
        load_weights(network, saved(nn.Linear(2, 2).state_dict()), strict=False)


def test_renamed_layers_load_by_position_only_if_asked(saved):
    source, network = Stack(), Stack()
    path = saved({key.replace("model", "body"): value for key, value in source.state_dict().items()})
    with pytest.raises(InputError, match="only in the file"):
        load_weights(network, path)
    load_weights(network, path, strict=False)
    assert_same_weights(network, source)


@pytest.mark.parametrize(("theirs", "ours"), [(4, 9), (0, 9), (4, 0)])
def test_derived_buffers_keep_the_networks_value(saved, theirs, ours):
    source, network = nn.Sequential(Masked(theirs)), nn.Sequential(Masked(ours))
    load_weights(network, saved(source.state_dict()))
    assert torch.equal(network[0].weight, source[0].weight)
    assert network[0].attn_mask is None if not ours else len(network[0].attn_mask) == ours


@pytest.mark.parametrize(
    "prefix", ["", "module.encoder_q.", "module.resnet.", "encoder.", "backbone.", "module.backbone.encoder."]
)
def test_a_backbone_is_found_in_any_layout(saved, prefix):
    source = Stack(norm=True)
    state = prefixed("module.encoder_k.", other_state()) if "encoder_q" in prefix else {}
    state |= prefixed(prefix, {**source.state_dict(), "fc.0.weight": torch.ones(2, 2)})
    path = saved({"state_dict": state, "epoch": 200})
    load_backbone(backbone := Stack(norm=True), path)
    assert_same_weights(backbone, source)
    for depth in (5, 7):
        with pytest.raises(InputError, match="does not fit"):
            load_backbone(Stack(depth, norm=True), path)


@pytest.mark.filterwarnings("ignore")
def test_files_that_are_no_weights_are_called_what_they_are(saved, tmp_path):
    path = tmp_path / "bad.pth"
    save_weights(tmp_path / "a.safetensors", Stack())
    for data, message in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<!DOCTYPE html>", "web page"),
        (saved(Stack().state_dict()).read_bytes()[:-200], "cut off"),
        (saved(Stack().state_dict(), _use_new_zipfile_serialization=False).read_bytes()[:-20], "cut off"),
        ((tmp_path / "a.safetensors").read_bytes()[:-20], "cut off"),
        (saved(Stack().state_dict(), pickle_protocol=4).read_bytes(), "kind of pickle"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=rf"bad\.pth.*{message}"):
            read_weights(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.pth", "")
    for wrong, message in [(path, "zip archive"), (tmp_path, "a folder"), (tmp_path / "gone.pth", "No such file")]:
        with pytest.raises(InputError, match=message):
            read_weights(wrong)

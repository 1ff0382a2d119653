"""Recognising foreign weights, with and without spandrel."""

import copy
import importlib.util
import json

import pytest
import torch

from kairkit.core.errors import InputError
from kairkit.weights.files import load_weights, read_weights, save_weights
from kairkit.weights.folding import fold_batchnorm
from models.infer_network import infer_network
from models.select_network import build_network, define_G
from tests.support.tiny_networks import inputs_for, tiny_network


def rebuilt_from(path):
    network = build_network(infer_network(read_weights(path).tensors))
    load_weights(network, path)
    return network.eval()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dncnn", {"act_mode": "R"}),
        ("dncnn", {"act_mode": "IR"}),
        ("dncnn", {"nb": 7}),
        ("fdncnn", {}),
        ("ircnn", {"nc": 64}),
        ("ffdnet", {}),
        ("ffdnet", {"in_nc": 3, "out_nc": 3}),
        ("srmd", {"in_nc": 18, "scale": 3}),
        ("dpsr", {"upsample_mode": "pixelshuffle"}),
        ("msrresnet0", {"scale": 4}),
        ("msrresnet0", {"scale": 3, "upsample_mode": "convtranspose"}),
        ("msrresnet1", {"scale": 3}),
        ("rrdbnet", {}),
        *(("BasicSR_RRDBNet", {"scale": scale}) for scale in (1, 2, 4)),
        ("SRVGGNetCompact", {"scale": 3}),
        ("MSRResNet", {"scale": 4}),
        ("EDSR", {"scale": 3}),
        ("RCAN", {"scale": 4}),
        ("imdn", {}),
        ("drunet", {"nb": 2, "bias": True, "downsample_mode": "avgpool", "upsample_mode": "upconv"}),
        ("usrnet", {}),
        ("swinir", {"img_size": [8, 20], "mlp_ratio": 1.6}),
        ("swinir", {"upsampler": "pixelshuffle", "scale": 4, "resi_connection": "3conv"}),
        ("swinir", {"upsampler": "", "scale": 1, "window_size": 7, "img_size": 14, "img_range": 255}),
    ],
)
def test_the_inferred_network_gives_the_same_output(tmp_path, name, changes):
    network = tiny_network(name, **changes).eval()
    torch.save(network.state_dict(), tmp_path / "foreign.pth")
    inferred, inputs = rebuilt_from(tmp_path / "foreign.pth"), inputs_for(network)
    assert inferred.spec["net_type"] == name
    assert torch.equal(inferred(*inputs), network(*inputs))


@pytest.mark.parametrize("prefix", ["generator.", "model.", "model.net_g."])
def test_a_network_is_recognised_inside_another_trainers_module(tmp_path, prefix):
    network = tiny_network("imdn").eval()
    torch.save({"state_dict": network.state_dict(prefix=prefix), "epoch": 3}, tmp_path / "last.ckpt")
    inputs = inputs_for(network)
    assert torch.equal(rebuilt_from(tmp_path / "last.ckpt")(*inputs), network(*inputs))


def test_folded_weights_and_the_notice_of_what_was_assumed(tmp_path, caplog):
    network = tiny_network("dncnn", nb=7, nc=64).eval()
    fold_batchnorm(network)
    torch.save(network.state_dict(), tmp_path / "merged.pth")
    inputs = inputs_for(network)
    assert torch.equal(rebuilt_from(tmp_path / "merged.pth")(*inputs), network(*inputs))
    assert "R and L have the same keys" in caplog.text


def test_the_published_dncnn(reference):
    spec = rebuilt_from(reference / "kair/model_zoo/dncnn_25.pth").spec
    assert spec == {"net_type": "dncnn", "in_nc": 1, "out_nc": 1, "nc": 64, "nb": 17, "act_mode": "R"}


@pytest.mark.parametrize(
    ("name", "changes", "doubt"),
    [
        ("rrdb", {"scale": 4}, '{"act_mode": "L"} or {"act_mode": "R"}'),
        ("msrresnet0", {}, '{"scale": 2} or {"scale": 3}'),
        ("ircnn", {}, '"ircnn"} or {"net_type": "dncnn"'),
        ("swinir", {"img_size": 4}, '{"img_size": 4} or {"img_size": 8}'),
        ("fdncnn", {"in_nc": 7}, "fit no built-in network"),
        ("discriminator_unet", {}, "fit no built-in network"),
    ],
)
def test_doubt_is_named_and_asks_for_options(name, changes, doubt):
    with pytest.raises(InputError, match="--opt") as raised:
        infer_network(tiny_network(name, **changes).state_dict())
    assert doubt in str(raised.value)


def test_without_spandrel_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="'spandrel' extra"):
        infer_network({"model.0.weight": torch.zeros(3)})


SPANDREL = {
    "Compact": {"num_feat": 8, "num_conv": 2, "upscale": 2},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8, "upscale": 2},
    "HAT": {"img_size": 16, "embed_dim": 60, "depths": [2], "num_heads": [2], "window_size": 8, "upscale": 2}
    | {"upsampler": "pixelshuffle"},
    "DAT": {"embed_dim": 64, "depth": [2], "num_heads": [2], "upscale": 2},
}


@pytest.mark.parametrize("architecture", SPANDREL)
def test_spandrels_networks_run_fine_tune_and_run_again(tmp_path, architecture):
    spandrel = pytest.importorskip("spandrel")
    source, tuned, x = tmp_path / "source.pth", tmp_path / "tuned.pth", torch.rand(2, 3, 17, 19)
    kind = getattr(importlib.import_module(f"spandrel.architectures.{architecture}"), architecture)
    torch.save({"params_ema": kind(**SPANDREL[architecture]).state_dict()}, source)

    def assert_same_as_spandrel(network, path):
        torch.testing.assert_close(network.eval()(x).clamp(0, 1), spandrel.ModelLoader().load_from_file(path)(x))

    assert_same_as_spandrel(rebuilt_from(source), source)
    section = {"net_type": "spandrel", "checkpoint": str(source), "init_type": "orthogonal"}
    network = define_G({"is_train": True, "netG": section})
    assert (network.limits.scale, network.limits.in_channels) == (2, 3)
    assert_same_as_spandrel(network, source)

    before = copy.deepcopy(network)
    network.train()(x).square().mean().backward()
    torch.optim.Adam(network.parameters()).step()
    assert not torch.equal(network.eval()(x), before(x))
    assert_same_as_spandrel(before, source)
    save_weights(tuned, network, {"netG": network.spec})
    source.unlink()
    again = build_network(read_weights(tuned).description["netG"])
    load_weights(again, tuned)
    assert again.spec == network.spec
    assert "source.pth" not in json.dumps(network.spec)
    assert torch.equal(again.eval()(x), network(x))
    assert_same_as_spandrel(again, tuned)


def test_keys_that_spandrel_renames():
    pytest.importorskip("spandrel")
    original = tiny_network("BasicSR_RRDBNet", num_grow_ch=32, scale=4).eval()
    section = {"net_type": "spandrel", "architecture": "ESRGAN", "arguments": {"num_filters": 8, "num_blocks": 1}}
    network, x = build_network(section), torch.rand(1, 3, 8, 8)
    network.load_state_dict(network.adapt_weights(original.state_dict()))
    torch.testing.assert_close(network.eval()(x), original(x))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "checkpoint is required"),
        ({"architecture": "Hat"}, 'Did you mean "HAT"'),
        ({"architecture": "Compact", "arguments": {"width": 3}}, "do not suit"),
        ({"checkpoint": "other.pth"}, "no image-to-image architecture that fits other.pth"),
    ],
)
def test_wrong_spandrel_sections(tmp_path, monkeypatch, keys, message):
    pytest.importorskip("spandrel")
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pth")
    with pytest.raises(InputError, match=message):
        build_network({"net_type": "spandrel", **keys})

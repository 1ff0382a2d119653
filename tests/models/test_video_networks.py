"""VRT, RVRT and BasicVSR, in all that needs no reference data."""

import json
from collections import Counter

import pytest
import torch
from torch import nn

from kairkit.core.errors import InputError
from kairkit.weights.files import load_weights
from models.parts.video.blocks import Block
from models.parts.video.spynet import SPyNet
from models.select_model import infer_options
from models.select_network import define_G
from tests.support.pretend_gpu import pretend_gpu
from tests.support.video_networks import TINY_VIDEO

VARIANTS = {
    **TINY_VIDEO,
    "vrt_denoising": TINY_VIDEO["vrt"]
    | {"upscale": 1, "pa_frames": 6, "nonblind_denoising": True, "window_size": [4, 1, 2]},
    "vrt_interpolation": TINY_VIDEO["vrt"] | {"upscale": 1, "pa_frames": 0, "img_size": [3, 16, 16]},
    "rvrt_denoising": TINY_VIDEO["rvrt"] | {"upscale": 1, "nonblind_denoising": True},
}


def built(name, **changes):
    return define_G({"netG": VARIANTS[name] | changes})


def stirred(network):
    """The last layer of the offsets starts at zero, which hides all before it."""
    for name, parameter in network.named_parameters():
        if "conv_offset" in name and not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return network


def clip_for(network, batch=1):
    """The smallest on which every layer has work."""
    limits = network.limits
    side = max(limits.minimum, 8)
    return torch.rand(batch, limits.interpolates_from or 4, limits.in_channels, side, side)


def gradients(network, clip):
    torch.manual_seed(0)
    network(clip).square().mean().backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_what_the_limits_allow_runs_and_nothing_less_does(name):
    network = built(name).eval()
    limits, time = network.limits, network.limits.frames
    for longer, higher, wider in ((0, 0, 0), (1, 1, 3)):
        frames = limits.interpolates_from or time.minimum + longer * time.multiple
        height, width = (limits.minimum + steps * limits.multiple for steps in (higher, wider))
        output = network(torch.rand(1, frames, limits.in_channels, height, width))
        assert output.shape[:3] == (1, 1 if limits.interpolates_from else frames, limits.out_channels)
        assert output.shape[3:] == (height * limits.scale, width * limits.scale)
        assert output.isfinite().all()
    least = [1, time.minimum, limits.in_channels, limits.minimum, limits.minimum]
    for axis, step, word in ((1, time.multiple, "frames"), (3, limits.multiple, "height"), (2, 1, "takes clips of")):
        with pytest.raises(InputError, match=word):
            network(torch.rand(*least[:axis], least[axis] - step, *least[axis + 1 :]))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("rvrt", (1, 5, 3, 8, 8), "number of frames is at least 2 and a multiple of 2, not 5"),
        ("rvrt_denoising", (1, 2, 4, 8, 10), "width is at least 4 and a multiple of 4, not 10"),
        ("vrt", (1, 2, 3, 20, 16), "height is at least 16 and a multiple of 8, not 20"),
        ("vrt_interpolation", (1, 4, 3, 16, 16), r"interpolates from 3 frames \(img_size\), not 4"),
        ("basicvsr", (1, 3, 3, 8), "N x T x 3 x height x width, not 1 x 3 x 3 x 8"),
    ],
)
def test_a_bad_clip_is_refused_by_name(name, shape, message):
    with pytest.raises(InputError, match=message):
        built(name)(torch.rand(shape))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("rvrt", "upscale", 2),
        ("rvrt", "clip_size", 3),
        ("rvrt", "embed_dims", [4, 8, 4]),
        ("rvrt", "nonblind_denoising", True),
        ("rvrt", "inputconv_groups", [1, 1]),
        ("rvrt", "inputconv_groups", [2, 1, 1, 1, 1, 1]),
        ("rvrt", "deformable_groups", 3),
        ("rvrt", "attention_heads", 3),
        ("rvrt", "num_heads", [1, 3, 1]),
        ("vrt", "upscale", 6),
        ("vrt", "depths", [1] * 7),
        ("vrt", "embed_dims", [6] * 8),
        ("vrt", "embed_dims", [8] + [12] * 7),
        ("vrt", "indep_reconsts", [8]),
        ("vrt", "deformable_groups", 5),
        *(("vrt", "pa_frames", frames) for frames in (0, 3, 4)),
        ("vrt_interpolation", "img_size", [1, 16, 16]),
    ],
)
def test_a_bad_option_is_refused_by_name(name, key, value):
    with pytest.raises(InputError, match=key):
        built(name, **{key: value})


@pytest.mark.parametrize("name", TINY_VIDEO)
@torch.no_grad()
def test_a_result_depends_neither_on_earlier_clips_nor_on_the_batch(name):
    network = stirred(built(name)).eval()
    clips = clip_for(network, batch=2)
    alone = network(clips[1:])
    network(torch.cat([clips[:1, :2], clips[:1, :2].flip(1)], dim=1))  # its own reverse
    assert torch.equal(network(clips[1:]), alone)
    torch.testing.assert_close(network(clips)[1:], alone)


@pytest.mark.parametrize("name", ["vrt", "vrt_interpolation", "rvrt_denoising", "basicvsr"])
def test_every_parameter_learns_under_autocast(name):
    network = stirred(built(name)).eval()  # stochastic depth would drop some
    clip = clip_for(network)
    with torch.no_grad():
        exact = network(clip)
    with torch.autocast("cpu", torch.bfloat16):
        output = network(clip)
    torch.testing.assert_close(output, exact, atol=0.03, rtol=0)
    output.square().mean().backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all(), key
        assert parameter.grad.any(), key


@pytest.mark.parametrize(("name", "spared"), [("vrt", ("stage2.", "stage8.1.")), ("rvrt", ("forward_1", "forward_2"))])
def test_checkpointing_repeats_the_chosen_branches_and_keeps_the_gradients(name, spared):
    exceptions = {"no_checkpoint_attn_blocks": [1], "no_checkpoint_ffn_blocks": [7 if name == "vrt" else 3]}
    plain, saving = stirred(built(name)), built(name, use_checkpoint_attn=True, use_checkpoint_ffn=True, **exceptions)
    saving.load_state_dict(plain.state_dict())
    calls, clip = Counter(), clip_for(plain)
    for key, layer in saving.named_modules():
        if key.endswith(("norm1", "norm2")):
            layer.register_forward_pre_hook(lambda *_, key=key: calls.update([key]))
    torch.testing.assert_close(gradients(saving, clip), gradients(plain, clip), atol=0, rtol=0)
    once = 1 if name == "vrt" else 2  # for each pair of frames
    assert calls == {key: once if spared[key.endswith("norm2")] in key else 2 * once for key in calls}


def test_stochastic_depth_rises_and_restarts_in_a_stages_second_group():
    network = built("vrt", depths=[4, 1, 1, 1, 1, 1, 1, 1])
    rates = [block.drop_rate for block in network.modules() if isinstance(block, Block)]
    assert rates == pytest.approx([0.02 * step for step in (0, 1, 2, 0, 4, 5, 6, 7, 8, 9, 10)])
    assert not any(block.drop_rate for block in built("rvrt").modules() if isinstance(block, Block))


def test_first_weights():
    def drawn(network, part):
        return torch.cat([tensor.flatten() for key, tensor in network.state_dict().items() if part in key])

    vrt, rvrt, basicvsr = built("vrt", embed_dims=[16] * 8), built("rvrt"), built("basicvsr", num_feat=32)
    assert drawn(vrt, "bias_table").std() == pytest.approx(0.02, rel=0.2)
    assert drawn(vrt, "pa_deform.weight").abs().max() == pytest.approx(1 / 12, rel=0.01)
    assert drawn(basicvsr, ".conv1.weight").std() == pytest.approx(0.1 / 12, rel=0.05)
    zeros = (vrt, "conv_offset.6"), (vrt, "pa_deform.bias"), (rvrt, "conv_offset.10"), (rvrt, "bias_table")
    assert not any(drawn(*each).any() for each in (*zeros, (basicvsr, ".conv2.bias")))

    redrawn = define_G({"is_train": True, "netG": TINY_VIDEO["vrt"] | {"init_type": "uniform", "init_gain": 0}})
    assert not drawn(redrawn, "conv_first").any()
    assert drawn(redrawn, "pa_deform.weight").any()


@pytest.mark.parametrize(("name", "kind"), [("vrt", "cuda"), ("rvrt", "mps"), ("basicvsr", "cuda")])
def test_a_step_keeps_to_its_device_and_never_waits_for_it(name, kind):
    network = built(name)
    with pretend_gpu(kind) as gpu:
        network, clip = network.to(kind), clip_for(network).to(kind)
        gpu.blocking_copies.clear()
        assert all(gradient.device.type == kind for gradient in gradients(network, clip).values())
        assert not gpu.waits + gpu.blocking_copies


@torch.no_grad()
def test_rvrt_keeps_a_long_clips_features_on_the_cpu():
    network = stirred(built("rvrt", cpu_cache_length=2)).eval()
    clip = clip_for(network)
    expected = network(clip)
    with pretend_gpu() as gpu:
        network, clip = network.to("cuda"), clip.to("cuda")
        network(clip[:, :2])
        assert not gpu.waits
        output = network(clip)
        assert gpu.waits
        assert output.device.type == "cuda"
        torch.testing.assert_close(output.cpu(), expected)


@pytest.fixture(scope="module")
def spynet_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("zoo") / "spynet.pth"
    torch.save({"params": {key: value.data for key, value in SPyNet().named_parameters()}}, path)
    return path


@pytest.mark.parametrize("name", TINY_VIDEO)
def test_spynet_starts_from_its_file_which_the_spec_does_not_name(spynet_file, name):
    section = TINY_VIDEO[name] | {"spynet_path": str(spynet_file), "init_type": "normal"}
    for paths in ({}, {"pretrained_netG": "perhaps_without_spynet.pth"}):
        network = define_G({"is_train": True, "netG": section, "path": paths})
        torch.testing.assert_close(dict(network.spynet.named_parameters()), torch.load(spynet_file)["params"])
        assert "spynet.pth" not in json.dumps(network.spec)
    assert define_G({"netG": network.spec}).spec == network.spec


def test_a_missing_spynet_file_matters_only_without_whole_weights(tmp_path):
    options = {"is_train": True, "netG": TINY_VIDEO["basicvsr"] | {"spynet_path": str(tmp_path / "absent.pth")}}
    with pytest.raises(InputError, match=r"spynet_path: there is no file .*absent\.pth\. Get spynet_sintel.*https://"):
        define_G(options)
    for key in ("pretrained_netG", "init_from"):
        assert not define_G(options | {"path": {key: "whole.pth"}}).spynet.pretrained


def test_another_networks_file_is_no_spynet(tmp_path):
    torch.save(nn.Conv2d(3, 3, 3).state_dict(), tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"spynet_path: .*other\.pth has no tensor that fits"):
        built("basicvsr", spynet_path=str(tmp_path / "other.pth"))


@pytest.mark.parametrize(("name", "changes"), [("vrt", {"upscale": 3}), ("vrt_interpolation", {}), ("basicvsr", {})])
@torch.no_grad()
def test_foreign_weights_need_no_option_file(tmp_path, name, changes):
    network, path = stirred(built(name, **changes)).eval(), str(tmp_path / "published.pth")
    torch.save({"params": network.state_dict()}, path)
    options = infer_options(path)
    assert (options["model"], options["scale"]) == ("vrt", network.limits.scale)
    inferred, clip = define_G(options).eval(), clip_for(network)
    load_weights(inferred, path)
    assert torch.equal(inferred(clip), network(clip))


@pytest.mark.parametrize(("name", "changes"), [("rvrt", {}), ("vrt", {"window_size": [2, 1, 4]})])
def test_what_shapes_do_not_show_is_not_guessed(tmp_path, name, changes):
    torch.save(built(name, **changes).state_dict(), tmp_path / "foreign.pth")
    with pytest.raises(InputError, match="--opt"):
        infer_options(str(tmp_path / "foreign.pth"))

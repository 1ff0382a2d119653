"""The video networks against KAIR's and BasicSR's recorded keys and outputs, and KAIR's option files."""

import json
import re
import runpy

import numpy as np
import pytest
import torch

from kairkit.core.errors import InputError
from models.infer_network import infer_network
from models.parts.video.deformable import deformable_attention
from models.select_network import VIDEO_NETWORKS, define_G, network_declarations
from tests.models.test_networks_reference import cases_of

NAMES = ("vrt", "rvrt", "basicvsr")


def require_keys(network, case, name):
    assert [[key, list(tensor.shape)] for key, tensor in network.state_dict().items()] == case["state_dict"], name
    assert sum(parameter.numel() for parameter in network.parameters()) == case["parameters"], name


@pytest.mark.parametrize("net_type", NAMES)
def test_outputs_are_the_originals(reference, net_type):
    formulas = runpy.run_path(str(reference / "kair/weights.py"))
    cases = [(path, case) for path, case in cases_of(reference, net_type) if case["output"]]
    assert cases
    for path, case in cases:
        network = define_G(case).eval()
        require_keys(network, case, path.stem)
        formulas["fill"](network)
        with torch.no_grad():
            output = network(*formulas["arguments"](case["inputs"]))
        expected, state = dict(np.load(path.with_suffix(".npz"))), network.state_dict()
        assert list(output.shape) == case["output"]["shape"], path.stem
        assert np.abs(output.numpy() - expected.pop("output")).max() <= case["output"]["atol"], path.stem
        for key, buffer in expected.items():
            assert state[key].numpy().dtype == buffer.dtype
            np.testing.assert_allclose(state[key].numpy(), buffer, atol=1e-5, err_msg=f"{path.stem}: {key}")


@pytest.mark.parametrize("net_type", NAMES)
def test_full_sizes_have_the_published_keys(reference, net_type):
    cases = [(path, case) for path, case in cases_of(reference, net_type) if not case["output"]]
    assert cases
    for path, case in cases:
        with torch.device("meta"):
            require_keys(define_G(case), case, path.stem)


@pytest.mark.parametrize(
    "name",
    [
        "full_vrt_videosr_bi_reds_16frames",
        "full_vrt_videofi_vimeo_4frames",
        "vrt_denoise_pa6",
        "full_basicvsr",
        "full_rvrt_videodenoising_davis",
        "rvrt_sr_x4",
    ],
)
def test_published_shapes_give_the_published_options(reference, name):
    case = json.loads((reference / f"kair/cases/networks/{name}.json").read_text())
    tensors = {key: torch.empty(shape, device="meta") for key, shape in case["state_dict"]}
    if "rvrt" in name:
        with pytest.raises(InputError, match=r"do not show deformable_groups.*--opt") as refusal:
            infer_network(tensors)
        section, _ = json.JSONDecoder().raw_decode(str(refusal.value).partition("netG: ")[2])
        assert "attention_heads" not in section
    else:
        section = infer_network(tensors)
    published = case["netG"] | {"scale": case["scale"]}
    assert section.pop("img_size", [None])[0] == (4 if "videofi" in name else None)
    assert section == {key: published[key] for key in section}


def test_the_networks_read_every_key_of_kairs_files(reference):
    paths = sorted(reference.glob("kair/video_options/*/*.json"))
    assert len(paths) == 15
    for path in paths:
        section = json.loads(re.sub("//.*", "", path.read_text()))["netG"]
        blocks = list(network_declarations(VIDEO_NETWORKS.resolve(section["net_type"])))
        assert section.keys() - {key for block in blocks for key in block.options.model_fields} == {"net_type"}, (
            path.name
        )
        assert blocks[0].options.read(section).upscale == section["upscale"]


def test_deformable_attention_is_the_originals(reference):
    case = {key: torch.from_numpy(x) for key, x in np.load(reference / "kair/cases/video/deform_attention.npz").items()}
    keys, values = torch.stack([case["KV"], case["KV"].flip(0)]).chunk(2, dim=2)
    output = deformable_attention(case["Q"], keys, values, case["delta"], (3, 3), heads=3)
    torch.testing.assert_close(output, case["output"], atol=1e-5, rtol=0)

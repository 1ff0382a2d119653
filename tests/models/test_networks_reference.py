"""The networks against KAIR's and BasicSR's recorded keys and outputs."""

import json
import runpy

import numpy as np
import pytest
import torch

from models.select_network import DISCRIMINATORS, NETWORKS, define_D, define_G

NOT_KAIRS = ("spandrel", "compact", "symmetric")
BASICSR = (
    "BasicSR_RRDBNet",
    "SRVGGNetCompact",
    "MSRResNet",
    "EDSR",
    "RCAN",
    "UNetDiscriminatorSN",
    "VGGStyleDiscriminator",
)
NAMES = [name for name in (*NETWORKS.entries, *DISCRIMINATORS.entries) if name not in NOT_KAIRS + BASICSR]


def cases_of(reference, net_type):
    for path in sorted((reference / ("basicsr" if net_type in BASICSR else "kair") / "cases/networks").glob("*.json")):
        case = json.loads(path.read_text())
        for theirs, ours in (("network_g", "netG"), ("network_d", "netD")):
            if block := case.get(theirs):
                case[ours] = block | {"net_type": block["type"].replace("RRDBNet", "BasicSR_RRDBNet")}
        if (case.get("netG") or case["netD"])["net_type"] == net_type:
            yield path, case


@pytest.mark.parametrize("net_type", [*NAMES, *BASICSR])
def test_keys_and_outputs_are_the_originals(reference, net_type):
    formulas = runpy.run_path(str(reference / "kair/weights.py"))
    cases = list(cases_of(reference, net_type))
    assert cases
    for path, case in cases:
        network = define_G(case) if "netG" in case else define_D({"netD": case["netD"] | {"init_type": None}})
        state = network.eval().state_dict()
        assert [[key, list(tensor.shape)] for key, tensor in state.items()] == case["state_dict"], path.stem
        assert sum(parameter.numel() for parameter in network.parameters()) == case["parameters"], path.stem
        if case["output"] is None:
            continue
        formulas["fill"](network)
        with torch.no_grad():
            output = network(*formulas["arguments"](case["inputs"]))
        expected = dict(np.load(path.with_suffix(".npz")))
        assert list(output.shape) == case["output"]["shape"], path.stem
        assert np.abs(output.numpy() - expected.pop("output")).max() <= case["output"]["atol"], path.stem
        for key, buffer in expected.items():
            assert state[key].numpy().dtype == buffer.dtype
            np.testing.assert_allclose(state[key].numpy(), buffer, atol=1e-5, err_msg=f"{path.stem}: {key}")

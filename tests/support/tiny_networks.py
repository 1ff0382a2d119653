"""A tiny section and matching inputs for every built-in network."""

import torch

from models.select_network import DISCRIMINATORS, NETWORKS, build_network

GENERATORS = [name for name in NETWORKS.entries if name != "spandrel"]

_SMALL = {"nc": 8, "nb": 2, "nf": 8, "gc": 32, "scale": 2, "base_nc": 8}
_SMALL |= {"num_feat": 8, "num_block": 2, "num_conv": 2, "num_grow_ch": 4}
_SPECIAL = {
    "dncnn": {"nb": 4},
    "rrdb": {"nb": 1},
    "rrdbnet": {"nb": 1, "gc": 4},
    "drunet": {"nc": [4, 6, 8, 10], "nb": 1},
    "usrnet": {"nc": [4, 6, 8, 10], "nb": 1, "n_iter": 2, "h_nc": 4},
    # Their classifiers take a fixed number of features: a 16th of the width needs 4 times the side, and costs a 16th.
    **{f"discriminator_vgg_{size}": {"base_nc": 4} for size in (96, 128, 192)},
    "VGGStyleDiscriminator": {"num_feat": 2},
    "RCAN": {"num_group": 2, "squeeze_factor": 4},
    "BasicSR_RRDBNet": {"num_block": 1},
    "swinir": {
        "img_size": 8,
        "window_size": 4,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "upsampler": "pixelshuffledirect",
    },
}
_SIZES = {"96": 4 * 96, "128": 4 * 128, "192": 4 * 192, "SN": 128, "VGGStyleDiscriminator": 128}


def tiny_section(name, **changes):
    return {"net_type": name} | _SMALL | _SPECIAL.get(name, {}) | changes


def tiny_network(name, **changes):
    return build_network(tiny_section(name, **changes), NETWORKS if name in NETWORKS.entries else DISCRIMINATORS)


def inputs_for(network, height=16, width=24, batch=2):
    name = network.spec["net_type"]
    if size := _SIZES.get(name.rpartition("_")[2]):
        batch, height, width = 1, size, size
    image = torch.rand(batch, network.limits.in_channels if name in NETWORKS.entries else 3, height, width)
    sigma = torch.full((batch, 1, 1, 1), 0.1)
    extra = {"ffdnet": [sigma], "usrnet": [torch.full((batch, 1, 1, 1), 1.0), 2, sigma]}
    return [image, *extra.get(name, [])]

"""The `netG` section for weights that do not describe themselves.

Each family of networks proposes the sections that the keys suggest. Those are built on the meta device, and the one
with exactly the file's keys and shapes is the answer. What keys cannot show is taken from the published checkpoints,
with a notice; where those do not settle it, the user is asked.
"""

import importlib.util
import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

import torch
from torch import Tensor

from kairkit.core.errors import InputError, some
from kairkit.weights.folding import fold_batchnorm
from kairkit.weights.keys import stored_state

from .parts.layers import UpsampleMode
from .select_network import build_network

logger = logging.getLogger("train")

Section = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

_ASK = "Describe the network in the netG section of an option file, and pass that with --opt."
_UNSTORED = ("num_batches_tracked", "attn_mask")
_KERNEL_CODE = 15  # channels in which SRMD receives the blur kernel

# What no key shows, beyond the activation.
_ASSUMED = {
    "dncnn": "it predicts the noise (FDnCNN, which predicts the image, has one more input channel)",
    "ircnn": "it is dilated (a 7-layer DnCNN has the same keys)",
    "fdncnn": "its last input channel is the noise level",
    "dpsr": "its last input channel is the noise level",
    "swinir": "img_range is {img_range:g} (255 goes with window 7, for JPEG)",
}


def infer_network(tensors: Mapping[str, Tensor]) -> Section:
    """The section for one of our networks or, failing that, for one of spandrel's. Raises InputError if in doubt."""
    shapes = _without_holder({key: tuple(tensor.shape) for key, tensor in tensors.items()})
    # Without a trace of normalisation, the file may still come from a network whose BatchNorm was folded.
    norms = _normalisation(shapes)
    fitting = _fitting(shapes, norms) or ([] if norms else _fitting(shapes, "B", folded=True))
    if len(fitting) > 1:
        raise InputError(f"These weights fit several networks: {_differences(fitting)}. {_ASK}")
    if not fitting:
        return _ask_spandrel(tensors)

    section = fitting[0]
    assumed = [_ASSUMED[section["net_type"]].format(**section)] if section["net_type"] in _ASSUMED else []
    if "act_mode" in section:
        assumed.append(f'act_mode is "{section["act_mode"]}" (R and L have the same keys)')
    logger.info(f"The keys and shapes give netG: {json.dumps(section)}")
    if assumed:
        logger.warning(
            f"Assuming, as in the published {section['net_type']} weights, that {' and that '.join(assumed)}. "
            "If these were trained otherwise, pass their option file with --opt."
        )
    return section


def _without_holder(shapes: Shapes) -> Shapes:
    """Drop a prefix that all keys share: other trainers keep the network in an attribute, such as `generator`."""
    while len(shapes) > 1 and len({key.partition(".")[0] for key in shapes}) == 1 and not shapes.keys() & _FAMILIES:
        shapes = {key.partition(".")[2]: shape for key, shape in shapes.items()}
    return shapes


def _fitting(shapes: Shapes, norm: str, folded: bool = False) -> list[Section]:
    try:
        proposals = [section for key, family in _FAMILIES.items() if key in shapes for section in family(shapes, norm)]
    except (LookupError, ArithmeticError, TypeError, ValueError):  # one telltale key, in some other network
        return []
    stored = {key: shape for key, shape in shapes.items() if not key.endswith(_UNSTORED)}
    return [section for section in proposals if _shapes_of(section, folded) == stored]


def _shapes_of(section: Section, folded: bool) -> Shapes | None:
    try:
        with torch.device("meta"):
            network = build_network(section)
    except InputError:
        return None
    if folded:
        fold_batchnorm(network)
    return {key: tuple(tensor.shape) for key, tensor in stored_state(network).items()}


def _differences(sections: list[Section]) -> str:
    shared = {key: value for key, value in sections[0].items() if all(other.get(key) == value for other in sections)}
    variants = (json.dumps({key: value for key, value in each.items() if key not in shared}) for each in sections)
    return f"{json.dumps(shared)} with {' or '.join(variants)}"


def _ask_spandrel(tensors: Mapping[str, Tensor]) -> Section:
    unknown = f"These weights, with keys such as {some(tensors, 3)}, fit no built-in network"
    if importlib.util.find_spec("spandrel") is None:
        raise InputError(f"{unknown}. The 'spandrel' extra recognises many more, such as HAT, DAT and SPAN. {_ASK}")
    from .network_spandrel import options_of, recognise

    descriptor = recognise(tensors)
    # spandrel takes any plain stack of convolutions for a DnCNN.
    if descriptor is None or descriptor.architecture.id == "DnCNN":
        raise InputError(f"{unknown}, and none of spandrel's. {_ASK}")
    logger.info(f"spandrel recognises the weights as {descriptor.architecture.name}, x{descriptor.scale}.")
    return {"net_type": "spandrel", **options_of(descriptor)}


def _chain(shapes: Shapes, norm: str) -> Iterator[Section]:
    """The networks that are one chain named `model`."""
    nc, in_nc = shapes["model.0.weight"][:2]
    convolutions = _numbers(shapes, r"model\.(\d+)\.weight", rank=4)
    last = shapes[f"model.{convolutions[-1]}.weight"]
    if blocks := _numbers(shapes, r"model\.1\.sub\.(\d+)\..*"):
        yield from _residual(shapes, {"in_nc": in_nc, "nc": nc, "nb": len(blocks) - 1}, last[0], norm)
        return

    stack = {"in_nc": in_nc, "out_nc": last[0], "nc": nc, "nb": len(convolutions), "act_mode": norm + "R"}
    if in_nc == last[0]:
        dilated = convolutions == list(range(0, 13, 2)) and not norm
        if dilated:
            yield {"net_type": "ircnn", "in_nc": in_nc, "out_nc": in_nc, "nc": nc}
        if not (dilated and nc == 64):  # the published IRCNN's width; no published DnCNN is this shallow
            yield {"net_type": "dncnn", **stack}
    for channels in (1, 3):
        if (in_nc, last[0]) == (channels + 1, channels):
            yield {"net_type": "fdncnn", **stack}
        if (in_nc, last[0]) == (4 * channels + 1, 4 * channels):
            yield {"net_type": "ffdnet", **stack, "in_nc": channels, "out_nc": channels}
        if in_nc - channels in (_KERNEL_CODE, _KERNEL_CODE + 1):
            yield from ({"net_type": "srmd", **stack, "out_nc": channels, **each} for each in _enlargements(2, 3, 4))


def _residual(shapes: Shapes, trunk: Section, last_nc: int, norm: str) -> Iterator[Section]:
    if "model.1.sub.0.conv4.weight" in shapes:
        for each in _enlargements(2, 3, 4):
            yield {"net_type": "imdn", **trunk, "out_nc": trunk["in_nc"], "act_mode": norm + "L", **each}
        return
    enlargements = [{"scale": 1}, *_enlargements(2, 3, 4, 8)]
    if "model.1.sub.0.res.0.weight" in shapes:
        net_type = "dpsr" if trunk["in_nc"] == last_nc + 1 else "msrresnet0"
        for each in enlargements:
            yield {"net_type": net_type, **trunk, "out_nc": last_nc, "act_mode": norm + "R", **each}
    elif trunk["in_nc"] == last_nc:
        # The published weights need L, and KAIR's option file trains with R.
        for each in enlargements:
            for letter in "LR":
                yield {"net_type": "rrdb", **trunk, "out_nc": last_nc, "act_mode": norm + letter, **each}


def _msrresnet1(shapes: Shapes, norm: str) -> Iterator[Section]:
    nc, in_nc = shapes["conv_first.weight"][:2]
    trunk = {"nc": nc, "nb": len(_numbers(shapes, r"recon_trunk\.(\d+)\..*"))}
    scale = 4 if "upconv2.weight" in shapes else math.isqrt(shapes["upconv1.weight"][0] // nc)
    yield {"net_type": "msrresnet1", "in_nc": in_nc, "out_nc": shapes["conv_last.weight"][0], **trunk, "scale": scale}


def _rrdbnet(shapes: Shapes, norm: str) -> Iterator[Section]:
    nf, in_nc = shapes["conv_first.weight"][:2]
    yield {
        "net_type": "rrdbnet",
        "in_nc": in_nc,
        "out_nc": shapes["conv_last.weight"][0],
        "nf": nf,
        "nb": len(_numbers(shapes, r"RRDB_trunk\.(\d+)\..*")),
        "gc": shapes["RRDB_trunk.0.RDB1.conv1.weight"][0],
        "scale": 4 if "upconv2.weight" in shapes else 2,
    }


def _drunet(shapes: Shapes, norm: str) -> Iterator[Section]:
    for unet in _unets(shapes, norm, prefix=""):
        yield {"net_type": "drunet", **unet, "bias": "m_head.bias" in shapes}


def _usrnet(shapes: Shapes, norm: str) -> Iterator[Section]:
    outputs, h_nc = shapes["h.mlp.4.weight"][:2]
    for unet in _unets(shapes, norm, prefix="p."):
        yield {"net_type": "usrnet", "n_iter": outputs // 2, "h_nc": h_nc, **unet}


def _unets(shapes: Shapes, norm: str, prefix: str) -> Iterator[Section]:
    nb = len(_numbers(shapes, rf"{prefix}m_down1\.(\d+)\.res\..*"))
    firsts = ("m_down1.0", "m_down2.0", "m_down3.0", "m_body.0" if nb > 1 else "m_body")
    for upsample_mode in get_args(UpsampleMode):
        yield {
            "in_nc": shapes[f"{prefix}m_head.weight"][1],
            "out_nc": shapes[f"{prefix}m_tail.weight"][0],
            "nc": [shapes[f"{prefix}{block}.res.0.weight"][0] for block in firsts],
            "nb": nb,
            "act_mode": norm + "R",
            "downsample_mode": "strideconv" if f"{prefix}m_down1.{nb}.weight" in shapes else "avgpool",
            "upsample_mode": upsample_mode,
        }


def _swinir(shapes: Shapes, norm: str) -> Iterator[Section]:
    dim, channels = shapes["conv_first.weight"][:2]
    groups = [f"layers.{index}.residual_group.blocks" for index in _numbers(shapes, r"layers\.(\d+)\..*")]
    tables = [shapes[f"{group}.0.attn.relative_position_bias_table"] for group in groups]
    window = (math.isqrt(tables[0][0]) + 1) // 2
    hidden = shapes[f"{groups[0]}.0.mlp.fc1.weight"][0]
    upsampler, upscale = _swinir_head(shapes, channels)
    depths = [len(_numbers(shapes, rf"{group}\.(\d+)\..*")) for group in groups]

    # The masks' size is of no consequence, but without them the blocks may or may not be shifted.
    windows = next((shape[0] for key, shape in shapes.items() if key.endswith("attn_mask")), 0)
    side = max(math.isqrt(windows), 2) * window
    for img_size in [side] if windows or max(depths) == 1 else [window, side]:
        yield {
            "net_type": "swinir",
            "upscale": upscale,
            "in_chans": channels,
            "img_size": img_size,
            "window_size": window,
            "img_range": 255.0 if window == 7 and not upsampler else 1.0,
            "depths": depths,
            "embed_dim": dim,
            "num_heads": [table[1] for table in tables],
            "mlp_ratio": hidden / dim if int(dim * (hidden / dim)) == hidden else (hidden + 0.5) / dim,
            "upsampler": upsampler,
            "resi_connection": "1conv" if "conv_after_body.weight" in shapes else "3conv",
        }


def _swinir_head(shapes: Shapes, channels: int) -> tuple[str, int]:
    if "conv_up1.weight" in shapes:
        return "nearest+conv", 4
    steps = [shapes[f"upsample.{index}.weight"] for index in _numbers(shapes, r"upsample\.(\d+)\.weight")]
    if "conv_before_upsample.0.weight" in shapes:
        return "pixelshuffle", math.prod(math.isqrt(step[0] // step[1]) for step in steps)
    return ("pixelshuffledirect", math.isqrt(steps[0][0] // channels)) if steps else ("", 1)


_FAMILIES: dict[str, Callable[[Shapes, str], Iterator[Section]]] = {
    "model.0.weight": _chain,
    "recon_trunk.0.conv1.weight": _msrresnet1,
    "RRDB_trunk.0.RDB1.conv1.weight": _rrdbnet,
    "m_head.weight": _drunet,
    "p.m_head.weight": _usrnet,
    "layers.0.residual_group.blocks.0.attn.relative_position_bias_table": _swinir,
}


def _normalisation(shapes: Shapes) -> str:
    """The first letter of `act_mode`, if the weights hold a normalisation."""
    if any(key.endswith("running_var") for key in shapes):
        return "B"
    return "I" if any(key.endswith("weight") and len(shape) == 1 for key, shape in shapes.items()) else ""


def _enlargements(*scales: int) -> list[Section]:
    return [{"scale": scale, "upsample_mode": mode} for scale in scales for mode in get_args(UpsampleMode)]


def _numbers(shapes: Shapes, pattern: str, rank: int | None = None) -> list[int]:
    """The numbers that `pattern` captures in the keys, of tensors with `rank` axes if that is given."""
    keys = (key for key, shape in shapes.items() if rank in (None, len(shape)))
    return sorted({int(match[1]) for key in keys if (match := re.fullmatch(pattern, key))})

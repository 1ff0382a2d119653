"""For each family of networks, the `netG` sections that a file's keys and shapes suggest."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

from .layers import UpsampleMode

Section = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

_KERNEL_CODE = 15  # channels in which SRMD receives the blur kernel

_RCAN_KEY = "body.0.residual_group.0.rcab.3.attention.1.weight"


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


def _basicsr_rrdbnet(shapes: Shapes, norm: str) -> Iterator[Section]:
    (width, folded), channels = shapes["conv_first.weight"][:2], shapes["conv_last.weight"][0]
    scale = {4 * channels: 2, 16 * channels: 1}.get(folded, 4)
    yield {
        "net_type": "BasicSR_RRDBNet",
        "num_in_ch": folded // (4 // scale) ** 2,
        "num_out_ch": channels,
        "num_feat": width,
        "num_block": len(_numbers(shapes, r"body\.(\d+)\..*")),
        "num_grow_ch": shapes["body.0.rdb1.conv1.weight"][0],
        "scale": scale,
    }


def _srvgg(shapes: Shapes, norm: str) -> Iterator[Section]:
    width, channels = shapes["body.0.weight"][:2]
    *body, last = _numbers(shapes, r"body\.(\d+)\.weight", rank=4)
    sizes = {"num_in_ch": channels, "num_out_ch": channels, "num_feat": width, "num_conv": len(body) - 1}
    scale = math.isqrt(shapes[f"body.{last}.weight"][0] // channels)
    for act_type in ("prelu", "relu", "leakyrelu"):
        yield {"net_type": "SRVGGNetCompact", **sizes, "upscale": scale, "act_type": act_type}


def _resnets(shapes: Shapes, norm: str) -> Iterator[Section]:
    """MSRResNet in BasicSR's keys, EDSR in those or its authors', and RCAN in BasicSR's."""
    width, channels = shapes.get("conv_first.weight", shapes.get("head.0.weight", ()))[:2]
    blocks = len(_numbers(shapes, r"body\.(\d+)\.(?:conv1|body\.0)\.weight"))
    sizes = {"num_in_ch": channels, "num_out_ch": channels, "num_feat": width, "num_block": blocks}
    steps = [shape for key, shape in shapes.items() if re.fullmatch(r"(upconv|upsample\.|tail\.0\.)\d\.weight", key)]
    scale = math.prod(math.isqrt(step[0] // width) for step in steps)
    yield {"net_type": "MSRResNet", **sizes, "upscale": scale}
    yield {"net_type": "EDSR", **sizes, "upscale": scale, "res_scale": 0.1 if width == 256 else 1}
    if squeeze := shapes.get(_RCAN_KEY):
        groups = _numbers(shapes, r"body\.(\d+)\.conv\.weight")
        inner = _numbers(shapes, r"body\.0\.residual_group\.(\d+)\..*")
        counts = {"num_group": len(groups), "num_block": len(inner), "squeeze_factor": width // squeeze[0]}
        yield {"net_type": "RCAN", **sizes, **counts, "upscale": scale}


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


def _vrt(shapes: Shapes, norm: str) -> Iterator[Section]:
    stages = [f"stage{number}" for number in range(1, 8)]
    refiners = [f"stage8.{number}" for number in _numbers(shapes, r"stage8\.(\d+)\.linear\.weight")]
    parts = [_windows(shapes, rf"{name}\.residual_group") for name in stages + refiners]
    dim, channels = shapes["conv_first.weight"][:2]
    # Only mutual attention, with its two frames, tells the window's area from its length.
    areas = [shape[1] for key, shape in shapes.items() if key.endswith("position_bias")]
    side = math.isqrt(areas[0])
    steps = [shapes[f"upsample.{number}.weight"] for number in _numbers(shapes, r"upsample\.(\d+)\.weight")]
    section = {
        "net_type": "vrt",
        "upscale": math.prod(math.isqrt(step[0] // step[1]) for step in steps),
        "window_size": [parts[0].tokens // side**2, side, side],
        "depths": [part.blocks for part in parts],
        "indep_reconsts": [index for index, part in enumerate(parts) if part.tokens < parts[0].tokens],
        "embed_dims": [part.width for part in parts],
        "num_heads": [part.heads for part in parts],
    }
    if "linear_fuse.weight" in shapes:
        yield section | {"pa_frames": 0, "img_size": [shapes["linear_fuse.weight"][1] // dim, 64, 64]}
        return
    yield section | {
        "pa_frames": 2 * (shapes["stage1.pa_deform.conv_offset.0.weight"][1] - dim) // (dim + 2),
        "deformable_groups": shapes["stage1.pa_deform.conv_offset.6.weight"][0] // 27,
        "nonblind_denoising": channels == 28,
    }


def _rvrt(shapes: Shapes, norm: str) -> Iterator[Section]:
    """The alignment's three options are any that give its shapes: see `UNTOLD`."""
    shrinks = "feat_extract.1.weight" in shapes
    first = "feat_extract.6" if shrinks else "feat_extract"
    passes = [f"backbone.{direction}_{turn}" for turn in (1, 2) for direction in ("backward", "forward")]
    trunks = [first, passes[0], "reconstruction"]
    parts = [_windows(shapes, rf"{trunk}\.main\.5\.0") for trunk in trunks]
    dim, side = parts[0].width, math.isqrt(parts[0].tokens)
    inputs = zip([first, *passes, "reconstruction"], [dim if shrinks else 3, *(dim * n for n in (2, 3, 4, 5, 5))])
    yield {
        "net_type": "rvrt",
        "upscale": 1 if shrinks else 4,
        "window_size": [parts[1].tokens // side**2, side, side],
        "num_blocks": [len(_numbers(shapes, rf"{trunk}\.main\.5\.(\d+)\..*")) for trunk in trunks],
        "depths": [part.blocks for part in parts],
        "embed_dims": [part.width for part in parts],
        "num_heads": [part.heads for part in parts],
        "inputconv_groups": [channels // shapes[f"{trunk}.main.1.weight"][1] for trunk, channels in inputs],
        "nonblind_denoising": shrinks and shapes["feat_extract.1.weight"][1] == 4,
        "deformable_groups": 1,
        "attention_heads": 1,
        "attention_window": [1, shapes["deform_align.backward_1.conv_offset.10.weight"][0] // 4],
    }


def _basicvsr(shapes: Shapes, norm: str) -> Iterator[Section]:
    blocks = len(_numbers(shapes, r"backward_trunk\.main\.2\.(\d+)\..*"))
    yield {"net_type": "basicvsr", "num_feat": shapes["fusion.weight"][0], "num_block": blocks, "scale": 4}


class _Windows(NamedTuple):
    blocks: int
    width: int
    heads: int
    tokens: int


def _windows(shapes: Shapes, pattern: str) -> _Windows:
    """Of the video attention blocks whose keys begin with `pattern`. The sizes are those of one that is not mutual."""
    found = [match[1] for key in shapes if (match := re.fullmatch(rf"({pattern}.*)\.qkv_self\.weight", key))]
    plain = min(block for block in found if f"{block}.position_bias" not in shapes)
    width, heads, tokens = (
        shapes[f"{plain}.{name}"][1]
        for name in ("qkv_self.weight", "relative_position_bias_table", "relative_position_index")
    )
    return _Windows(len(found), width, heads, tokens)


UNTOLD = {"rvrt": ("deformable_groups", "attention_heads", "attention_window")}
"""Options that decide what a network computes, and that no shape shows."""

FAMILIES: dict[str, Callable[[Shapes, str], Iterator[Section]]] = {
    "model.0.weight": _chain,
    "recon_trunk.0.conv1.weight": _msrresnet1,
    "RRDB_trunk.0.RDB1.conv1.weight": _rrdbnet,
    "body.0.rdb1.conv1.weight": _basicsr_rrdbnet,
    "body.0.weight": _srvgg,
    "body.0.conv1.weight": _resnets,
    "body.0.body.0.weight": _resnets,
    _RCAN_KEY: _resnets,
    "m_head.weight": _drunet,
    "p.m_head.weight": _usrnet,
    "layers.0.residual_group.blocks.0.attn.relative_position_bias_table": _swinir,
    "stage8.0.1.weight": _vrt,
    "deform_align.backward_1.proj_q.1.weight": _rvrt,
    "backward_trunk.main.0.weight": _basicvsr,
}


def _enlargements(*scales: int) -> list[Section]:
    return [{"scale": scale, "upsample_mode": mode} for scale in scales for mode in get_args(UpsampleMode)]


def _numbers(shapes: Shapes, pattern: str, rank: int | None = None) -> list[int]:
    """The numbers that `pattern` captures in the keys, of tensors with `rank` axes if that is given."""
    keys = (key for key, shape in shapes.items() if rank in (None, len(shape)))
    return sorted({int(match[1]) for key in keys if (match := re.fullmatch(pattern, key))})

"""`network_g` and `network_d`."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from kairkit.config.basicsr.kinds import Kind
from kairkit.config.basicsr.sections import Section
from kairkit.config.user_code import is_reference

_WIDTHS = "num_in_ch num_out_ch num_feat"
_EDSR = f"{_WIDTHS} num_block upscale res_scale img_range rgb_mean"
_SWINIR = (
    "img_size in_chans embed_dim depths num_heads window_size mlp_ratio drop_path_rate use_checkpoint upscale "
    "img_range upsampler resi_connection"
)
# By their name: ours, and the arguments.
_GENERATORS = {
    "RRDBNet": ("BasicSR_RRDBNet", f"{_WIDTHS} num_block num_grow_ch"),
    "SRVGGNetCompact": ("SRVGGNetCompact", f"{_WIDTHS} num_conv upscale act_type"),
    "MSRResNet": ("MSRResNet", f"{_WIDTHS} num_block upscale"),
    "EDSR": ("EDSR", _EDSR),
    "RCAN": ("RCAN", f"{_EDSR} num_group squeeze_factor"),
    "SwinIR": ("swinir", _SWINIR),
}
_DISCRIMINATORS = {
    "UNetDiscriminatorSN": ("UNetDiscriminatorSN", "num_in_ch num_feat skip_connection"),
    "VGGStyleDiscriminator": ("VGGStyleDiscriminator", "num_in_ch num_feat input_size"),
}
_ONLY_IN_SPANDRELS_SWINIR = ("patch_size", "qkv_bias", "qk_scale", "drop_rate", "attn_drop_rate", "ape", "patch_norm")
_NOWHERE = ("Baseline", "BaselineLocal", "ECBSR", "NAFSSR", "RIDNet", "Restormer")
_OWN = 'Name your copy of its class as "file.py:Name".'
# The argument that sets the enlargement, and its default. A network is not told the file's `scale`.
_ENLARGEMENT = {
    **dict.fromkeys(("SRVGGNetCompact", "MSRResNet", "EDSR", "RCAN"), ("upscale", 4)),
    **dict.fromkeys(("SwinIR", "HAT"), ("upscale", 2)),
    "RRDBNet": ("scale", 4),
}
_Batch = Annotated[list[PositiveInt], Field(min_length=4, max_length=4)]


def translate(top: Section, kind: Kind, trains: bool) -> None:
    block = top.section("network_g", required=True)
    name = block.need("type", str, "")
    _scale(top, block, name)
    block.put("netG", {})
    if is_reference(name) or (name in _GENERATORS and block.values.keys().isdisjoint(_ONLY_IN_SPANDRELS_SWINIR)):
        _as_ours(block, "netG", name, _GENERATORS)
    elif name in _NOWHERE:
        block.fault("type", f'neither kairkit nor spandrel has "{name}". {_OWN}')
        block.rest()
    else:
        _through_spandrel(block, name)
    if kind.pads and name not in ("SwinIR", "HAT"):  # those two do so themselves
        block.put("test.pad_to", block.need("window_size", PositiveInt), "window_size")

    if kind.is_gan and trains:
        block = top.section("network_d", required=True)
        block.put("netD", {})
        if is_reference(name := str(block.values.get("type"))) or block.choose("type", _DISCRIMINATORS, _OWN):
            _as_ours(block, "netD", name, _DISCRIMINATORS)
    elif trains:
        top.without_effect(f"with {kind.name}", "network_d")
    top.ignore("network_d")


def _scale(top: Section, block: Section, name: str) -> None:
    key, default = _ENLARGEMENT.get(name, (None, None))
    enlargement = key and block.get(key, PositiveInt, default)
    scale = top.copy("scale", "scale", PositiveInt, enlargement or 1)
    if enlargement and enlargement != scale:
        given = "" if key and key in block else " by default"
        block.fault(key, f"is {enlargement}{given}, but the top-level scale is {scale}.")


def _as_ours(block: Section, section: str, name: str, known: dict[str, tuple[str, str]]) -> None:
    block.ignore("type")
    if name in known:
        name, arguments = known[name]
        block.takes_any_key = False
    keys = block.rest() if is_reference(name) else arguments.split()
    block.put((section, "net_type"), name, "type")
    for key in keys:
        block.copy(key, (section, key))


def _through_spandrel(block: Section, name: str) -> None:
    block.put("netG.net_type", "spandrel", "type")
    block.put("netG.architecture", "NAFNet" if name == "NAFNetLocal" else name, "type")
    if name == "NAFNetLocal":
        block.put("netG.train_size", block.get("train_size", _Batch, [1, 3, 256, 256])[2:], "train_size")
        if block.get("fast_imp", bool):
            block.fault("fast_imp", "is not supported: it gives other results. Remove it for the exact means.")
    arguments: dict[str, Any] = {}
    if name in _ENLARGEMENT:
        key, default = _ENLARGEMENT[name]
        arguments[key] = block.get(key, PositiveInt, default)
    block.put("netG.arguments", arguments | block.rest())

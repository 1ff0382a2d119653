"""From a `netG` or `netD` section to a network."""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

import pydantic
from torch import nn

from models.initialization import InitOptions, init_weights, initialize
from models.loss_perceptual import VGGFeatureExtractor
from utils.utils_errors import InputError, UnknownName
from utils.utils_registry import Registry, is_reference
from utils.utils_schema import Block, Declaration, Options, signature_options

__all__ = ["DISCRIMINATORS", "NETWORKS", "build_network", "define_D", "define_F", "define_G", "init_weights"]

_SCALE_ARGUMENTS = ("upscale", "sf")
_FRAMEWORK_KEYS = {"net_type", "scale", *InitOptions.model_fields}


class GeneratorInitOptions(InitOptions):
    unused_keys = frozenset({"scale", "gc", "ng", "reduction", "act_mode", "upsample_mode", "downsample_mode", "bias"})


class DiscriminatorInitOptions(InitOptions):
    unused_keys = frozenset({"in_nc", "base_nc", "act_mode", "n_layers", "norm_type"})


@functools.cache
def _network_options(factory: Any) -> type[Options]:
    """The options of a signature, with the defaults that differ in an option file (`option_defaults`)."""
    options = signature_options(factory)
    fields = options.model_fields
    defaults = {name: None for name in _SCALE_ARGUMENTS if name in fields and fields[name].is_required()}
    changed: dict[str, Any] = {
        key: (fields[key].rebuild_annotation(), pydantic.Field(default, description=fields[key].description))
        for key, default in (defaults | getattr(factory, "option_defaults", {})).items()
        if key in fields
    }
    return pydantic.create_model(options.__name__, __base__=options, **changed) if changed else options


def _declarations(init_options: type[InitOptions], factory: Any) -> Iterator[Declaration]:
    yield Block((), _network_options(factory))
    yield Block((), init_options)


NETWORKS = Registry(
    "network",
    {
        "dncnn": "models.network_dncnn:DnCNN",
        "fdncnn": "models.network_dncnn:FDnCNN",
        "ircnn": "models.network_dncnn:IRCNN",
        "ffdnet": "models.network_ffdnet:FFDNet",
        "srmd": "models.network_srmd:SRMD",
        "dpsr": "models.network_dpsr:MSRResNet_prior",
        "msrresnet0": "models.network_msrresnet:MSRResNet0",
        "msrresnet1": "models.network_msrresnet:MSRResNet1",
        "rrdb": "models.network_rrdb:RRDB",
        "rrdbnet": "models.network_rrdbnet:RRDBNet",
        "imdn": "models.network_imdn:IMDN",
        "drunet": "models.network_unet:UNetRes",
        "usrnet": "models.network_usrnet:USRNet",
        "swinir": "models.network_swinir:SwinIR",
        "spandrel": "models.network_spandrel:SpandrelNetwork",
    },
    functools.partial(_declarations, GeneratorInitOptions),
)
DISCRIMINATORS = Registry(
    "discriminator",
    {
        "discriminator_patchgan": "models.network_discriminator:Discriminator_PatchGAN",
        "discriminator_unet": "models.network_discriminator:Discriminator_UNet",
        "discriminator_vgg_96": "models.network_discriminator:Discriminator_VGG_96",
        "discriminator_vgg_128": "models.network_discriminator:Discriminator_VGG_128",
        "discriminator_vgg_192": "models.network_discriminator:Discriminator_VGG_192",
        "discriminator_vgg_128_SN": "models.network_discriminator:Discriminator_VGG_128_SN",
    },
    functools.partial(_declarations, DiscriminatorInitOptions),
)


def define_G(opt: Mapping[str, Any]) -> nn.Module:
    """The bare network of `opt["netG"]`, initialised if the options are for training."""
    block = _given(opt.get("netG")) | _given({"scale": opt.get("scale")})
    network = build_network(block)
    if opt.get("is_train"):
        initialize(network, InitOptions.read(block, where="netG"))
    return network


def define_D(opt: Mapping[str, Any]) -> nn.Module:
    """The bare, initialised network of `opt["netD"]`."""
    block = {"net_type": "discriminator_patchgan"} | _given(opt.get("netD"))
    network = build_network(block, DISCRIMINATORS)
    initialize(network, InitOptions.read(block, where="netD"))
    return network


def define_F(opt: Mapping[str, Any], use_bn: bool = False) -> nn.Module:
    """Frozen VGG19 up to conv5_4."""
    vgg_path = (opt.get("train") or {}).get("F_vgg_path")
    return VGGFeatureExtractor(49 if use_bn else 34, vgg_path=vgg_path, use_bn=use_bn)


def build_network(block: Mapping[str, Any], registry: Registry = NETWORKS) -> nn.Module:
    """The network that `block` names, as its constructor leaves it.

    Its `spec` is a block of plain JSON that builds the same architecture again. A network that learns its
    architecture from a file gives the options for that in `resolved_options`.
    """
    section = "netD" if registry is DISCRIMINATORS else "netG"
    block = _given(block)
    if "net_type" not in block:
        raise InputError(f"{section}.net_type: is required. Built in: {', '.join(registry.entries)}.")
    name = block["net_type"]
    try:
        factory = registry.resolve(name)
    except UnknownName as error:
        raise UnknownName(f"{section}.net_type: {error}") from None

    values = _option_values(factory, block, section)
    argument_of = {key: argument for argument, key in getattr(factory, "option_names", {}).items()}
    try:
        network = factory(**{argument_of.get(key, key): value for key, value in values.items()})
    except ValueError as error:
        raise InputError(f"{section} ({name}): {error}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{section}.net_type: {name} gives a {type(network).__name__}, not a torch.nn.Module.")

    spec = {"net_type": _portable_name(name, registry), **getattr(network, "resolved_options", values)}
    vars(network)["spec"] = plain_json(spec)
    return network


def plain_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` as they come back from JSON, without those that it cannot hold, such as a default that is a class."""
    plain = {}
    for key, value in values.items():
        try:
            plain[key] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            continue
    return plain


def _option_values(factory: Any, block: dict[str, Any], section: str) -> dict[str, Any]:
    """Every option that `factory` takes, with its effective value."""
    options = _network_options(factory)
    from_scale = {name: block.get("scale") for name in _SCALE_ARGUMENTS if name in options.model_fields}
    values = dict(options.read(from_scale | block, where=section))
    parameters = inspect.signature(factory).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        # A subclass that hands its keywords on still needs the scale that its parent asks for.
        withheld = _FRAMEWORK_KEYS - set(getattr(factory, "option_names", {}).values())
        values = {key: value for key, value in block.items() if key not in withheld} | values
    return values


def _portable_name(name: str, registry: Registry) -> str:
    """The name in one spelling, and without the folder of a user's file."""
    if not is_reference(name):
        return next(known for known in registry.entries if known.lower() == name.lower())
    source, _, attribute = name.rpartition(":")
    return f"{PureWindowsPath(source).name}:{attribute}"  # splits at either kind of slash


def _given(block: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (block or {}).items() if value is not None}

"""From a `netG` or `netD` section to a network."""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import pydantic
from torch import nn

from kairkit.config.registry import Declaration, Registry
from kairkit.config.schema import Block, Options, signature_options
from kairkit.core.errors import InputError, UnknownName, is_out_of_memory
from kairkit.nn.initialization import InitOptions, init_weights, initialize
from kairkit.nn.scaling import SCALE_OPTIONS, take_input_scale
from kairkit.weights.addresses import STARTING_WEIGHTS

from .backbones import names_backbone, without_download
from .loss_perceptual import VGGFeatureExtractor
from .starting_weights import if_at_hand, names_starting_weights

__all__ = [
    "CLASSIFIERS",
    "DISCRIMINATORS",
    "NETWORKS",
    "VIDEO_NETWORKS",
    "build_network",
    "define_D",
    "define_F",
    "define_G",
    "init_weights",
    "network_declarations",
    "registry_of",
]

_SCALE_ARGUMENTS = ("upscale", "sf")
_FILLED_IN = (*_SCALE_ARGUMENTS, "num_classes")
_FRAMEWORK_KEYS = {"net_type", "scale", *InitOptions.model_fields}


class GeneratorInitOptions(InitOptions):
    unused_keys = frozenset({"scale", "gc", "ng", "reduction", "act_mode", "upsample_mode", "downsample_mode", "bias"})


class BasicSRInitOptions(InitOptions):
    unused_keys = frozenset({"scale"})


class DiscriminatorInitOptions(InitOptions):
    unused_keys = frozenset({"in_nc", "base_nc", "act_mode", "n_layers", "norm_type"})


@functools.cache
def _network_options(factory: Any) -> type[Options]:
    """The options of a signature, with the defaults that differ in an option file (`option_defaults`)."""
    options = signature_options(factory)
    fields = options.model_fields
    defaults = {name: None for name in _FILLED_IN if name in fields and fields[name].is_required()}
    changed: dict[str, Any] = {
        key: (fields[key].rebuild_annotation(), pydantic.Field(default, description=fields[key].description))
        for key, default in (defaults | getattr(factory, "option_defaults", {})).items()
        if key in fields
    }
    return pydantic.create_model(options.__name__, __base__=options, **changed) if changed else options


def _declarations(init_options: type[InitOptions], factory: Any) -> Iterator[Declaration]:
    """The keys that KAIR's files carry for all networks pass in silence, unless this one's options are BasicSR's."""
    yield Block((), _network_options(factory))
    yield Block((), BasicSRInitOptions if getattr(factory, "has_basicsr_options", False) else init_options)


network_declarations = functools.partial(_declarations, GeneratorInitOptions)
"""What a task's own `Registry` of generators declares: the constructor's arguments and the initialisation."""


def _restorer_declarations(factory: Any) -> Iterator[Declaration]:
    yield from network_declarations(factory)
    yield from (Block((), options) for options in _scale_options(factory))


def _scale_options(factory: Any) -> list[type[Options]]:
    """Those whose keys are not the network's own."""
    own = _network_options(factory).model_fields.keys()
    return [options for options in SCALE_OPTIONS if own.isdisjoint(options.model_fields)]


VIDEO_NETWORKS = Registry(
    "video network",
    {
        "vrt": "kairkit.models.network_vrt:VRT",
        "rvrt": "kairkit.models.network_rvrt:RVRT",
        "basicvsr": "kairkit.models.network_basicvsr:BasicVSR",
        "align_merge": "kairkit.models.network_align_merge:AlignMerge",
    },
    network_declarations,
)
NETWORKS = Registry(
    "network",
    {
        "dncnn": "kairkit.models.network_dncnn:DnCNN",
        "fdncnn": "kairkit.models.network_dncnn:FDnCNN",
        "ircnn": "kairkit.models.network_dncnn:IRCNN",
        "ffdnet": "kairkit.models.network_ffdnet:FFDNet",
        "srmd": "kairkit.models.network_srmd:SRMD",
        "dpsr": "kairkit.models.network_dpsr:MSRResNet_prior",
        "msrresnet0": "kairkit.models.network_msrresnet:MSRResNet0",
        "msrresnet1": "kairkit.models.network_msrresnet:MSRResNet1",
        "rrdb": "kairkit.models.network_rrdb:RRDB",
        "rrdbnet": "kairkit.models.network_rrdbnet:RRDBNet",
        "imdn": "kairkit.models.network_imdn:IMDN",
        "compact": "kairkit.models.network_compact:CompactSR",
        "symmetric": "kairkit.models.network_symmetric:SymmetricSR",
        "drunet": "kairkit.models.network_unet:UNetRes",
        "usrnet": "kairkit.models.network_usrnet:USRNet",
        "swinir": "kairkit.models.network_swinir:SwinIR",
        "BasicSR_RRDBNet": "kairkit.models.network_rrdbnet:BasicSRRRDBNet",
        "SRVGGNetCompact": "kairkit.models.network_srvgg:SRVGGNetCompact",
        "MSRResNet": "kairkit.models.network_msrresnet:MSRResNet",
        "EDSR": "kairkit.models.network_edsr:EDSR",
        "RCAN": "kairkit.models.network_edsr:RCAN",
        "spandrel": "kairkit.models.network_spandrel:SpandrelNetwork",
    },
    _restorer_declarations,
    elsewhere=dict.fromkeys(VIDEO_NETWORKS.entries, '"model": "vrt"'),
)
CLASSIFIERS = Registry(
    "classifier", {"classifier": "kairkit.models.network_classifier:Classifier"}, network_declarations
)
DISCRIMINATORS = Registry(
    "discriminator",
    {
        "discriminator_patchgan": "kairkit.models.network_discriminator:Discriminator_PatchGAN",
        "discriminator_unet": "kairkit.models.network_discriminator:Discriminator_UNet",
        "discriminator_vgg_96": "kairkit.models.network_discriminator:Discriminator_VGG_96",
        "discriminator_vgg_128": "kairkit.models.network_discriminator:Discriminator_VGG_128",
        "discriminator_vgg_192": "kairkit.models.network_discriminator:Discriminator_VGG_192",
        "discriminator_vgg_128_SN": "kairkit.models.network_discriminator:Discriminator_VGG_128_SN",
        "UNetDiscriminatorSN": "kairkit.models.network_discriminator:UNetDiscriminatorSN",
        "VGGStyleDiscriminator": "kairkit.models.network_discriminator:VGGStyleDiscriminator",
    },
    functools.partial(_declarations, DiscriminatorInitOptions),
)


def registry_of(net_type: object) -> Registry:
    """The one that has this generator built in, or else that of the image networks."""
    return next((known for known in (CLASSIFIERS, VIDEO_NETWORKS) if str(net_type).lower() in known.entries), NETWORKS)


def define_G(opt: Mapping[str, Any], registry: Registry | None = None, **derived: Any) -> nn.Module:
    """The bare network of `opt["netG"]`, initialised if the options are for training.

    `derived` are options that the task works out, for the network to take unless the file gives them; `num_classes`
    is always one. If `path` names weights, as in a test or a resume, no part of the network needs first weights of its
    own: a pretrained backbone is not downloaded, and a missing `spynet_path` is passed over. Likewise in a profile.
    """
    given = _given(opt.get("netG")) | _given({"scale": opt.get("scale")})
    if classes := (opt.get("meta") or {}).get("classes"):
        derived.setdefault("num_classes", len(classes))
    registry = registry or registry_of(given.get("net_type"))
    block = derived | given
    paths = opt.get("path") or {}
    if (path := paths.get("pretrained_netG")) and (not opt.get("is_train") or _is_checkpoint(path, paths)):
        block = _as_trained(block, registry, path)
    needs_no_start = opt.get("architecture_only") or any(paths.get(key) for key in STARTING_WEIGHTS)
    network = build_network(block, registry, download=not needs_no_start)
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


def build_network(block: Mapping[str, Any], registry: Registry = NETWORKS, *, download: bool = True) -> nn.Module:
    """The network that `block` names, as its constructor leaves it.

    Its `spec` is a block of plain JSON that builds the same architecture again, without any other file. A network
    that learns its architecture from a file gives the options for that in `resolved_options`.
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
    offline = _offline_backbones(factory, values)
    files = [key for key, field in _network_options(factory).model_fields.items() if names_starting_weights(field)]
    if not download:
        values |= offline | {key: if_at_hand(values[key]) for key in files}
    argument_of = {key: argument for argument, key in getattr(factory, "option_names", {}).items()}
    try:
        network = factory(**{argument_of.get(key, key): value for key, value in values.items()})
    except ValueError as error:
        raise InputError(f"{section} ({name}): {error}") from error
    except (RuntimeError, MemoryError, TypeError, OverflowError) as error:
        uncountable = any(isinstance(value, int) and value > 2**31 for value in values.values())
        if not (is_out_of_memory(error) or (uncountable and registry.built_in(name))):
            raise
        raise InputError(f"{section} ({name}): its weights alone do not fit into memory. Lower its sizes.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{section}.net_type: {name} gives a {type(network).__name__}, not a torch.nn.Module.")

    spec = {"net_type": _portable_name(name, registry), **getattr(network, "resolved_options", values)}
    spec |= {key: backbone | {"name": _without_folder(backbone["name"])} for key, backbone in offline.items()}
    spec |= dict.fromkeys(files)
    scale: dict[str, Any] = {}
    for options in _scale_options(factory) if registry is NETWORKS else ():
        if not any(hasattr(network, key) for key in options.model_fields):
            scale |= options.read(block, where=section).model_dump(exclude_defaults=True)
    take_input_scale(network, scale)
    vars(network)["spec"] = plain_json(spec | scale)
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


def _is_checkpoint(path: str, paths: Mapping[str, Any]) -> bool:
    return Path(path).parent == Path(paths.get("models") or path)


def _as_trained(block: dict[str, Any], registry: Registry, path: str) -> dict[str, Any]:
    """A built-in network may have to build the weights of an earlier format otherwise than its options say."""
    factory = registry.resolve(name) if (name := registry.built_in(block.get("net_type"))) else None
    with suppress(InputError):  # building and loading come next, and say what is wrong
        return getattr(factory, "section_as_trained", lambda *_: block)(block, path)
    return block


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


def _offline_backbones(factory: Any, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The options that name a backbone, each as a section that downloads nothing."""
    fields = _network_options(factory).model_fields
    return {key: without_download(values[key]) for key, field in fields.items() if names_backbone(field)}


def _portable_name(name: str, registry: Registry) -> str:
    """The name in one spelling, and without the folder of a user's file."""
    return registry.built_in(name) or _without_folder(name)


def _without_folder(name: str) -> str:
    source, colon, attribute = name.rpartition(":")
    return PureWindowsPath(source).name + colon + attribute  # splits at either kind of slash


def _given(block: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (block or {}).items() if value is not None}

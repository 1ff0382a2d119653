"""The `netG` section for weights that do not describe themselves.

Each family of networks proposes the sections that the keys suggest. Those are built on the meta device, and the one
with exactly the file's keys and shapes is the answer. What keys cannot show is taken from the published checkpoints,
with a notice; where those do not settle it, the user is asked.
"""

import importlib.util
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from kairkit.core.errors import InputError, some
from kairkit.core.files import StrPath
from kairkit.weights.files import Misfit, Weights, read_weights
from kairkit.weights.folding import fold_batchnorm
from kairkit.weights.keys import stored_state
from kairkit.weights.layouts import renamings

from .parts.proposals import FAMILIES, UNTOLD, Section, Shapes
from .select_network import build_network, registry_of

logger = logging.getLogger("train")

_ASK = "Describe the network in the netG section of an option file, and pass that with --opt."
_UNSTORED = ("num_batches_tracked", "attn_mask", "spynet.mean", "spynet.std")

# What no key shows, beyond the activation.
_ASSUMED = {
    "dncnn": "it predicts the noise (FDnCNN, which predicts the image, has one more input channel)",
    "ircnn": "it is dilated (a 7-layer DnCNN has the same keys)",
    "fdncnn": "its last input channel is the noise level",
    "dpsr": "its last input channel is the noise level",
    "EDSR": "res_scale is {res_scale:g} (0.1 goes with width 256), with the usual img_range and rgb_mean",
    "RCAN": "res_scale is 1, with the usual img_range and rgb_mean",
    "swinir": "img_range is {img_range:g} (255 goes with window 7, for JPEG)",
}


def inferred_section(tensors: Mapping[str, Tensor], path: str) -> Section:
    """`infer_network` for the tensors of the file `path`, ready to be built."""
    try:
        section = infer_network(tensors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return section | {"checkpoint": path} if section["net_type"] == "spandrel" else section


def infer_network(tensors: Mapping[str, Tensor]) -> Section:
    """The section for one of our networks or, failing that, for one of spandrel's. Raises InputError if in doubt."""
    fitting = _built_in_sections(tensors)
    if len(fitting) > 1:
        raise InputError(f"These weights fit several networks: {_differences(fitting)}. {_ASK}")
    if not fitting:
        return _ask_spandrel(tensors)

    section = fitting[0]
    if untold := UNTOLD.get(section["net_type"]):
        raise InputError(
            f"The keys and shapes give netG: {json.dumps(section)}, but they do not show {some(untold)}. "
            f"The published weights have the defaults of those. {_ASK}"
        )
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


@contextmanager
def naming_what_fits(path: StrPath, param_key: str | None) -> Iterator[None]:
    """Where a file holds another network than the one that it is loaded into, say which."""
    try:
        yield
    except Misfit as error:
        sections = _sections_of(read_weights(path, param_key))
        if not sections:
            raise
        raise Misfit(f"{error}\nThe file holds {' or '.join(map(_as_options, sections[:2]))}.") from error


def _sections_of(weights: Weights) -> list[Section]:
    options = (weights.description or {}).get("options", {})
    described = [spec for name, spec in options.items() if name.startswith("net") and spec]
    if sections := described or _built_in_sections(weights.tensors) or list(_discriminators(weights.tensors)):
        return sections
    with suppress(InputError):
        _recognised_by_spandrel(weights.tensors)
        return [{"net_type": "spandrel", "checkpoint": "<this file>"}]
    return []


def _as_options(section: Section) -> str:
    scale = section.get("scale") or section.get("upscale")
    rest = {key: value for key, value in section.items() if key not in ("scale", "upscale")}
    return json.dumps(rest) + (f' at "scale": {scale}' if scale else "")


def _discriminators(tensors: Mapping[str, Tensor]) -> Iterator[Section]:
    for net_type, first, other in (
        ("UNetDiscriminatorSN", "conv0.weight", "conv8.weight_orig"),
        ("VGGStyleDiscriminator", "conv0_0.weight", "bn4_1.weight"),
    ):
        if first in tensors and other in tensors and tensors[first].ndim == 4:
            size = {"input_size": 256} if "conv5_0.weight" in tensors else {}
            yield {"net_type": net_type, "num_in_ch": tensors[first].shape[1], "num_feat": len(tensors[first]), **size}


def _built_in_sections(tensors: Mapping[str, Tensor]) -> list[Section]:
    shapes = _without_holder({key: tuple(getattr(tensor, "shape", ())) for key, tensor in tensors.items()})
    # Without a trace of normalisation, the file may still come from a network whose BatchNorm was folded.
    norms = _normalisation(shapes)
    return _fitting(shapes, norms) or ([] if norms else _fitting(shapes, "B", folded=True))


def _without_holder(shapes: Shapes) -> Shapes:
    """Drop a prefix that all keys share: other trainers keep the network in an attribute, such as `generator`."""
    while len(shapes) > 1 and len({key.partition(".")[0] for key in shapes}) == 1 and not shapes.keys() & FAMILIES:
        shapes = {key.partition(".")[2]: shape for key, shape in shapes.items()}
    return shapes


def _fitting(shapes: Shapes, norm: str, folded: bool = False) -> list[Section]:
    try:
        proposals = [section for key, family in FAMILIES.items() if key in shapes for section in family(shapes, norm)]
    except (LookupError, ArithmeticError, TypeError, ValueError):  # one telltale key, in some other network
        return []
    stored = {key: shape for key, shape in shapes.items() if not key.endswith(_UNSTORED)}
    return [
        {key: value for key, value in section.items() if key not in UNTOLD.get(section["net_type"], ())}
        for section in proposals
        if stored in _shapes_of(section, folded)
    ]


def _shapes_of(section: Section, folded: bool) -> list[Shapes]:
    """In each of the network's layouts."""
    try:
        with torch.device("meta"):
            network = build_network(section, registry_of(section["net_type"]))
    except InputError:
        return []
    if folded:
        fold_batchnorm(network)
    states = (renaming.outward(stored_state(network)) for renaming in renamings(network))
    return [{key: tuple(tensor.shape) for key, tensor in state.items()} for state in states]


def _differences(sections: list[Section]) -> str:
    shared = {key: value for key, value in sections[0].items() if all(other.get(key) == value for other in sections)}
    variants = (json.dumps({key: value for key, value in each.items() if key not in shared}) for each in sections)
    return f"{json.dumps(shared)} with {' or '.join(variants)}"


def _ask_spandrel(tensors: Mapping[str, Tensor]) -> Section:
    descriptor = _recognised_by_spandrel(tensors)
    from .network_spandrel import options_of

    logger.info(f"spandrel recognises the weights as {descriptor.architecture.name}, x{descriptor.scale}.")
    return {"net_type": "spandrel", **options_of(descriptor)}


def _recognised_by_spandrel(tensors: Mapping[str, Tensor]) -> Any:
    unknown = f"These weights, with keys such as {some(tensors, 3)}, fit no built-in network"
    if importlib.util.find_spec("spandrel") is None:
        raise InputError(f"{unknown}. The 'spandrel' extra recognises many more, such as HAT, DAT and SPAN. {_ASK}")
    from .network_spandrel import recognise

    descriptor = recognise(tensors)
    # spandrel takes any plain stack of convolutions for a DnCNN.
    if descriptor is None or descriptor.architecture.id == "DnCNN":
        raise InputError(f"{unknown}, and none of spandrel's. {_ASK}")
    return descriptor


def _normalisation(shapes: Shapes) -> str:
    """The first letter of `act_mode`, if the weights hold a normalisation."""
    if any(key.endswith("running_var") for key in shapes):
        return "B"
    return "I" if any(key.endswith("weight") and len(shape) == 1 for key, shape in shapes.items()) else ""

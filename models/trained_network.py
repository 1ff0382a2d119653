"""A network from its file of weights alone, such as a teacher."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from kairkit.config.user_code import references_in
from kairkit.core.errors import InputError, some
from kairkit.weights.addresses import local_file
from kairkit.weights.description import require_same_network
from kairkit.weights.files import load_weights, read_weights

from .infer_network import inferred_section
from .select_network import build_network, registry_of

logger = logging.getLogger("train")


def trained_network(name: str, network: nn.Module | None, opt: Mapping[str, Any]) -> nn.Module:
    """With the weights of a file or an address. By default it is the network that they describe, or that fits them."""
    if not name:
        raise InputError("load_frozen() got no file of weights. Set the option that names it.")
    path = local_file(name, bare_names=True)
    weights = read_weights(path)
    description = weights.description or {}
    theirs, ours = ((side.get("meta") or {}).get("classes") for side in (description, opt))
    if theirs and ours and theirs != ours:
        logger.warning(f"The outputs of {path} stand for {some(theirs)}, but this run's classes are {some(ours)}.")
    if network is None:
        section = description.get("options", {}).get("netG")
        if reference := next(references_in(section or {}), None):
            raise InputError(f"{path} needs {reference}, and code is never run on a file's word. Pass the network too.")
        section = section or inferred_section(weights.tensors, path)
        network = build_network(section, registry_of(section["net_type"]), download=False)
    require_same_network(network, path)
    load_weights(network, path)
    return network

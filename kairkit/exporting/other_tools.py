"""Whether the tools that read weights through spandrel would run an exported file as its source runs."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from kairkit.core.errors import raise_if_out_of_memory
from kairkit.nn.limits import limits_of

_TOOLS = "spandrel, through which chaiNNer and ComfyUI read weights,"
_SIDE, _TOLERANCE = 64, 1e-3

logger = logging.getLogger("train")


def try_in_spandrel(path: Path, network: nn.Module, say: Callable[[str], object], advice: str = "") -> None:
    """It sees only the tensors, and guesses any option that their shapes do not tell."""
    if not (channels := limits_of(network).in_channels):
        return
    if importlib.util.find_spec("spandrel") is None:
        say("With the 'spandrel' extra, the export would also be tried as chaiNNer and ComfyUI read it.")
        return
    spandrel = importlib.import_module("spandrel")
    image = torch.rand(1, channels, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            opened = spandrel.ModelLoader().load_from_file(path)
            theirs = opened.eval()(image)
            difference = float((theirs - network(image).clamp(0, 1)).abs().max())
    except Exception as error:  # a file that it half recognises fails in any way
        raise_if_out_of_memory(error)
        logger.warning(f"{_TOOLS} cannot run this file.{advice}")
        return
    if difference <= _TOLERANCE:
        say(f"{_TOOLS} gives the same output.")
    else:
        logger.warning(
            f"{_TOOLS} gives another output, by up to {difference:.2g} of white. It cannot see those options of netG "
            "that change no tensor's shape."
        )

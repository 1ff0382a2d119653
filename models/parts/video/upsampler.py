"""The enlarging layers of VRT and RVRT."""

from torch import nn

from ..layers import upsampling_factors
from .frames import FrameConv, FrameShuffle, numbered

HEAD_WIDTH = 64


def upsampler(scale: int) -> nn.Module:
    """Of clips with `HEAD_WIDTH` channels."""
    factors = upsampling_factors(scale)
    layers: dict[int, nn.Module] = {}
    for step, factor in enumerate(factors):
        widen = FrameConv(HEAD_WIDTH, HEAD_WIDTH * factor**2)
        layers.update(enumerate([widen, FrameShuffle(factor), nn.LeakyReLU(0.1)], start=5 * step))
    return numbered(layers | {5 * len(factors): FrameConv(HEAD_WIDTH, HEAD_WIDTH)})

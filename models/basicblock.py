"""KAIR's blocks under KAIR's names, for network files that say `import models.basicblock as B`, and our own layers.

Both have a `conv` and a `ResBlock`, with other arguments. A call that is valid for ours, which were released under this
name first, keeps its meaning. Any other call is KAIR's.

    conv(in_nc, out_nc, kernel_size=3, *, bias=True, dilation=1)    one convolution that keeps the size
    ResBlock(nc, act_mode, *, bias=True)                            where `act_mode` is a string

So `conv(64, 64)` is a bare convolution, and KAIR's default has to be spelt out: `conv(64, 64, mode="CBR")`.
"""

import inspect
from abc import ABC
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from kairkit.core.lending import lent_names
from kairkit.nn.padding import pad_to_multiple

from .parts import layers
from .parts.blocks import letters, residual
from .parts.blocks.attention import ESA, CALayer, NonLocalBlock2D, RCABlock, RCAGroup
from .parts.blocks.conditional import ConditionalBatchNorm2d
from .parts.blocks.distillation import CFRB, IMDBlock
from .parts.blocks.letters import sequential
from .parts.blocks.resampling import (
    PixelUnShuffle,
    downsample_avgpool,
    downsample_maxpool,
    downsample_strideconv,
    pixel_unshuffle,
    upsample_convtranspose,
    upsample_pixelshuffle,
    upsample_upconv,
)
from .parts.blocks.residual import RRDB, ConcatBlock, ResidualDenseBlock_5C, ShortcutBlock
from .parts.layers import (
    ActMode,
    DenseBlock,
    DownsampleMode,
    ResidualInResidual,
    Shortcut,
    UpsampleMode,
    activation,
    chain,
    conv_act,
    downsample,
    enlarging_tail,
    local_reach,
    plain_stack,
    residual_trunk,
    start_small,
    upsample,
    upsampling_factors,
)

__all__ = [  # noqa: RUF022
    "conv", "ResBlock",
    # KAIR's
    "sequential", "ShortcutBlock", "ConcatBlock", "ResidualDenseBlock_5C", "RRDB", "IMDBlock", "CFRB", "ESA", "CALayer",
    "RCABlock", "RCAGroup", "NonLocalBlock2D", "ConditionalBatchNorm2d", "pixel_unshuffle", "PixelUnShuffle",
    "upsample_pixelshuffle", "upsample_upconv", "upsample_convtranspose",
    "downsample_strideconv", "downsample_maxpool", "downsample_avgpool",
    # What a file may count on after `import *` from KAIR's
    "torch", "nn", "F", "OrderedDict",
    # Ours
    "ActMode", "UpsampleMode", "DownsampleMode", "chain", "activation", "conv_act", "upsample", "downsample",
    "upsampling_factors", "plain_stack", "residual_trunk", "enlarging_tail", "local_reach", "pad_to_multiple",
    "start_small", "Shortcut", "DenseBlock", "ResidualInResidual",
]  # fmt: skip

__getattr__ = lent_names(__name__)  # the blocks that a fork has added


def _either(released: Callable, kairs: Callable, suits: Callable[[dict[str, Any]], bool]) -> Callable[..., Any]:
    """`released` for a call that fits its signature with arguments that it `suits`, and `kairs` for any other.

    The result shows the signature of `kairs`, and holds the other as its attribute `released`.
    """
    signature = inspect.signature(released)

    @wraps(kairs, assigned=("__name__", "__qualname__", "__doc__"))  # with this `__module__`, pickle finds it
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            is_released = suits(signature.bind(*args, **kwargs).arguments)
        except TypeError:
            is_released = False
        return (released if is_released else kairs)(*args, **kwargs)

    vars(either)["released"] = released
    return either


conv = _either(layers.conv, letters.conv, lambda given: not isinstance(given.get("kernel_size"), Sequence))


class ResBlock(residual.ResBlock, ABC):
    """A branch added to its input: `ResBlock(64, 64, mode="CRC")` as in KAIR, or `ResBlock(64, "R")`."""

    reach = layers.ResBlock.reach  # of two 3 x 3 convolutions

    def _init_as_released(self, nc: int, act_mode: str, *, bias: bool = True) -> None:
        super(residual.ResBlock, self).__init__()
        block = layers.ResBlock(nc, act_mode, bias=bias)
        self.res, self.last_norm = block.res, block.last_norm

    __init__ = _either(_init_as_released, residual.ResBlock.__init__, lambda given: isinstance(given["act_mode"], str))


ResBlock.register(layers.ResBlock)  # `isinstance(layer, ResBlock)` also finds the blocks of the built-in networks

"""Chains of layers, spelt with one letter for each."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

Size = int | tuple[int, int]
Padding = Any  # a `Size`, and for a plain convolution also "same" or "valid"


def sequential(*args: Any) -> Any:
    """The layers in turn, numbered flat: inner chains are spliced in, None is left out, a lone layer gets no number."""
    if len(args) == 1 and not isinstance(args[0], OrderedDict):
        return args[0]
    layers: list[nn.Module] = []
    for part in args:
        if isinstance(part, nn.Module):
            # `children` gives a layer once, however often its chain holds it. Saved files are numbered that way.
            layers += part.children() if isinstance(part, nn.Sequential) else [part]
        elif part is not None:
            raise ValueError(f"sequential takes each layer as an argument of its own, not a {type(part).__name__}")
    return nn.Sequential(*layers)


def conv(
    in_channels: int = 64,
    out_channels: int = 64,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Padding = 1,
    bias: bool = True,
    mode: str = "CBR",
    negative_slope: float = 0.2,
) -> nn.Module:
    """One layer for each letter of `mode`.

    C, T: convolution, transposed convolution. Each one goes from `in_channels` to `out_channels`.
    B, I: BatchNorm, InstanceNorm, of `out_channels`.
    R, L: ReLU, Leaky ReLU, in place. r, l: the same, leaving their input as it is.
    2, 3, 4: pixel shuffle by that factor. U, u, v: nearest-neighbour enlargement by 2, 3, 4.
    M, A: maximum, average over `kernel_size` with `stride`, unpadded.
    """
    shape = (in_channels, out_channels, kernel_size, stride, padding)
    layers: dict[str, Callable[[], nn.Module]] = {
        "C": partial(nn.Conv2d, *shape, bias=bias),
        "T": partial(nn.ConvTranspose2d, *shape, bias=bias),
        "B": partial(nn.BatchNorm2d, out_channels, eps=1e-4, momentum=0.9),
        "I": partial(nn.InstanceNorm2d, out_channels, affine=True),
        **{letter: partial(nn.ReLU, inplace=letter.isupper()) for letter in "Rr"},
        **{letter: partial(nn.LeakyReLU, negative_slope, inplace=letter.isupper()) for letter in "Ll"},
        **{digit: partial(nn.PixelShuffle, int(digit)) for digit in "234"},
        **{letter: partial(nn.Upsample, scale_factor=factor) for factor, letter in enumerate("Uuv", start=2)},
        "M": partial(nn.MaxPool2d, kernel_size, stride),
        "A": partial(nn.AvgPool2d, kernel_size, stride),
    }
    for letter in mode:
        if letter not in layers:
            raise ValueError(f'each letter of mode "{mode}" must be one of {", ".join(layers)}, not "{letter}"')
    return sequential(*(layers[letter]() for letter in mode))

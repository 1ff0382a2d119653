"""Blocks that join a branch to their input."""

import torch
from torch import Tensor, nn

from ..layers import Shortcut
from .letters import Padding, Size, conv


class ShortcutBlock(Shortcut):
    def __init__(self, submodule: nn.Module) -> None:  # for the argument's name
        super().__init__(submodule)


class ConcatBlock(nn.Module):
    def __init__(self, submodule: nn.Module) -> None:
        super().__init__()
        self.sub = submodule

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.sub(x)], dim=1)


class ResBlock(nn.Module):
    """The layers that `mode` spells, added to the input."""

    def __init__(
        self,
        in_channels: int = 64,
        out_channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CRC",
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        letters = branch_letters(in_channels, out_channels, mode)
        self.res = conv(in_channels, out_channels, kernel_size, stride, padding, bias, letters, negative_slope)
        self.last_norm = last_norm_of("res", letters)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.res(x)


class ResidualDenseBlock_5C(nn.Module):
    """Five convolutions, each fed all earlier features. Four add `gc` channels; the fifth lacks the last letter."""

    def __init__(
        self,
        nc: int = 64,
        gc: int = 32,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CR",
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            conv(nc + i * gc, gc, kernel_size, stride, padding, bias, mode, negative_slope) for i in range(4)
        )
        self.conv5 = conv(nc + 4 * gc, nc, kernel_size, stride, padding, bias, mode[:-1], negative_slope)
        self.last_norm = last_norm_of("conv5", mode[:-1])

    def forward(self, x: Tensor) -> Tensor:
        features = [x, self.conv1(x)]
        for layer in (self.conv2, self.conv3, self.conv4):
            features.append(layer(torch.cat(features, dim=1)))
        return 0.2 * self.conv5(torch.cat(features, dim=1)) + x


class RRDB(nn.Module):
    """Three dense blocks inside one more skip (Wang et al., ESRGAN, 2018)."""

    def __init__(
        self,
        nc: int = 64,
        gc: int = 32,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Padding = 1,
        bias: bool = True,
        mode: str = "CR",
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        self.RDB1, self.RDB2, self.RDB3 = (
            ResidualDenseBlock_5C(nc, gc, kernel_size, stride, padding, bias, mode, negative_slope) for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return 0.2 * self.RDB3(self.RDB2(self.RDB1(x))) + x


def branch_letters(in_channels: int, out_channels: int, mode: str) -> str:
    """`mode` for a branch beside a skip. An activation at its start must not overwrite what the skip carries."""
    if in_channels != out_channels:
        raise ValueError(
            f"a residual block needs equal in_channels and out_channels, not {in_channels} and {out_channels}"
        )
    if not mode:
        raise ValueError("a residual block needs at least one letter in its mode")
    return mode[0].lower() + mode[1:] if mode[0] in "RL" else mode


def last_norm_of(branch: str, letters: str) -> str | None:
    """The name of the branch's last normalisation, for the option `last_gamma`."""
    places = [place for place, letter in enumerate(letters) if letter in "BI"]
    if not places:
        return None
    return f"{branch}.{places[-1]}" if len(letters) > 1 else branch

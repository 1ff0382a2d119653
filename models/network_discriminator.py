"""Discriminators. All return raw logits."""

from collections import OrderedDict
from itertools import pairwise
from typing import Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils import spectral_norm  # not the parametrisation: checkpoints hold this one's keys

from kairkit.core.errors import InputError

from .parts.layers import ActMode, activation, conv


class _VGGDiscriminator(nn.Module):
    """One score for an image of a fixed size (Ledig et al., SRGAN, 2017).

    Args:
        in_nc: Channels of the image.
        base_nc: Width of the first level. The classifier does not grow with it, so the nominal size needs 64.
        ac_type: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
    """

    option_names = {"ac_type": "act_mode"}
    size: int
    levels = 5

    def __init__(self, in_nc: PositiveInt = 3, base_nc: PositiveInt = 64, ac_type: ActMode = "BL") -> None:
        super().__init__()
        first, *rest = _vgg_convolutions(in_nc, base_nc, self.levels)
        self.features = nn.Sequential(first)
        for layer in rest:
            self.features.extend([layer, *activation(ac_type, layer.out_channels)])
        self.feature_count = 512 * (self.size >> self.levels) ** 2
        self.classifier = nn.Sequential(nn.Linear(self.feature_count, 100), nn.LeakyReLU(0.2), nn.Linear(100, 1))

    def forward(self, x: Tensor) -> Tensor:
        # Below this size the convolutions themselves would fail.
        features = self.features(x).flatten(1) if min(x.shape[-2:]) >> self.levels else None
        if features is None or features.shape[1] != self.feature_count:
            raise _wrong_size(self, x, f"{self.size} x {self.size} patches (with base_nc 64)")
        return self.classifier(features)


class Discriminator_VGG_96(_VGGDiscriminator):
    size = 96


class Discriminator_VGG_128(_VGGDiscriminator):
    size = 128


class Discriminator_VGG_192(_VGGDiscriminator):
    size = 192
    levels = 6


class Discriminator_VGG_128_SN(nn.Module):
    """One score for a 128 x 128 colour image, with spectral normalisation in every layer."""

    def __init__(self) -> None:
        super().__init__()
        for index, layer in enumerate(_vgg_convolutions(3, 64, levels=5)):
            self.add_module(f"conv{index}", spectral_norm(layer))
        self.linear0 = spectral_norm(nn.Linear(512 * 4 * 4, 100))
        self.linear1 = spectral_norm(nn.Linear(100, 1))

    def forward(self, x: Tensor) -> Tensor:
        if (x.shape[-2] // 32) * (x.shape[-1] // 32) != 4 * 4:
            raise _wrong_size(self, x, "128 x 128 patches")
        for index in range(10):
            x = _act(getattr(self, f"conv{index}")(x))
        return self.linear1(_act(self.linear0(x.flatten(1))))


class Discriminator_PatchGAN(nn.Module):
    """A map of scores, each for one patch (Isola et al., pix2pix, 2017).

    Args:
        input_nc: Channels of the image.
        ndf: Width of the first layer. It doubles with each layer, up to 512.
        n_layers: Number of layers that halve the size.
        norm_type: `batch`, `instance`, `spectral`, `batchspectral`, `instancespectral` or `none`.
    """

    option_names = {"input_nc": "in_nc", "ndf": "base_nc"}

    def __init__(
        self, input_nc: PositiveInt = 3, ndf: PositiveInt = 64, n_layers: PositiveInt = 3, norm_type: str = "spectral"
    ) -> None:
        super().__init__()
        if norm_type not in ("", "none") and not any(word in norm_type for word in ("batch", "instance", "spectral")):
            raise ValueError(f'norm_type must name batch, instance or spectral, or be "none", not "{norm_type}"')

        def convolution(in_nc: int, out_nc: int, stride: int) -> nn.Module:
            layer = nn.Conv2d(in_nc, out_nc, 4, stride, padding=2)
            nn.init.normal_(layer.weight, std=0.02)
            return spectral_norm(layer) if "spectral" in norm_type else layer

        def norm(nc: int) -> nn.Module:
            if "batch" not in norm_type:
                return nn.InstanceNorm2d(nc) if "instance" in norm_type else nn.Identity()
            layer = nn.BatchNorm2d(nc)
            nn.init.normal_(layer.weight, mean=1, std=0.02)
            return layer

        widths = [ndf, *(min(ndf << level, 512) for level in range(1, n_layers + 1))]
        stages = [nn.Sequential(convolution(input_nc, ndf, 2), nn.LeakyReLU(0.2, inplace=True))]
        for level, (before, after) in enumerate(pairwise(widths), start=1):
            stride = 2 if level < n_layers else 1
            stages.append(nn.Sequential(convolution(before, after, stride), norm(after), nn.LeakyReLU(0.2, True)))
        stages.append(nn.Sequential(convolution(widths[-1], 1, 1)))
        self.model = nn.Sequential(OrderedDict((f"child{index}", stage) for index, stage in enumerate(stages)))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class Discriminator_UNet(nn.Module):
    """A score for each pixel (Wang et al., Real-ESRGAN, 2021). Height and width must be multiples of 8.

    Args:
        input_nc: Channels of the image.
        ndf: Width of the first level.
        skip_connection: Add each level's features on the way back up.
    """

    option_names = {"input_nc": "in_nc", "ndf": "base_nc"}

    def __init__(self, input_nc: PositiveInt = 3, ndf: PositiveInt = 64, skip_connection: bool = True) -> None:
        super().__init__()
        self.skip_connection = skip_connection
        widths = [ndf, 2 * ndf, 4 * ndf, 8 * ndf]
        self.conv0 = conv(input_nc, ndf)
        self.conv1, self.conv2, self.conv3 = (
            spectral_norm(nn.Conv2d(upper, lower, 4, 2, 1, bias=False)) for upper, lower in pairwise(widths)
        )
        self.conv4, self.conv5, self.conv6 = (
            spectral_norm(conv(lower, upper, bias=False)) for lower, upper in pairwise(reversed(widths))
        )
        self.conv7, self.conv8 = (spectral_norm(conv(ndf, ndf, bias=False)) for _ in range(2))
        self.conv9 = conv(ndf, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-2] % 8 or x.shape[-1] % 8:
            raise _wrong_size(self, x, "patches whose sides are multiples of 8")
        x = _act(self.conv0(x))
        skips = []
        for down in (self.conv1, self.conv2, self.conv3):
            skips.append(x)
            x = _act(down(x))
        for up in (self.conv4, self.conv5, self.conv6):
            x = _act(up(F.interpolate(x, scale_factor=2, mode="bilinear")))
            x = x + skips.pop() if self.skip_connection else x
        return self.conv9(_act(self.conv8(_act(self.conv7(x)))))


class UNetDiscriminatorSN(Discriminator_UNet):
    """`discriminator_unet` with BasicSR's arguments.

    Args:
        num_in_ch: Channels of the image.
        num_feat: Width of the first level.
        skip_connection: Add each level's features on the way back up.
    """

    has_basicsr_options = True
    option_names = {}

    def __init__(self, num_in_ch: PositiveInt = 3, num_feat: PositiveInt = 64, skip_connection: bool = True) -> None:
        super().__init__(num_in_ch, num_feat, skip_connection)


class VGGStyleDiscriminator(nn.Module):
    """One score for an image of a fixed size, in BasicSR's keys.

    Args:
        num_in_ch: Channels of the image.
        num_feat: Width of the first level.
        input_size: The side of the image.
    """

    has_basicsr_options = True

    def __init__(
        self, num_in_ch: PositiveInt = 3, num_feat: PositiveInt = 64, input_size: Literal[128, 256] = 128
    ) -> None:
        super().__init__()
        self.input_size = input_size
        levels = 5 if input_size == 128 else 6
        for index, layer in enumerate(_vgg_convolutions(num_in_ch, num_feat, levels)):
            self.add_module(f"conv{index // 2}_{index % 2}", layer)
            if index:
                layer.bias = None
                self.add_module(f"bn{index // 2}_{index % 2}", nn.BatchNorm2d(layer.out_channels))
        self.linear1 = nn.Linear(8 * num_feat * 4 * 4, 100)
        self.linear2 = nn.Linear(100, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-2:] != (self.input_size, self.input_size):
            raise _wrong_size(self, x, f"{self.input_size} x {self.input_size} patches")
        first, *body, _, _ = self.children()
        x = _act(first(x))
        for convolution, norm in zip(body[::2], body[1::2]):
            x = _act(norm(convolution(x)))
        return self.linear2(_act(self.linear1(x.flatten(1))))


def _vgg_convolutions(in_nc: int, base_nc: int, levels: int) -> list[nn.Conv2d]:
    """Two for each level: one widens, and one halves the size."""
    widths = [in_nc, *(base_nc << min(level, 3) for level in range(levels))]
    return [
        layer for before, after in pairwise(widths) for layer in (conv(before, after), nn.Conv2d(after, after, 4, 2, 1))
    ]


def _act(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2, inplace=True)


def _wrong_size(network: nn.Module, x: Tensor, wanted: str) -> InputError:
    return InputError(
        f"netD: {type(network).__name__} takes {wanted}, not {x.shape[-2]} x {x.shape[-1]}. "
        'Change the training set\'s H_size, or use "discriminator_patchgan", which takes any size.'
    )

"""ResNet (He et al., CVPR 2016) as a backbone, with torchvision's key names."""

from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from kairkit.weights.folding import fold_batchnorm

from .base import Backbone
from .quantization import Rounding, quantize


class Variant(NamedTuple):
    tensorflow: bool = False
    folded: bool = False
    rounded: bool = False


VARIANTS = {
    "default": Variant(),
    "fused": Variant(folded=True),
    "quant": Variant(folded=True, rounded=True),
    "tf": Variant(tensorflow=True),
    "tf_fused": Variant(tensorflow=True, folded=True),
}

_BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_TF_STATISTICS = [value / 255 for value in (123.68, 116.78, 103.94)], [1 / 255] * 3


class ResNet(Backbone):
    """`BackboneOptions` explains the arguments."""

    def __init__(
        self,
        depth: int = 50,
        width: int = 64,
        stem: Literal["imagenet", "cifar"] = "imagenet",
        variant: str = "default",
        stride_on: Literal["3x3", "1x1"] = "3x3",
        padding: Literal["pool only", "all"] = "pool only",
        bn_eps: float = 1e-5,
        scales: Literal["tensor", "channel"] = "channel",
        calibration_batches: int = 16,
    ) -> None:
        tensorflow, folded, rounded = VARIANTS[variant]
        super().__init__(*(_TF_STATISTICS if tensorflow else ()))
        same, large = tensorflow and padding == "all", stem == "imagenet"
        self.pad1, self.conv1 = _convolution(3, width, *((7, 2) if large else (3, 1)), same)
        self.bn1 = nn.BatchNorm2d(width, bn_eps)
        pool = nn.Sequential(SamePadding(3, 2, float("-inf")), nn.MaxPool2d(3, 2))
        self.maxpool = (pool if tensorflow else nn.MaxPool2d(3, 2, 1)) if large else nn.Identity()

        channels, self._large_stem = width, large
        self._layout = {2: width} if large else {}
        for stage, count in enumerate(_BLOCKS_PER_STAGE[depth]):
            blocks, inner = [], width * 2**stage
            for index in range(count):
                stride = 2 if stage and not index else 1
                layers = _bottleneck(inner, stride, stride_on) if depth >= 50 else [(inner, 3, stride), (inner, 3, 1)]
                blocks.append(Block(channels, layers, same, bn_eps))
                channels = layers[-1][0]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self._layout[(4 if large else 1) * 2**stage] = channels
        self.num_features = channels

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        if folded:  # by the same code as a trained network, so that their keys agree
            fold_batchnorm(self)
        self.rounding = Rounding(scales == "channel", calibration_batches) if rounded else None
        if self.rounding:
            quantize(self, self.rounding)

    @property
    def stage_layout(self) -> dict[int, int]:
        return self._layout

    def stages(self, x: Tensor) -> list[Tensor]:
        x = F.relu(self.bn1(self.conv1(self.pad1(self.normalize(x)))), inplace=True)
        maps = [x] if self._large_stem else []
        x = self.maxpool(x)
        for number in range(1, 5):
            x = getattr(self, f"layer{number}")(x)
            maps.append(x)
        return maps


class Block(nn.Module):
    """A basic or bottleneck block, from the channels, kernel size and stride of each convolution in its branch."""

    def __init__(self, in_channels: int, layers: list[tuple[int, int, int]], same: bool, eps: float) -> None:
        super().__init__()
        self.depth = len(layers)
        self.last_norm = f"bn{self.depth}"
        channels = in_channels
        for number, (width, kernel, stride) in enumerate(layers, 1):
            pad, conv = _convolution(channels, width, kernel, stride, same)
            for name, layer in {"pad": pad, "conv": conv, "bn": nn.BatchNorm2d(width, eps)}.items():
                self.add_module(f"{name}{number}", layer)
            channels = width
        stride = max(stride for *_, stride in layers)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or channels != in_channels:
            projection = nn.Conv2d(in_channels, channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(channels, eps))

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for number in range(1, self.depth + 1):
            pad, conv, bn = (getattr(self, f"{name}{number}") for name in ("pad", "conv", "bn"))
            branch = bn(conv(pad(branch)))
            branch = F.relu(branch if number < self.depth else branch + self.downsample(x), inplace=True)
        return branch


class SamePadding(nn.Module):
    """TensorFlow's "SAME": enough for ceil(size / stride) outputs, with an odd pixel going after the image."""

    def __init__(self, kernel: int, stride: int, value: float = 0.0) -> None:
        super().__init__()
        self.kernel, self.stride, self.value = kernel, stride, value

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (self.kernel - 1 - (x.shape[axis] - 1) % self.stride for axis in (2, 3))
        return F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2), value=self.value)


def _bottleneck(width: int, stride: int, stride_on: str) -> list[tuple[int, int, int]]:
    first, second = (stride, 1) if stride_on == "1x1" else (1, stride)
    return [(width, 1, first), (width, 3, second), (4 * width, 1, 1)]


def _convolution(in_channels: int, width: int, kernel: int, stride: int, same: bool) -> tuple[nn.Module, nn.Conv2d]:
    """The padding and the convolution. "SAME" differs from symmetric padding only where a kernel strides."""
    uneven = same and stride > 1 and kernel > 1
    conv = nn.Conv2d(in_channels, width, kernel, stride, 0 if uneven else kernel // 2, bias=False)
    return SamePadding(kernel, stride) if uneven else nn.Identity(), conv

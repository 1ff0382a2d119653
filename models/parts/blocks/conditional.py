"""Normalisation that depends on a sample's class."""

from torch import Tensor, nn


class ConditionalBatchNorm2d(nn.Module):
    """BatchNorm with a scale and a shift for each class. They start near 1, and at 0."""

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.bn = nn.BatchNorm2d(num_features, affine=False)
        self.embed = nn.Embedding(num_classes, 2 * num_features)
        scales, shifts = self.embed.weight.detach().chunk(2, dim=1)
        nn.init.normal_(scales, mean=1, std=0.02)
        nn.init.zeros_(shifts)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` holds the class of each sample, (N,)."""
        scale, shift = self.embed(y)[:, :, None, None].chunk(2, dim=1)
        return scale * self.bn(x) + shift

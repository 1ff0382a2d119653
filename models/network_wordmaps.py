"""Word maps: grounding for sets too small to train ZSGNet."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.core.errors import InputError

from .backbones import BackboneSpec, build_backbone
from .parts.anchors import cell_centres

_FEATURE_LENGTH = 4.0  # beside places within -1 and 1, so that words learn looks sooner than places
_PLACE_TERMS = 5  # y, x, their squares, and 1


class WordMaps(nn.Module):
    """Each word is a linear filter on a frozen backbone's features and on the cell's place. A phrase adds its words'.

    Args:
        backbone: The image encoder, with `"frozen": true`: a plain transformer of timm's, or any with feature maps.
        n_words: Size of the vocabulary. Taken from the data.
        use_img: False leaves only the places: the image-blind control.
    """

    onnx_obstacle = "its input is a phrase as well as an image"

    def __init__(self, backbone: BackboneSpec, n_words: PositiveInt = 1, use_img: bool = True) -> None:
        super().__init__()
        self.use_img = use_img
        self.backbone = build_backbone(backbone)
        if any(parameter.requires_grad for parameter in self.backbone.parameters()):
            raise ValueError('only the words train, so give the backbone as {"name": ..., "frozen": true}.')
        channels = self.backbone.num_features if self._transformer() else self.backbone.stage_channels[-1]
        self.embedding = nn.Embedding(1 + n_words, channels + _PLACE_TERMS, padding_idx=0)
        nn.init.zeros_(self.embedding.weight)  # a rare word would keep most of a random start

    def forward(self, features: Tensor, words: Tensor) -> Tensor:
        """For each cell, the logit that it lies in the phrase's box: N x h x w. `features` are from `see`."""
        centres = cell_centres(features.shape[1], features.shape[2], features.device)
        places = torch.cat([centres, centres**2, torch.ones_like(centres[..., :1])], dim=-1)
        looks, where = self.embedding(words).sum(dim=1).split([features.shape[-1], _PLACE_TERMS], dim=1)
        seen = torch.einsum("nhwc,nc->nhw", features, looks)
        return seen * self.use_img + torch.einsum("hwc,nc->nhw", places, where)

    def see(self, images: Tensor) -> Tensor:
        """The backbone's last map, with vectors of one length: N x h x w x C. Training does not change it."""
        if transformer := self._transformer():
            try:
                (last,) = transformer.forward_intermediates(
                    self.backbone.normalize(images), indices=1, norm=True, intermediates_only=True
                )
            except AssertionError as error:  # how transformers refuse a size
                raise InputError(f"resize_img: does not suit the backbone. {error}") from error
        else:
            last = self.backbone.stages(images)[-1]
        return _FEATURE_LENGTH * F.normalize(last.permute(0, 2, 3, 1), dim=-1)

    def _transformer(self) -> Any:
        """timm's model, if it is a plain transformer. That has no stages, but its patches form a map."""
        model = getattr(self.backbone, "model", None)
        return model if hasattr(model, "num_prefix_tokens") and hasattr(model, "forward_intermediates") else None

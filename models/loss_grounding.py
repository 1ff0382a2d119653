"""ZSGNet's losses, on the anchors' scores and on the offsets of those that match, and the loss of word maps."""

import pydantic
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from kairkit.config.schema import Options
from kairkit.core.ranks import get_world_size, reduce_sum

from .parts.anchors import coverage, encode, iou


class GroundingLossOptions(Options):
    matching_threshold: float = Field(0.6, ge=0, le=1)
    """An anchor is positive if its IoU with the box is above this. The best anchor always is."""
    use_multi: bool = True
    """False: only the best anchor is positive."""
    use_focal: bool = True
    """False: plain binary cross-entropy."""
    use_softmax: bool = False
    """Cross-entropy over the anchors instead. Needs `use_multi` false."""
    alpha: float = Field(0.25, ge=0, le=1)
    """Weight of the negatives in the focal loss. Positives get the rest: the reverse of RetinaNet."""
    gamma: NonNegativeFloat = 2
    """Exponent of the focal loss."""
    lamb_reg: NonNegativeFloat = 1
    """Weight of the box loss."""

    @pydantic.model_validator(mode="after")
    def _softmax_has_one_answer(self) -> "GroundingLossOptions":
        if self.use_softmax and self.use_multi:
            raise ValueError("use_softmax: has one right anchor for each phrase, so set use_multi to false.")
        return self


def grounding_losses(
    offsets: Tensor, scores: Tensor, anchors: Tensor, boxes: Tensor, options: GroundingLossOptions
) -> dict[str, Tensor]:
    """From N x A x 4 offsets, N x A logits, A x 4 anchors and N x 4 true boxes. Every rank calls this together."""
    overlaps = iou(boxes[:, None], anchors)
    best = overlaps.argmax(dim=1)
    positive = ((overlaps > options.matching_threshold) & options.use_multi).scatter(1, best[:, None], True)

    errors = F.smooth_l1_loss(offsets, encode(boxes[:, None], anchors), reduction="none").sum(dim=2)
    box_loss = ((errors * positive).sum(dim=1) / positive.sum(dim=1)).mean()
    score_loss = F.cross_entropy(scores, best) if options.use_softmax else _focal_loss(scores, positive, options)
    return {"score_loss": score_loss, "box_loss": options.lamb_reg * box_loss}


def map_loss(maps: Tensor, boxes: Tensor) -> Tensor:
    """One less the soft IoU of N x h x w logits with N x 4 true boxes, so a small box counts as much as a large one."""
    found, true = maps.sigmoid(), coverage(boxes, *maps.shape[1:])
    shared = (found * true).sum(dim=(1, 2))
    return 1 - (shared / ((found + true).sum(dim=(1, 2)) - shared)).mean()


def _focal_loss(scores: Tensor, positive: Tensor, options: GroundingLossOptions) -> Tensor:
    weights = None
    if options.use_focal:
        p = scores.detach().sigmoid()
        weights = torch.where(
            positive, (1 - options.alpha) * (1 - p) ** options.gamma, options.alpha * p**options.gamma
        )
    total = F.binary_cross_entropy_with_logits(scores, positive.type_as(scores), weights, reduction="sum")
    # With the mean count of all ranks, the mean of their gradients is that of the whole batch.
    return total / (reduce_sum(positive.sum()) / get_world_size())

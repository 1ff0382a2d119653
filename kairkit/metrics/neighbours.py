"""Judging an encoder's features by their nearest neighbours."""

import math

import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 1024


def knn_accuracy(features: Tensor, labels: Tensor, k: int, temperature: float) -> float:
    """The share of N x D features, in percent, that the `k` nearest of the others vote into the right class.

    A vote weighs exp(cosine / `temperature`). NaN if there are no others, or a feature is not finite.
    """
    if len(features) < 2 or not features.isfinite().all():
        return math.nan
    features, correct = F.normalize(features.float(), dim=1), 0
    for start in range(0, len(features), _QUERIES_AT_ONCE):
        cosines = features[start : start + _QUERIES_AT_ONCE] @ features.T
        cosines.diagonal(start).fill_(-math.inf)  # an image is no neighbour of itself
        nearest = cosines.topk(min(k, len(features) - 1))
        weights = (nearest.values / temperature).softmax(1).cpu()  # a GPU would add the votes in any order
        votes = weights.new_zeros(len(weights), int(labels.max()) + 1)
        votes.scatter_add_(1, labels[nearest.indices.cpu()], weights)
        correct += int((votes.argmax(1) == labels[start : start + _QUERIES_AT_ONCE]).sum())
    return 100 * correct / len(features)

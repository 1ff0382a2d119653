"""Contrastive losses, and the exchange between ranks that gives them their negatives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.core.ranks import get_rank, get_world_size


class Contrast(NamedTuple):
    loss: Tensor
    top1: Tensor
    """How often the positive scores above every negative, in percent."""


def nt_xent(embeddings: Tensor, temperature: float) -> Contrast:
    """SimCLR's loss for B x V x D embeddings: V views of each of this rank's B images. Every rank must call it.

    The mean is over all ordered pairs of views of one image, and a pair's negatives are the views of every other
    image on every rank. Averaged over ranks, loss and gradient are those of one process on the joined batch.
    """
    own = F.normalize(embeddings.float(), dim=-1)
    batch, views, _ = own.shape
    everyone = gather(own)
    scores = torch.einsum("iad,jbd->iajb", own / temperature, everyone)  # anchor's image and view, then the other's
    images = torch.arange(len(everyone), device=own.device)
    same_image = images[get_rank() * batch :][:batch, None] == images
    negatives = scores.masked_fill(same_image[:, None, :, None], torch.finfo(scores.dtype).min).flatten(2)
    within = own @ own.mT / temperature
    positives = torch.stack([within.roll(-shift, 2).diagonal(dim1=1, dim2=2) for shift in range(1, views)], dim=-1)
    return _contrast(positives, negatives)


def info_nce(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float) -> Contrast:
    """MoCo's loss for unit vectors: each of B x D queries against its own key and K x D negatives."""
    queries = queries / temperature
    return _contrast((queries * keys).sum(-1, keepdim=True), queries @ negatives.T)


def require_whole_batch(opt: Mapping[str, Any]) -> None:
    """Refuse the options under which `nt_xent` would have fewer negatives than the batch size promises, or none."""
    if (opt["train"].get("accumulation_steps") or 1) > 1:
        raise InputError(
            "train.accumulation_steps: would leave each part of the batch with only its own negatives, which is "
            'another loss. Lower dataloader_batch_size instead, spread it over more processes, or use "moco".'
        )
    if opt["datasets"]["train"].get("dataloader_batch_size") == 1:
        raise InputError("datasets.train.dataloader_batch_size: must be at least 2, as the others are the negatives.")


def gather(tensor: Tensor) -> Tensor:
    """Every rank's tensor, joined along the first axis in rank order. Gradients flow back to their owners."""
    return _Gather.apply(tensor) if get_world_size() > 1 else tensor


def _contrast(positives: Tensor, negatives: Tensor) -> Contrast:
    """The mean of -log(e^p / (e^p + sum of e^n)). The last axis holds an anchor's positives, and its negatives."""
    loss = F.softplus(negatives.logsumexp(-1, keepdim=True) - positives).mean()
    with torch.no_grad():
        return Contrast(loss, 100 * (positives > negatives.amax(-1, keepdim=True)).float().mean())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        joined = tensor.new_empty(get_world_size(), *tensor.shape)
        dist.all_gather(list(joined), tensor.contiguous())
        return joined.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)  # every rank's loss has used this rank's slice
        return total.chunk(get_world_size())[get_rank()]

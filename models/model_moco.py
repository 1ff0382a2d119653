"""MoCo (He et al., 2020): G encodes a view as a query, which must pick its own key out of a queue of earlier ones."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from kairkit.config.schema import Block, Options
from kairkit.core import ranks
from kairkit.core.copies import copy_of
from kairkit.core.errors import InputError
from kairkit.engine.gate import gated
from kairkit.optim.ema import update_average

from .loss_contrastive import gather, info_nce
from .model_contrastive import ModelContrastive

logger = logging.getLogger("train")


class MoCoOptions(Options):
    temperature: PositiveFloat = 0.2
    """Cosines are divided by this."""
    queue_size: PositiveInt = 65536
    """Earlier keys that serve as negatives. Keep it well below the number of images."""
    key_momentum: float = Field(0.999, ge=0, le=1)
    """The share of its weights that the key encoder keeps in a step."""
    key_batches: int = Field(4, ge=2)
    """The shuffled keys are encoded in at least this many parts over all ranks, each with its own BatchNorm
    statistics."""


class Queue(nn.Module):
    """A ring of unit vectors, at first random. `pointer` is the oldest."""

    keys: Tensor
    pointer: Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(size, dim), dim=1))
        self.register_buffer("pointer", torch.tensor(0))

    def push(self, keys: Tensor) -> None:
        size = len(self.keys)
        places = (self.pointer + torch.arange(len(keys), device=keys.device)) % size
        self.keys[places[-size:]] = keys[-size:]
        self.pointer.add_(len(keys)).remainder_(size)


class ModelMoCo(ModelContrastive):
    """The key encoder `netK` and `netQueue` move only in `after_update`, so a skipped step leaves them clean."""

    declarations = (*ModelContrastive.declarations, Block(("train",), MoCoOptions))

    def __init__(self, opt: dict[str, Any]) -> None:
        if opt.get("is_train") and opt.get("sync_batchnorm"):
            raise InputError(
                "sync_batchnorm: would give a query and its key the same statistics, which MoCo shuffles the keys to "
                "avoid. Set it to false."
            )
        super().__init__(opt)
        self.options = MoCoOptions.read(self.opt_train, where="train")
        self._keys: list[Tensor] = []  # of all ranks, for each of this step's micro-batches
        if self.is_train:
            encoder: Any = self.get_bare_model(self.netG)
            self.netK = self.model_to_device(copy_of(encoder).requires_grad_(False))
            self.netQueue = Queue(self.options.queue_size, encoder.dim).to(self.device)
            images = (opt.get("meta") or {}).get("images")
            if images and self.options.queue_size >= images:
                logger.warning(
                    f"train.queue_size is {self.options.queue_size:,} for {images:,} images, so an image's own old "
                    "keys will be among its negatives. Keep it well below the number of images."
                )

    def load(self) -> None:
        super().load()
        if self.is_train and not self.state.has_loaded(key_encoder := self.get_bare_model(self.netK)):
            update_average(key_encoder, self.get_bare_model(self.netG), 0)

    def compute_losses(self) -> dict[str, Tensor]:
        views = self.views()
        if views.shape[1] != 2:
            raise InputError(f"datasets.train.views: MoCo takes 2 views of each image, not {views.shape[1]}.")
        queries = F.normalize(self.netG(views[:, 0]), dim=1)
        keys = self.encode_keys(views[:, 1])
        self._keys = [*self._keys, keys][-self.stepper.parts :]
        own_keys = keys.split(len(queries))[ranks.get_rank()]
        loss, top1 = info_nce(queries, own_keys, self.netQueue.keys, self.options.temperature)
        return {"G_loss": loss, "positive_top1": top1}

    @torch.no_grad()
    def encode_keys(self, images: Tensor) -> Tensor:
        """The keys of all ranks, in order. Each is normalised among other images than its query was."""
        rank, world_size = ranks.get_dist_info()
        images = gather(images)
        order = torch.randperm(len(images), device=images.device)
        ranks.copy_from_main([order])
        share = images[order.chunk(world_size)[rank]]
        gpus = len(self.stepper.devices)  # DataParallel cuts each part again, and BatchNorm needs two images
        parts = min(-(-self.options.key_batches // (world_size * gpus)), max(len(share) // (2 * gpus), 1))
        shuffled = gather(torch.cat([self.netK(part) for part in share.tensor_split(parts)]))
        return F.normalize(shuffled[order.argsort()], dim=1)

    @gated
    @torch.no_grad()
    def after_update(self, current_step: int) -> None:
        self.netQueue.push(torch.cat(self._keys))  # into buffers, which the guard puts back after a spoilt step
        self._keys = []
        # Parameters alone: the key encoder's statistics follow its own passes.
        self.stepper.guard.gate.lerp_(
            [*self.netK.parameters()], [*self.netG.parameters()], 1 - self.options.key_momentum
        )
        super().after_update(current_step)

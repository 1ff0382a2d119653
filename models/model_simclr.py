"""SimCLR (Chen et al., 2020): each view must pick out the other views of its image from the whole batch."""

import logging
from typing import Any

from pydantic import PositiveFloat
from torch import Tensor

from kairkit.config.schema import Block, Options
from kairkit.core.ranks import get_world_size

from .loss_contrastive import nt_xent, require_whole_batch
from .model_contrastive import ModelContrastive

logger = logging.getLogger("train")


class SimCLROptions(Options):
    temperature: PositiveFloat = 0.5
    """Cosines are divided by this."""


class ModelSimCLR(ModelContrastive):
    declarations = (*ModelContrastive.declarations, Block(("train",), SimCLROptions))

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.options = SimCLROptions.read(self.opt_train, where="train")
        if self.is_train:
            require_whole_batch(opt)
            if len(self.stepper.devices) > 1 or (get_world_size() > 1 and not self.stepper.parallel.sync_batchnorm):
                logger.warning(
                    "BatchNorm's statistics differ from device to device, which tells an image's views from most "
                    'negatives and makes for poorer features. Set "dist" and "sync_batchnorm" to true.'
                )

    def compute_losses(self) -> dict[str, Tensor]:
        views = self.views()
        z = self.netG(views.flatten(0, 1)).unflatten(0, views.shape[:2])  # one batch, so one set of statistics
        loss, top1 = nt_xent(z, self.options.temperature)
        return {"G_loss": loss, "positive_top1": top1}

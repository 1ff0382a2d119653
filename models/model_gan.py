"""Restoration with an adversary: pixel, perceptual and adversarial losses for G, and a discriminator D."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pydantic
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from kairkit.config.registry import Choice
from kairkit.config.schema import Block, Options
from kairkit.engine.gate import gated
from kairkit.optim.optimizers import optimizer_declarations

from .loss_gan import GANLoss
from .loss_list import sharpened, sharpening_once
from .loss_perceptual import PerceptualLoss
from .model_plain import ModelPlain
from .parts.loading import ParamOptions
from .select_loss import LossOptions
from .select_network import DISCRIMINATORS, define_D

logger = logging.getLogger("train")

# KAIR's GAN trains with these values, whatever its option file says.
_FIXED_IN_KAIR = {
    **{f"{label}_optimizer_type": "adam" for label in "GD"},
    **{f"{label}_optimizer_betas": [0.9, 0.999] for label in "GD"},
    **{f"{label}_scheduler_type": "MultiStepLR" for label in "GD"},
    **dict.fromkeys(("G_optimizer_wd", "D_optimizer_wd", "G_optimizer_clipgrad"), 0),
    **dict.fromkeys(("G_regularizer_orthstep", "G_regularizer_clipstep"), 0),
}


class GANOptions(Options):
    gan_type: Literal["gan", "ragan", "lsgan", "wgan", "softplusgan", "hinge"]
    """The adversarial loss."""
    gan_relativistic: Literal["batch", "all"] | None = None
    """Judge each score against the other side's mean: over the batch, as `ragan` does by itself, or over all
    scores."""
    gan_real_label: float = 1
    """What D is to say of real images, with `gan`, `ragan` and `lsgan`."""
    gan_fake_label: float = 0
    """Likewise of G's images."""
    D_lossfn_weight: float
    """Factor on G's adversarial term. D's own loss is never scaled."""
    D_update_ratio: NonNegativeInt = 1
    """G is updated on every n-th step, D on all."""
    D_init_iters: NonNegativeInt = 0
    """G is not updated in this many first steps."""
    D_sharpen: bool = False
    """Show D sharpened targets as its real images."""
    F_lossfn_weight: float = 0
    """Factor on the perceptual loss. At 0, VGG19 is not loaded."""
    F_lossfn_type: Literal["l1", "l2", "mse"] = "l1"
    """The distance between VGG19's features."""
    F_feature_layer: NonNegativeInt | list[NonNegativeInt] = 34
    """The layer of VGG19's `features`, or a rising list of them."""
    F_weights: float | list[float] = 1.0
    """The weight of each listed layer, or one for all."""
    F_use_input_norm: bool = True
    """Standardise images with ImageNet's mean and deviation for VGG19."""
    F_use_range_norm: bool = False
    """Before that, map [-1, 1] to [0, 1]."""
    F_vgg_path: str | None = None
    """A file with VGG19's weights. By default torchvision fetches its own."""

    @pydantic.model_validator(mode="after")
    def _one_weight_a_layer(self) -> "GANOptions":
        layers, weights = self.F_feature_layer, self.F_weights
        if isinstance(layers, list) and isinstance(weights, list) and len(weights) not in (1, len(layers)):
            raise ValueError(f"F_weights: has {len(weights)} weights for the {len(layers)} layers of F_feature_layer.")
        return self


class DiscriminatorStartOptions(Options):
    pretrained_netD: str | None = None
    """Weights that D starts from."""
    pretrained_optimizerD: str | None = None
    """State that D's optimiser starts from, with `D_optimizer_reuse`."""


class ModelGAN(ModelPlain):
    """Each pass through D moves its statistics, so the number and order of the passes are part of the maths."""

    declarations = (
        *ModelPlain.declarations,
        Choice(("netD",), "net_type", DISCRIMINATORS, default="discriminator_patchgan"),
        Block(("path",), DiscriminatorStartOptions),
        Block(("train",), GANOptions),
        Block(("train",), ParamOptions, "D_param_"),
        *optimizer_declarations("D"),
    )
    trained = ("G", "D")
    _sharpens_real = _averages_all = False
    _G_term: GANLoss | None = None  # where G's side of the loss is not D's

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        if self.is_train:
            self.netD = self.model_to_device(define_D(opt))
            keys = [key for key, value in _FIXED_IN_KAIR.items() if self.opt_train.get(key) not in (None, value)]
            if keys and self.opt_train.get("G_losses") is None:  # a file with a list is none of KAIR's
                logger.info(f"Unlike in KAIR's GAN, these options take effect: {', '.join(keys)}.")

    def define_loss(self) -> None:
        options = GANOptions.read(self.opt_train, where="train")
        self.G_lossfn = self.F_lossfn = None
        losses = LossOptions.read(self.opt_train, "G_", "train")
        weights = [losses.lossfn_weight] if losses.losses is None else [entry["weight"] for entry in losses.entries]
        if any(weight > 0 for weight in weights):
            super().define_loss()
        elif any(weights):
            logger.warning("train.G_lossfn_weight is negative, which drops a GAN's pixel loss, also for ssim.")
        if options.F_lossfn_weight > 0:
            self.F_lossfn_weight = options.F_lossfn_weight
            perceptual = PerceptualLoss(
                options.F_feature_layer,
                options.F_weights,
                options.F_lossfn_type,
                options.F_use_input_norm,
                options.F_use_range_norm,
                options.F_vgg_path,
            )
            self.F_lossfn = self.loss_to_device(perceptual)
        self.D_lossfn = GANLoss(options.gan_type, options.gan_real_label, options.gan_fake_label).to(self.device)
        self.D_lossfn_weight = options.D_lossfn_weight
        self.D_update_ratio = options.D_update_ratio or 1
        self.D_init_iters = options.D_init_iters
        self._relativistic = options.gan_type == "ragan" or options.gan_relativistic is not None
        self._averages_all = options.gan_relativistic == "all"
        if options.gan_type == "hinge" and not self._relativistic:
            self._G_term = GANLoss("wgan")
        self._sharpens_real = options.D_sharpen

    @gated
    def optimize_parameters(self, current_step: int = 0) -> None:
        """Neither gradient depends on the other network's update, so both optimisers step together at the end."""
        train_G = current_step % self.D_update_ratio == 0 and current_step > self.D_init_iters
        with self.stepper.updating(current_step), sharpening_once():
            with torch.set_grad_enabled(train_G):
                self.netG_forward()
            if train_G:
                with _without_gradients(self.netD):
                    self.stepper.backward(self.generator_losses())
            self.stepper.backward(self.discriminator_losses(), log=False)

    def generator_losses(self) -> dict[str, Tensor]:
        losses, E = {}, self.standardized(self.E)
        if self.G_lossfn is not None:
            losses["G_loss"] = self.pixel_loss()
        if self.F_lossfn is not None:
            losses["F_loss"] = self.F_lossfn_weight * self.F_lossfn(E, self.standardized(self.H))
        if self._relativistic:
            real, fake = self.netD(self._real_images()), self.netD(E)
            term = (self.D_lossfn(real - self._mean(fake), False) + self.D_lossfn(fake - self._mean(real), True)) / 2
        else:
            term = (self._G_term or self.D_lossfn)(self.netD(E), True)
        return {**losses, "D_loss": self.D_lossfn_weight * term}

    def discriminator_losses(self) -> dict[str, Tensor]:
        E = self.standardized(self.E.detach())
        if self._relativistic:
            with torch.no_grad():
                fake_mean = self._mean(self.netD(E))
        real, fake = self.netD(self._real_images()), self.netD(E)
        self.stepper.log({"D_real": real.mean(), "D_fake": fake.mean()})
        if self._relativistic:
            real, fake = real - fake_mean, fake - self._mean(real.detach())
        share = 0.5 if self._relativistic else 1.0
        return {"real": share * self.D_lossfn(real, True), "fake": share * self.D_lossfn(fake, False)}

    def _mean(self, scores: Tensor) -> Tensor:
        return scores.mean() if self._averages_all else scores.mean(0)

    def _real_images(self) -> Tensor:
        H = self.standardized(self.H)
        return sharpened(H) if self._sharpens_real else H

    def describe_weights(self, network: nn.Module, label: str) -> dict[str, Any]:
        description = super().describe_weights(network, label)
        if type(self) is ModelGAN:  # its G runs without the adversary and its options; a subclass's may not
            description["options"]["model"] = "plain"
        return description


@contextmanager
def _without_gradients(network: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)

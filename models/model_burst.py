"""Burst denoising: G makes one image of several noisy shots, and can learn that from noisy shots alone."""

import logging
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from kairkit.config.registry import Registry
from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.inference.request import Request
from kairkit.inference.tiling import run_network
from kairkit.media import held
from kairkit.metrics.protocol import TestOptions, score_visuals
from kairkit.metrics.select import image_scores
from kairkit.nn.frozen import freeze
from kairkit.nn.limits import Limits
from kairkit.weights.files import load_weights, read_weights
from kairkit.weights.newest import encoder_file

from .loss_contrastive import nt_xent, require_whole_batch
from .model_base import ModelBase
from .parts.bursts import restore_bursts, restore_held_burst
from .select_network import define_G, network_declarations

logger = logging.getLogger("train")


class BurstLossOptions(Options):
    target: Literal["noisy", "clean"] = "noisy"
    """What a frame's image is compared with: the frame before it, which it then cannot see, or the clean image."""
    img_loss_type: Literal["l2", "simclr"] = "l2"
    """The mean squared error, or NT-Xent between the flattened image and its target."""
    contrastive_weight: NonNegativeFloat = 0
    """Weight of NT-Xent between the projections of a scene's frames. Needs `netG.projector`."""
    temperature: PositiveFloat = 0.5
    """Both NT-Xent terms divide cosines by this."""


class ModelBurst(ModelBase):
    declarations = (*ModelBase.declarations, Block(("train",), BurstLossOptions), Block(("test",), TestOptions))
    generators = Registry(
        "burst network", {"burst": "kairkit.models.network_burst:DenoisingBlock"}, network_declarations
    )
    trained = ("G",)

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.options = BurstLossOptions.read(self.opt_train, where="train")
        self.test_options = TestOptions.read(opt.get("test"), where="test")
        network = define_G(opt, self.generators)
        if self.is_train:
            self._prepare_for_losses(network)
        self.netG = self.model_to_device(network)

    def _prepare_for_losses(self, network: Any) -> None:
        options, frames = self.options, (self.opt.get("meta") or {}).get("frames")
        projector = getattr(network, "projector", None)
        if options.contrastive_weight and (projector is None or network.frozen):
            raise InputError(
                "train.contrastive_weight: trains the encoder through its projector. Give netG.projector its widths "
                "and set netG.backbone.frozen to false, or set the weight to 0."
            )
        if options.contrastive_weight or options.img_loss_type == "simclr":
            require_whole_batch(self.opt)
        if projector is not None and not options.contrastive_weight:
            freeze(projector)  # DDP would wait for its gradients
        if frames == 1 and (options.target == "noisy" or options.contrastive_weight):
            raise InputError('datasets.train.N: must be at least 2, but for "target": "clean" without other losses.')
        if frames == 2 and options.target == "noisy" and getattr(network, "averages", False):
            logger.warning(
                "The target is left out of the average, so with N = 2 nothing is averaged in training, although it is "
                "in testing. Set datasets.train.N to 3 or more."
            )

    def load(self) -> None:
        super().load()
        network, path = self.get_bare_model(self.netG), self.opt["path"].get("backbone_init_from")
        if path and getattr(network, "projector", None) is not None and not self.state.has_loaded(network):
            path = encoder_file(path)
            nested = any(key.startswith("projector.projector.") for key in read_weights(path).tensors)
            try:
                load_weights(network.get_submodule("projector"), path, prefix="projector." * (1 + nested))
            except InputError as error:
                raise InputError(f"netG.projector: must be null, or the projector of the file. {error}") from None

    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        super().feed_data(data)
        if getattr(self.batch.get("L"), "ndim", 0) != 5:
            raise InputError('The model "burst" takes several frames of each scene. Set dataset_type to "burst".')

    def compute_losses(self) -> dict[str, Tensor]:
        options, L = self.options, self.batch["L"]  # B x N x 3 x h x w
        if options.target == "clean" and "H" not in self.batch:
            raise InputError('train.target: is "clean", but these real bursts have no clean images in dataroot_H.')
        output = self.netG(L, blind=options.target == "noisy")
        target = L.roll(1, dims=1) if options.target == "noisy" else self.batch["H"][:, None].expand_as(L)
        losses = {"G_loss": self._image_loss(output["images"], target)}
        if options.contrastive_weight:
            losses["contrastive_loss"] = options.contrastive_weight * nt_xent(output["z"], options.temperature).loss
        return losses

    def _image_loss(self, images: Tensor, target: Tensor) -> Tensor:
        if self.options.img_loss_type == "l2":
            return F.mse_loss(images, target)
        pairs = torch.stack([images, target], dim=2).flatten(3)  # B x N x 2 x pixels
        # Frame by frame, so that no other frame of a scene counts as a negative.
        return torch.stack([nt_xent(pair, self.options.temperature).loss for pair in pairs.unbind(1)]).mean()

    def denoise(self, L: Tensor, blind: bool = False) -> Tensor:
        """The mean of the frames' images, for one burst of any size. With `blind`, the second frame's image alone."""
        options = self.test_options

        def forward(frames: Tensor) -> Tensor:
            images = self.netG(frames[None], blind=blind)["images"]
            return images[:, 1] if blind else images.mean(1)

        with self.evaluating():
            (frames,) = L.to(self.device)  # as a batch, so that the tiles shrink as the burst grows
            return run_network(
                forward, frames, Limits(scale=1), tile=options.tile, overlap=options.tile_overlap, x8=options.x8
            )

    def test(self) -> None:
        self.E = self.denoise(self.batch["L"])

    def current_visuals(self, need_H: bool = True) -> dict[str, Tensor]:
        visuals = super().current_visuals(need_H)
        return {**visuals, "L": visuals["L"][0]}

    def current_scores(self) -> dict[str, Any]:
        """PSNR beside the two figures to beat. Without a clean image, the error in predicting a frame left out."""
        L = self.batch["L"]
        if "H" not in self.batch:
            return {"held_out_loss": F.mse_loss(self.denoise(L, blind=True), L[:, 0])} if L.shape[1] > 1 else {}
        H, border = self.batch["H"][0], self.test_options.border or 0

        def psnr(image: Tensor) -> float:
            return image_scores(image, H, border=border, names=["psnr"])["psnr"]

        scores = score_visuals({"E": self.E[0], "H": H}, self.opt)
        return {**scores, "noisy_psnr": fmean(map(psnr, L[0])), "mean_psnr": psnr(L[0].mean(0))}

    @classmethod
    def meta_without_data(cls, opt: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"frames": (opt["datasets"].get("train") or {}).get("N")}, {}

    def example_input(self) -> dict[str, Tensor]:
        frames = (self.opt.get("meta") or {}).get("frames") or 2
        return {"L": torch.rand(1, frames, 3, 32, 32, generator=torch.Generator().manual_seed(0))}

    def is_higher_better(self, figure: str) -> bool | None:
        return False if figure == "held_out_loss" else super().is_higher_better(figure)

    def describe_protocol(self) -> str:
        return f"{super().describe_protocol()}; noisy_psnr is a single frame's, and mean_psnr that of the frames' mean"

    def predict(self, request: Request) -> int:
        flags = {"skip_existing": request.skip_existing, "strip_metadata": request.strip_metadata}
        return restore_bursts(self.denoise, request.input, request.output_folder, self.opt.get("data_range"), **flags)

    def in_memory_predictor(self) -> Callable[..., Any]:
        return held.batched(lambda burst: restore_held_burst(self.denoise, burst, self.opt.get("data_range")), axes=5)

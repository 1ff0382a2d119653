"""Video restoration: the plain task on clips, N x T x C x h x w, with a slow start for parts such as the flow."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from kairkit.config.schema import Block, Options
from kairkit.engine.wrapper import bare
from kairkit.inference.clips import ChunkOptions, ClipRunner, ProtocolOptions, SequenceOptions
from kairkit.inference.frames import ClipRestorer
from kairkit.inference.request import Request
from kairkit.metrics.clips import describe_scores, score_clip
from kairkit.nn.limits import limits_of
from kairkit.optim.slow_start import SlowStart

from .loss_list import take_frames_as_images
from .model_plain import ModelPlain
from .parts import photos
from .parts.video import samples
from .select_network import VIDEO_NETWORKS

logger = logging.getLogger("train")


class SlowOptions(Options):
    keys: list[str] = []
    """Parameters whose names hold one of these texts are slow."""
    iter: int = 0
    """The first step that trains the slow parameters. With -1 they train from the start; with 0 none is slow."""
    lr_mul: NonNegativeFloat = 1
    """Factor on the slow parameters' rate, for the whole run."""


class ModelVRT(ModelPlain):
    declarations = (
        *ModelPlain.declarations,
        Block(("train",), SlowOptions, "fix_"),
        Block(("train",), SequenceOptions),
        Block(("val",), ProtocolOptions),
        Block(("test",), ChunkOptions),
    )
    generators = VIDEO_NETWORKS

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self._protocol = ProtocolOptions.of(opt)

    def define_loss(self) -> None:
        super().define_loss()
        take_frames_as_images(self.G_lossfn)

    def define_slow_start(self) -> SlowStart:
        fix = SlowOptions.read(self.opt_train, "fix_", "train")
        if not (fix.keys and fix.iter):
            return super().define_slow_start()
        named = {name: weight for name, weight in bare(self.netG).named_parameters() if weight.requires_grad}
        for key in (key for key in fix.keys if not any(key in name for name in named)):
            logger.warning(f'train.fix_keys: no parameter of netG has "{key}" in its name.')
        slow = [weight for name, weight in named.items() if any(key in name for key in fix.keys)]
        if slow and fix.iter > 1:
            logger.info(f"{len(slow)} of netG's {len(named)} tensors do not train before step {fix.iter:,}.")
        return SlowStart(slow, fix.iter, fix.lr_mul)

    def netG_forward(self) -> None:
        samples.require_clips(self.L, limits_of(bare(self.netG)))
        self.E = self.input_to_result(self.L)

    def restore(self, x8: bool) -> None:
        """Against a target of one frame, only the result's centre counts."""
        samples.require_clips(self.L, limits_of(bare(self.netG)))
        with self.evaluating():
            self.E = self._runner(x8).by_protocol(self.L, self._protocol)
        if self._protocol.center_frame_only and hasattr(self, "H"):
            self.H = samples.centre_of(self.H, self.batch)
        if self._protocol.center_frame_only or (hasattr(self, "H") and self.H.shape[1] == 1):
            self.E = samples.centre_of(self.E, self.batch)

    def _runner(self, x8: bool) -> ClipRunner:
        test = self.test_options.model_copy(update={"x8": x8})
        chunks = ChunkOptions.read(self.opt.get("test"), where="test")
        return ClipRunner(self.result_for, limits_of(bare(self.netG)), test, chunks)

    def current_scores(self) -> dict[str, Any]:
        return {**score_clip(self.current_visuals(), self.opt, self.device), **samples.clip_name(self.batch)}

    def frames_to_save(self) -> dict[str, Tensor]:
        if self.is_train and not self._protocol.save_img:
            return {}
        E = self.current_visuals(need_H=False)["E"]
        return dict(zip(samples.frame_names(self.batch, len(E)), E))

    def describe_protocol(self) -> str:
        return "; ".join([describe_scores(self.opt), *self._protocol.describe(self.test_options)])

    def example_input(self) -> dict[str, Tensor]:
        limits = self._runner(x8=False).limits
        shape = 1, limits.interpolates_from or 4, limits.in_channels or 3, 32, 32
        return {"L": torch.rand(shape, generator=torch.Generator().manual_seed(0))}

    def predict(self, request: Request) -> int:
        return photos.restore_clips(self, request, self._for_clips())

    def in_memory_predictor(self) -> Callable[..., Any]:
        return photos.clip_restorer_in_memory(self, self._for_clips())

    def _for_clips(self) -> ClipRestorer:
        to_batch = self.photo_batches()

        def feed(chunk: Tensor) -> Tensor:
            self.feed_input(to_batch(chunk))
            return self.L

        return self._runner(self.test_options.x8).restorer(feed)

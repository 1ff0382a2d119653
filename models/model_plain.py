"""Image restoration: G maps a degraded image L to an estimate E of the clean one, H."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import reduce
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.engine.gate import gated
from kairkit.engine.transfers import batch_as_dict
from kairkit.inference.agreement import comparing_with_bare_G, has_own_hook
from kairkit.inference.pictures import Restore
from kairkit.inference.request import Request
from kairkit.inference.tiling import run_network
from kairkit.metrics.protocol import TestOptions, require_same_shape
from kairkit.nn.limits import limits_of
from kairkit.nn.scaling import standardized_for
from kairkit.optim.regularizers import regularizer_clip, regularizer_orth

from .loss_list import LossList, terms_of, weighted_values
from .loss_perceptual import NetworkLoss
from .model_base import ModelBase
from .parts import photos
from .select_loss import define_loss, loss_declarations
from .select_network import define_G

LossT = TypeVar("LossT", bound=nn.Module)

_WAYS_TO_E = ("input_to_result", "netG_forward", "result_for", "restore", "test")  # each is run by validation


class RegularizerOptions(Options):
    orthstep: int = 0
    """Steps between nudges of each convolution's singular values towards [0.5, 1.5]. 0: never."""
    clipstep: int = 0
    """Steps between nudges of the weights towards [-1.5, 1.5]. 0: never."""


class ModelPlain(ModelBase):
    declarations = (
        *ModelBase.declarations,
        *loss_declarations("G_"),
        Block(("train",), RegularizerOptions, "G_regularizer_"),
        Block(("test",), TestOptions),
    )
    trained: ClassVar[tuple[str, ...]] = ("G",)
    not_saved = ("_may_train_another_E",)

    _may_train_another_E = False
    L: Tensor
    H: Tensor
    E: Tensor

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.test_options = TestOptions.read(opt.get("test"), where="test")
        self._regularizers = RegularizerOptions.read(self.opt_train, "G_regularizer_", "train")
        self.netG = self.model_to_device(define_G(opt))
        self.define_E()
        own = {name for kind in type(self).__mro__ if not kind.__module__.startswith("kairkit.") for name in vars(kind)}
        self._may_train_another_E = "compute_losses" in own and own.isdisjoint(_WAYS_TO_E)

    def define_loss(self) -> None:
        lossfn, self.G_lossfn_weight = define_loss(self.opt_train)
        self.G_lossfn: Any = self.loss_to_device(lossfn)  # any callable; a GAN may have None
        if any(term.needs_average for term in terms_of(lossfn, self.G_lossfn_weight)) and not hasattr(self, "netE"):
            raise InputError("The loss ldl compares G with its moving average. Set train.E_decay, such as to 0.999.")

    def loss_to_device(self, loss: LossT) -> LossT:
        """With `fast`, a network inside it runs as G does."""
        for part in loss.to(self.device).modules():
            if self.stepper.options.fast and isinstance(part, NetworkLoss):
                part.precision = self.stepper.dtype
                self.stepper.lay_out(part)
        return loss

    def train_step(self, batch: Mapping[str, Any], step: int) -> None:
        with comparing_with_bare_G(self) if self._may_train_another_E else nullcontext():
            super().train_step(batch, step)
        self._may_train_another_E = False

    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        super().feed_data({key: value for key, value in batch_as_dict(data).items() if need_H or key != "H"})
        self.L = self.from_batch("L")
        if "H" in self.batch:
            self.H = self.batch["H"]
        else:
            vars(self).pop("H", None)  # never score against the target of an earlier batch

    def from_batch(self, key: str) -> Tensor:
        if key not in self.batch:
            raise InputError(
                f'The model "{self.opt.get("model")}" needs `{key}` in each sample, but the dataset gives '
                f"{', '.join(self.batch)}. Choose a dataset_type that suits it."
            )
        return self.batch[key]

    def netG_forward(self) -> None:
        expected = limits_of(self.get_bare_model(self.netG)).in_channels
        if expected not in (None, self.L.shape[1]) and not has_own_hook(self):
            keys = getattr(self.get_bare_model(self.netG), "spec", {}).keys() & {"num_in_ch", "in_chans"}
            raise InputError(
                f"netG takes {expected} channels, but the dataset gives {self.L.shape[1]}. Make `n_channels` and the "
                f"dataset_type, which may add planes such as a noise map, agree with netG.{min(keys, default='in_nc')}."
            )
        self.E = self.input_to_result(self.L)

    def compute_losses(self) -> dict[str, Tensor]:
        self.netG_forward()
        return {"G_loss": self.pixel_loss()}

    def pixel_loss(self) -> Tensor:
        """The weighted sum of `train.G_losses`, each of which it logs, or else the one loss."""
        require_same_shape(self.E, self.H if hasattr(self, "H") else self.from_batch("H"))
        terms = terms_of(self.G_lossfn, self.G_lossfn_weight)
        average = self._result_of_E() if any(term.needs_average for term in terms) else None
        values = weighted_values(
            terms, self.standardized(self.E), self.standardized(self.H), average, self.stepper.parts
        )
        if isinstance(self.G_lossfn, LossList):
            self.stepper.log(values)
        return reduce(torch.add, values.values())

    def _result_of_E(self) -> Tensor:
        own = self.E
        with torch.no_grad(), self.average_in_place():
            self.netG_forward()
        average, self.E = self.E, own
        return self.standardized(average)

    def standardized(self, images: Tensor) -> Tensor:
        """As the losses see them, which differs only with `netG.input_mean` or `input_std`."""
        return standardized_for(self.get_bare_model(self.netG), images)

    @gated
    def after_update(self, current_step: int) -> None:
        save_every = self.opt_train.get("checkpoint_save")
        if not save_every or current_step % save_every:  # as in KAIR, a step that is saved is left alone
            options = self._regularizers
            for every, nudge in ((options.orthstep, regularizer_orth), (options.clipstep, regularizer_clip)):
                if every > 0 and current_step % every == 0:
                    with self.stepper.guard.gate.changing(self.netG.parameters()):
                        self.netG.apply(nudge)
        super().after_update(current_step)

    def test(self) -> None:
        self.restore(x8=self.test_options.x8)

    def testx8(self) -> None:
        self.restore(x8=True)

    def restore(self, x8: bool) -> None:
        """`netG_forward` for an `L` of any size: padded, and in tiles if need be."""
        limits, options = limits_of(self.get_bare_model(self.netG)), self.test_options
        with self.evaluating():
            self.E = run_network(
                self.result_for,
                self.L,
                limits,
                tile=options.tile,
                overlap=options.tile_overlap,
                x8=x8,
                mirror_to=options.pad_to,
            )

    def result_for(self, part: Tensor) -> Tensor:
        """`netG_forward` with a padded `L`, or a tile of it, in its place."""
        whole, self.L = self.L, part
        try:
            self.netG_forward()
        finally:
            self.L = whole
        return self.E

    def current_results(self, need_H: bool = True) -> dict[str, Tensor]:
        """As `current_visuals`, for the whole batch."""
        names = [name for name in ("LEH" if need_H else "LE") if hasattr(self, name)]
        return OrderedDict((name, getattr(self, name).detach().float().cpu()) for name in names)

    def predict(self, request: Request) -> int:
        return photos.restore_photos(self, request, self._for_photos())

    def in_memory_predictor(self) -> Callable[..., Any]:
        return photos.restorer_in_memory(self, self._for_photos())

    def _for_photos(self) -> Restore:
        to_batch = self.photo_batches()
        if type(self).current_visuals is not ModelBase.current_visuals:
            photos.require_shown_result(self, to_batch)

        def restore(photo: Tensor) -> Tensor:
            self.feed_input(to_batch(photo))
            self.test()
            return self.E

        return restore

    def feed_input(self, batch: Mapping[str, Tensor]) -> None:
        """`feed_data` for the user's own files, which have no target."""
        without_target = {"need_H": False} if "need_H" in inspect.signature(self.feed_data).parameters else {}
        try:
            self.feed_data(batch, **without_target)
        except KeyError as key:
            raise InputError(f"{type(self).__name__}.feed_data() needs {key}, which a photo does not bring.") from key

    def photo_batches(self) -> Callable[[Tensor], dict[str, Tensor]]:
        """A function from a photo, 1 x C x h x w, or from a clip to the batch that a dataset would give."""
        planes = photos.extra_planes(self).view(-1, 1, 1)

        def with_planes(L: Tensor) -> Tensor:
            return torch.cat([L, planes.expand(*L.shape[:-3], -1, *L.shape[-2:])], -3)

        return lambda L: {"L": with_planes(L) if planes.numel() else L}

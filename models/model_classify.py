"""Image classification: G maps an image L to a logit for each class. With a frozen backbone, linear evaluation."""

import logging
import random
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.inference.agreement import require_agreement
from kairkit.inference.answers import Label
from kairkit.inference.request import Request
from kairkit.media import held
from kairkit.media.preparation import preparation_of, prepare
from kairkit.nn.onnx import WholeGraph

from .backbones.quantization import is_calibrated
from .model_labelling import ModelLabelling
from .network_classifier import load_classifier
from .parts.predictions import label_images, label_of
from .select_network import CLASSIFIERS, define_G

logger = logging.getLogger("train")


class MixingOptions(Options):
    mixup: NonNegativeFloat = 0
    """Blend pairs of training images, and their labels. The alpha of the shares' beta distribution, such as 0.2."""
    cutmix: NonNegativeFloat = 0
    """Likewise, but paste a box of one image into the other; 1 is usual. With both, each batch draws one."""


class ModelClassify(ModelLabelling):
    declarations = (*ModelLabelling.declarations, Block(("train",), MixingOptions))
    generators = CLASSIFIERS
    test_batch_size = 64

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        meta, test_set = opt.get("meta") or {}, (opt.get("datasets") or {}).get("test") or {}
        network = define_G(opt, CLASSIFIERS)
        self.classes = _class_names(meta.get("classes"), getattr(network, "num_classes", None))
        self.preparation = preparation_of({**test_set, "meta": meta})
        self.netG = self.model_to_device(network)
        self._mixing = MixingOptions.read(self.opt_train, where="train")

    def compute_losses(self) -> dict[str, Tensor]:
        if (self._mixing.mixup or self._mixing.cutmix) and self.netG.training:
            self.batch["L"], self.batch["label"] = self._mixed(self.batch["L"], self.batch["label"])
        return super().compute_losses()

    def _mixed(self, L: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """The labels become N x classes."""
        from torchvision.transforms.v2 import CutMix, MixUp

        ways = [(way, alpha) for way, alpha in ((MixUp, self._mixing.mixup), (CutMix, self._mixing.cutmix)) if alpha]
        way, alpha = random.choice(ways)
        return way(alpha=alpha, num_classes=len(self.classes))(L, label)

    def compute_logits(self) -> Tensor:
        return self.input_to_result(self.batch["L"])

    def describe_protocol(self) -> str:
        text = "short side to {resize} ({interpolation}), centre crop of {image_size}; accuracies in percent"
        return text.format(**self.preparation)

    def describe_weights(self, network: nn.Module, label: str) -> dict[str, Any]:
        description = super().describe_weights(network, label)
        return description | {"meta": description["meta"] | {"preparation": self.preparation}}

    def predict(self, request: Request) -> int:
        logits_of = self._for_images()
        with self.evaluating():
            return label_images(logits_of, request, self.classes, self.preparation, self.opt.get("data_range"))

    def in_memory_predictor(self) -> Callable[..., Any]:
        logits_of = self._for_images()

        def label(image: Any) -> Label:
            L = prepare(held.to_rgb(image, self.opt.get("data_range")), self.preparation)
            return label_of(logits_of(L[None])[0], self.classes)

        return held.batched(label)

    def _for_images(self) -> Callable[[Tensor], Tensor]:
        if type(self) is not ModelClassify and not isinstance(self.netG, WholeGraph):
            made_up = {"L": self.example_input()[0], "label": torch.zeros(1, dtype=torch.long)}
            require_agreement(self, chain([made_up], self.test_batches()))
        return lambda L: self.input_to_result(L.to(self.device))

    def example_input(self) -> tuple[Tensor, ...]:
        size = self.preparation["image_size"]
        return (torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.device),)

    def load_network(self, load_path: str, network: nn.Module, strict: bool = True, param_key: str = "params") -> None:
        classifier = self.get_bare_model(network)
        load_classifier(classifier, load_path, strict=strict, param_key=param_key)
        self.state.note_file(classifier, load_path)
        if not self.is_train and not is_calibrated(classifier):
            raise InputError(
                f"{load_path} has no scales for the variant quant. To measure them, train from it with "
                "options/classify/quant.json; a learning rate of 0 leaves the weights as they are."
            )


def _class_names(classes: list[str] | None, outputs: int | None) -> list[str]:
    """A name for each output. One that has none goes by its number."""
    classes = classes or []
    if outputs is None or outputs == len(classes):
        return classes
    if outputs < len(classes):
        raise InputError(f"netG.num_classes: is {outputs}, but the data has {len(classes)} classes. Leave it out.")
    if classes:
        logger.warning(
            f"netG has {outputs} outputs, and the {len(classes)} classes are taken to be its first. If they are "
            "others, list the names of all outputs in the dataset's `classes`."
        )
    return [*classes, *map(str, range(len(classes), outputs))]

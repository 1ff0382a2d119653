"""What the tasks share that give each sample one of several classes."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.media.preparation import preparation_of
from kairkit.metrics.classes import score_logits, summarize_classes

from .model_base import ModelBase

_USUAL_CLASSES = 1000
_HIGHER_IS_BETTER = {"top1": True, "top5": True, "balanced_accuracy": True, "macro_f1": True, "loss": False}


class LabellingOptions(Options):
    label_smoothing: float = Field(0, ge=0, lt=1)
    """The share of each target that is spread evenly over all classes, in training."""
    rare_class_margin: NonNegativeFloat = 0
    """Training adds this times the log of each class's size to its logit, so that rare classes must win by a margin
    (Menon et al., 2021). 1 makes up for the imbalance by itself; about 0.3 goes with `dataloader_balanced`."""


class ModelLabelling(ModelBase):
    declarations = (*ModelBase.declarations, Block(("train",), LabellingOptions))
    not_saved = ("_margins",)
    classes: list[str]
    _margins: Tensor | None = None

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.options = LabellingOptions.read(self.opt_train, where="train")
        if self.is_train and (margin := self.options.rare_class_margin):
            if not (sizes := (opt.get("meta") or {}).get("class_sizes")):
                raise InputError("train.rare_class_margin: needs `class_sizes` in the dataset's meta. Or set it to 0.")
            self._margins = margin * torch.tensor(sizes, device=self.device).clamp_min(1).log()

    @classmethod
    def meta_without_data(cls, opt: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the options state of the training set's `meta`, and stand-ins for lists that only its files tell."""
        block, count = opt["datasets"].get("train") or {}, opt["netG"].get("num_classes")
        classes = {"classes": block.get("classes") or list(map(str, range(count or _USUAL_CLASSES)))}
        stated = {"preparation": preparation_of(block)}
        return (stated | classes, {}) if block.get("classes") or count else (stated, classes)

    @abstractmethod
    def compute_logits(self) -> Tensor:
        """B x classes, for `batch`."""

    def compute_losses(self) -> dict[str, Tensor]:
        self.logits, label = self.compute_logits(), self.batch["label"]
        logits = self.logits
        if self._margins is not None and self.netG.training:
            logits = logits + F.pad(self._margins, (0, logits.shape[1] - len(self._margins)))
        likeliest = label if label.ndim == 1 else label.argmax(1)  # a mixed sample has a share of each class
        return {
            "G_loss": F.cross_entropy(logits, label, label_smoothing=self.options.label_smoothing),
            "top1": 100 * (self.logits.argmax(1) == likeliest).float().mean(),
        }

    def current_scores(self) -> dict[str, Any]:
        files = {"file": self.batch["file"]} if isinstance(self.batch.get("file"), list) else {}
        return score_logits(self.logits, self.batch["label"], self.classes) | files

    def is_higher_better(self, figure: str) -> bool | None:
        return _HIGHER_IS_BETTER.get(figure, super().is_higher_better(figure))

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return summarize_classes(items, self.classes)

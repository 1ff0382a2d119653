"""What the tasks share that give each sample one of several classes."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from kairkit.config.schema import Block, Options
from kairkit.media.preparation import preparation_of
from kairkit.metrics.classes import score_logits, summarize_classes

from .model_base import ModelBase

_USUAL_CLASSES = 1000
_HIGHER_IS_BETTER = {"top1": True, "top5": True, "balanced_accuracy": True, "macro_f1": True, "loss": False}


class LabellingOptions(Options):
    label_smoothing: float = Field(0, ge=0, lt=1)
    """The share of each target that is spread evenly over all classes, in training."""


class ModelLabelling(ModelBase):
    declarations = (*ModelBase.declarations, Block(("train",), LabellingOptions))
    classes: list[str]

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.options = LabellingOptions.read(self.opt_train, where="train")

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
        likeliest = label if label.ndim == 1 else label.argmax(1)  # a mixed sample has a share of each class
        return {
            "G_loss": F.cross_entropy(self.logits, label, label_smoothing=self.options.label_smoothing),
            "top1": 100 * (self.logits.argmax(1) == likeliest).float().mean(),
        }

    def current_scores(self) -> dict[str, Any]:
        files = {"file": self.batch["file"]} if isinstance(self.batch.get("file"), list) else {}
        return score_logits(self.logits, self.batch["label"], self.classes) | files

    def is_higher_better(self, figure: str) -> bool | None:
        return _HIGHER_IS_BETTER.get(figure, super().is_higher_better(figure))

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return summarize_classes(items, self.classes)

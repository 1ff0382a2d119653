"""What MoCo and SimCLR share: G is an encoder that trains on views of unlabelled images, judged by its features."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from kairkit.config.registry import Registry
from kairkit.config.schema import Block, Options
from kairkit.core.errors import InputError
from kairkit.inference.finite import require_finite
from kairkit.inference.request import Request
from kairkit.media import held
from kairkit.media.preparation import preparation_of, prepare
from kairkit.metrics.neighbours import knn_accuracy

from .model_base import ModelBase
from .parts.feature_files import write_features
from .select_network import define_G, network_declarations


class NeighbourOptions(Options):
    k: PositiveInt = 20
    """Neighbours that vote on each test image's class."""
    temperature: PositiveFloat = 0.1
    """A vote weighs exp(cosine / this)."""


class ModelContrastive(ModelBase):
    declarations = (*ModelBase.declarations, Block(("test",), NeighbourOptions, "knn_"))
    generators = Registry("encoder", {"encoder": "kairkit.models.network_encoder:Encoder"}, network_declarations)
    trained = ("G",)
    test_batch_size = 64
    tested_part = "backbone"  # so an ONNX export gives the features, not their projections

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.neighbours = NeighbourOptions.read(opt.get("test"), "knn_", "test")
        self.netG = self.model_to_device(define_G(opt, self.generators))

    def views(self) -> Tensor:
        """The batch's views, B x V x 3 x h x w."""
        if getattr(self.batch.get("L"), "ndim", 0) != 5:
            raise InputError(
                f'The model "{self.opt["model"]}" trains on several views of each image. '
                'Set datasets.train.dataset_type to "views".'
            )
        return self.batch["L"]

    def encode(self, images: Tensor) -> Tensor:
        with self.evaluating():
            return self.get_bare_model(self.netG).get_submodule(self.tested_part)(images.to(self.device))

    def test(self) -> None:
        self.batch["features"] = self.encode(self.batch["L"])

    def current_scores(self) -> dict[str, Any]:
        return {key: self.batch[key] for key in ("features", "label")} if "label" in self.batch else {}

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if "label" not in items[0]:
            return {}
        features = torch.stack([item["features"] for item in items]).to(self.device)
        labels = torch.tensor([item["label"] for item in items])
        return {"knn_top1": knn_accuracy(features, labels, self.neighbours.k, self.neighbours.temperature)}

    def is_higher_better(self, figure: str) -> bool | None:
        return figure == "knn_top1" or super().is_higher_better(figure)

    def describe_protocol(self) -> str:
        return (
            f"leave-one-out: the {self.neighbours.k} nearest other images of the same test set vote, by the cosine of "
            f"the backbone's features, each with exp(cosine / {self.neighbours.temperature:g}); in percent; "
            "needs a folder for each class"
        )

    def predict(self, request: Request) -> int:
        return write_features(self.encode, request, self._preparation(), self.opt.get("data_range"))

    def in_memory_predictor(self) -> Callable[..., Any]:
        preparation = self._preparation()

        def features(image: Any) -> Any:
            vector = self.encode(prepare(held.to_rgb(image, self.opt.get("data_range")), preparation)[None])[0]
            require_finite(vector)
            return vector.to(image.device) if isinstance(image, Tensor) else vector.cpu().numpy()

        return held.batched(features)

    @classmethod
    def meta_without_data(cls, opt: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"preparation": preparation_of(opt["datasets"].get("train") or {})}, {}

    def example_input(self) -> tuple[Tensor, ...]:
        size = self._preparation()["image_size"]
        return (torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.device),)

    def _preparation(self) -> Mapping[str, Any]:
        test_set = (self.opt.get("datasets") or {}).get("test") or {}
        return preparation_of({**test_set, "meta": self.opt.get("meta")})

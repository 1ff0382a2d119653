"""Phrase grounding: G finds the one box in an image that a phrase means."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kairkit.config.registry import Registry
from kairkit.config.schema import Block, Options
from kairkit.core.backends import to_device
from kairkit.core.errors import InputError, some
from kairkit.inference.answers import Box
from kairkit.inference.finite import require_finite
from kairkit.inference.outputs import noting_failure, plan_results, write_result
from kairkit.inference.request import Request
from kairkit.media import held
from kairkit.media.arrays import tensor2uint, uint2tensor3
from kairkit.media.drawing import draw_boxes, stretch
from kairkit.media.imageio import Picture, read_image
from kairkit.media.words import split_words
from kairkit.weights.files import read_weights

from .loss_grounding import GroundingLossOptions, grounding_losses, map_loss
from .model_base import ModelBase
from .network_wordmaps import WordMaps
from .parts.anchors import decode, from_pixels, grid_overlaps, iou, to_pixels
from .parts.vocabulary import VectorFileOptions, Vocabulary, VocabularyOptions
from .select_network import define_G, network_declarations

GROUNDERS = Registry(
    "grounding network",
    {"zsgnet": "kairkit.models.network_zsgnet:ZSGNet", "wordmaps": "kairkit.models.network_wordmaps:WordMaps"},
    network_declarations,
)

_PICTURE_SIDE = 320
_USUAL_SIDE = 300  # as in the dataset
_EXAMPLE_PHRASE = "the dog on the left"
_ROOM_FOR_FEATURES = 1 << 30  # bytes

logger = logging.getLogger("train")


class GroundingTestOptions(Options):
    acc_iou_threshold: float = Field(0.5, gt=0, le=1)
    """A box is right from this IoU on. The accuracy is named after it: `acc_iou50`."""


class ModelGrounding(ModelBase):
    declarations = (
        *ModelBase.declarations,
        Block(("train",), GroundingLossOptions),
        Block(("train",), VocabularyOptions),
        Block(("path",), VectorFileOptions),
        Block(("test",), GroundingTestOptions),
    )
    generators = GROUNDERS
    test_batch_size = 16
    not_saved = ("_features",)

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.loss_options = GroundingLossOptions.read(self.opt_train, where="train")
        self.threshold = GroundingTestOptions.read(opt.get("test"), where="test").acc_iou_threshold
        self.accuracy_name = f"acc_iou{100 * self.threshold:g}"
        weights = opt["path"].get("pretrained_netG") or opt["path"].get("init_from")
        stored = (read_weights(weights).description if weights else None) or {}
        self.vocabulary = vocabulary = Vocabulary.of(opt, stored.get("meta") or {})
        sizes = {"n_words": len(vocabulary.words)}
        if vocabulary.vector_size:
            sizes |= {"emb_dim": vocabulary.vector_size, "fixed_words": True}
        network = define_G({**opt, "netG": {**opt["netG"], **sizes}}, GROUNDERS)
        if vocabulary.vector_size and isinstance(network, WordMaps):
            raise InputError('path.word_vectors: the net_type "wordmaps" learns its own. Leave this key out.')
        if vocabulary.vectors is not None:
            network.get_parameter("embedding.weight").data[1:] = vocabulary.vectors
        self.netG = self.model_to_device(network)
        self._features: dict[str, Tensor] = {}

    @classmethod
    def meta_without_data(cls, opt: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        sides = (opt["datasets"].get("train") or {}).get("resize_img") or _USUAL_SIDE
        return {"resize_img": [sides] * 2 if isinstance(sides, int) else list(sides)}, {"vocabulary": ["the"]}

    def example_input(self) -> dict[str, Any]:
        size = self.opt["meta"]["resize_img"]
        image = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
        return {"image": image, "query": [_EXAMPLE_PHRASE], "size": torch.tensor([size])}

    def describe_weights(self, network: torch.nn.Module, label: str) -> dict[str, Any]:
        description = super().describe_weights(network, label)
        words = {"vocabulary": self.vocabulary.words, "vector_size": self.vocabulary.vector_size}
        return description | {"meta": {**description["meta"], **words}}

    def netG_forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Offsets (N x A x 4), logits (N x A) and anchors (A x 4)."""
        if self._makes_maps():
            # Against its peak, so that an unsure map still has an extent. Squared, or its haze would widen the box.
            certainty = F.logsigmoid(self._maps())
            anchors, overlaps = grid_overlaps((2 * (certainty - certainty.amax(dim=(1, 2), keepdim=True))).exp())
            return overlaps.new_zeros(4).expand(*overlaps.shape, 4), overlaps.logit(1e-6), anchors
        words, lengths = self.vocabulary.encode(self.batch["query"])
        offsets, scores, anchors = self.netG(self.batch["image"], to_device(words, self.device), lengths)
        return offsets, scores, anchors[0]

    def compute_losses(self) -> dict[str, Tensor]:
        boxes = from_pixels(self.batch["box"], self.batch["size"])
        if self._makes_maps():
            return {"map_loss": map_loss(self._maps(), boxes)}
        return grounding_losses(*self.netG_forward(), boxes, self.loss_options)

    def _makes_maps(self) -> bool:
        return isinstance(self.get_bare_model(self.netG), WordMaps)

    def _maps(self) -> Tensor:
        words, _ = self.vocabulary.encode(self.batch["query"])
        return self.netG(torch.cat(list(self._features_of_batch())), to_device(words, self.device))

    def _features_of_batch(self) -> Iterator[Tensor]:
        """An image passes by itself and in float32, so its features are the same whether they were kept or not."""
        network: Any = self.get_bare_model(self.netG)
        kept = self._features if self.is_train else {}  # a test may load another backbone next
        images = self.batch["image"]
        keys = self.batch.get("image_key") or [""] * len(images)
        if not network.use_img:  # only the shape of the features counts
            keys = [str(images.shape[1:])] * len(images)
        for image, key in zip(images, keys):
            if (features := kept.get(key)) is None:
                with self.evaluating():
                    features = network.see(image[None])
                if key and (len(kept) + 1) * features.nbytes <= _ROOM_FOR_FEATURES:
                    kept[key] = features
            yield features

    def test(self) -> None:
        """Keeps the `predicted` box and its `confidence` in the batch, and with a true box the `best_placed` one."""
        with self.evaluating():
            offsets, scores, anchors = self.netG_forward()
        size, samples = self.batch["size"], torch.arange(len(scores), device=scores.device)
        chosen = {"predicted": scores.argmax(dim=1)}
        if "box" in self.batch:
            chosen["best_placed"] = iou(from_pixels(self.batch["box"], size)[:, None], anchors).argmax(dim=1)
        for name, anchor in chosen.items():
            self.batch[name] = to_pixels(decode(offsets[samples, anchor], anchors[anchor]), size)
        self.batch["confidence"] = scores.amax(dim=1).sigmoid()

    def current_scores(self) -> dict[str, Any]:
        batch = self.batch
        overlap = iou(batch["predicted"], batch["box"])
        return {
            self.accuracy_name: 100.0 * (overlap >= self.threshold),
            "MaxPos": 100.0 * (iou(batch["best_placed"], batch["box"]) >= self.threshold),
            "iou": overlap,
            "query": list(batch["query"]),
            "id": batch["id"],
            "pred_boxes": batch["predicted"].tolist(),
            "pred_scores": batch["confidence"],
        }

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        blanks = [self.vocabulary.unknown(split_words(item["query"])) for item in items]
        if any(blanks) and not self.is_train:
            words = some(sorted({word for unknown in blanks for word in unknown}))
            logger.warning(f"{sum(map(bool, blanks)):,} of {len(items):,} phrases have words the model lacks: {words}")
        means = {name: fmean(item[name] for item in items) for name in (self.accuracy_name, "MaxPos", "iou")}
        return means | {"predictions": [{k: item[k] for k in ("id", "pred_boxes", "pred_scores")} for item in items]}

    def current_visuals(self, need_H: bool = True) -> dict[str, Tensor]:
        """What the network saw of the first sample, in the original's proportions."""
        size = self.batch["size"][0].tolist()
        zoom = _PICTURE_SIDE / max(size)
        keys = {"true": "box", "predicted": "predicted"} if need_H else {"predicted": "predicted"}
        boxes = {name: (zoom * self.batch[key][0]).nan_to_num().tolist() for name, key in keys.items()}
        shown = [max(round(zoom * side), 1) for side in size]
        return {
            "E": uint2tensor3(draw_boxes(tensor2uint(self.batch["image"][0]), shown, self.batch["query"][0], boxes))
        }

    def is_higher_better(self, figure: str) -> bool | None:
        return figure in (self.accuracy_name, "MaxPos", "iou") or super().is_higher_better(figure)

    def describe_protocol(self) -> str:
        return f"each phrase's highest-scoring box, not clipped, is right at IoU >= {self.threshold:g}; in percent"

    def predict(self, request: Request) -> int:
        """Print the box of the phrase in each image, and draw it on a copy."""
        query = self._checked_query(request.query)
        failed: list[Path] = []
        for path, target in plan_results(
            Path(request.input), Path(request.output or self.opt["path"]["images"])
        ).items():
            with noting_failure(path, failed):
                image = read_image(path, 3, self.opt.get("data_range"))
                *box, score = self._find(image, query)
                write_result(target, Picture(draw_boxes(image, image.shape[:2], query, {"predicted": box})))
                print(f"{path}: x1, y1, x2, y2 = {box}, score {score:.3f}, drawn in {target}")
        return len(failed)

    def in_memory_predictor(self) -> Callable[..., Any]:
        def find(image: Any, query: str | None = None) -> Box:
            return self._find(held.to_rgb(image, self.opt.get("data_range")), self._checked_query(query))

        return held.batched(find)

    def _find(self, image: np.ndarray, query: str) -> Box:
        height, width, _ = image.shape
        seen = uint2tensor3(stretch(image, self.opt["meta"]["resize_img"]))
        self.feed_data({"image": seen[None], "query": [query], "size": torch.tensor([[height, width]])})
        self.test()
        require_finite([self.batch["predicted"], self.batch["confidence"]])
        corners = zip(self.batch["predicted"][0].tolist(), (width, height, width, height))
        x1, y1, x2, y2 = (round(min(max(value, 0.0), float(side)), 1) for value, side in corners)
        return Box(x1, y1, x2, y2, float(self.batch["confidence"]))

    def _checked_query(self, query: str | None) -> str:
        if not isinstance(query, str) or not (words := split_words(query)):
            raise InputError('Grounding needs the phrase to look for, such as --query "the left dog".')
        unknown = self.vocabulary.unknown(words)
        if unknown == words:
            raise InputError(
                f'--query: the model knows no word of "{query}". It knows {some(self.vocabulary.words, 20)}.'
            )
        if unknown:
            logger.warning(f"The model does not know these words, so the box does not heed them: {some(unknown)}")
        return query

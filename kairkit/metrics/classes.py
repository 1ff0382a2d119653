"""The scores of a task that sorts its samples into classes."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_PICTURE_SIDE = 384
_MOST_CLASSES_IN_MATRIX = 2000
_MISTAKES = 20


def score_logits(logits: Tensor, label: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """For each sample: 100 or 0 as `top1` and `top5`, the loss, and the names of the true and the predicted class."""
    ranked = logits.sort(dim=1, descending=True, stable=True).indices[:, :5]
    hits = 100.0 * ((ranked == label[:, None]) & logits.isfinite().all(1, keepdim=True))
    return {
        "top1": hits[:, 0],
        "top5": hits.sum(1),
        "loss": F.cross_entropy(logits, label, reduction="none"),
        "label": [classes[index] for index in label.tolist()],
        "prediction": [classes[index] for index in ranked[:, 0].tolist()],
    }


def summarize_classes(items: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> dict[str, Any]:
    """The figures, each class's top-1, the worst mistakes, and the confusion matrix, whose rows are the true classes.

    As in scikit-learn, a class without samples counts only in the F1, and only if it is predicted.
    """
    pairs = Counter((item["label"], item["prediction"]) for item in items)
    totals, predicted = (Counter(item[key] for item in items) for key in ("label", "prediction"))
    summary: dict[str, Any] = {name: fmean(item[name] for item in items) for name in ("top1", "top5", "loss")}
    recalls = {name: 100 * pairs[name, name] / totals[name] for name in classes if totals[name]}
    summary["balanced_accuracy"] = fmean(recalls.values())
    summary["macro_f1"] = fmean(200 * pairs[name, name] / count for name, count in (totals + predicted).items())
    summary["per_class"] = recalls
    if mistakes := _worst_mistakes(items):
        summary["worst_mistakes"] = mistakes
    if len(predicted) == 1 < len(totals):
        summary["warning"] = (
            f'The model calls all {len(items):,} samples "{min(predicted)}", though they are of {len(totals):,} '
            "classes. If that lasts, train for longer or at another rate. Classes of unlike sizes also need "
            "datasets.train.dataloader_balanced."
        )
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        matrix = [[pairs[true, guess] for guess in classes] for true in classes]
        summary |= {"classes": list(classes), "confusion_matrix": matrix, "confusion": _picture(torch.tensor(matrix))}
    return summary


def _worst_mistakes(items: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Those that gave the true class the least chance. Wrong labels show here first."""
    wrong = (item for item in items if item["label"] != item["prediction"] and "name" in item)
    return {
        item.get("file", item["name"]): f"{item['label']}, taken for {item['prediction']}"
        for item in heapq.nlargest(_MISTAKES, wrong, key=lambda item: item["loss"])
    }


def _picture(counts: Tensor) -> Tensor:
    """1 x side x side, where white is all of a row's samples."""
    shares, cell = counts / counts.sum(1, keepdim=True).clamp_min(1), max(_PICTURE_SIDE // len(counts), 1)
    return shares.repeat_interleave(cell, 0).repeat_interleave(cell, 1)[None]

"""torch's operations in one training step of ResNet-50: those of LARS, of Muon, and of the guard.

Every call that reaches torch's dispatcher counts once, views included, and so does a `_foreach` call over any number of
tensors. The GPU is the tests' pretend one, so these are calls and not kernels. Nothing is timed.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch
from measure import table
from torch.utils._python_dispatch import TorchDispatchMode

from kairkit.config.options import dict_to_nonedict
from models.select_model import define_Model
from tests.support.pretend_gpu import pretend_gpu

_OWNERS = {
    "optimiser": ("torch.optim.", "kairkit.optim."),
    "guard": tuple(f"kairkit.engine.{name}" for name in ("guard", "gate", "snapshot", "tally", "transfers")),
    "the rest": ("kairkit.",),
}


class Operations(TorchDispatchMode):
    """Counts each for the innermost caller that `_OWNERS` knows."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[_owner(sys._getframe())] += 1
        return func(*args, **kwargs or {})


def _owner(frame: FrameType | None) -> str:
    while frame is not None:
        for owner, modules in _OWNERS.items():
            if frame.f_globals.get("__name__", "").startswith(modules):
                return owner
        frame = frame.f_back
    return "the rest"


def count_step(optimizer: str, on_gpu: bool, fast: bool) -> Counter[str]:
    """The second step, as the first also makes the optimiser's state."""
    opt = {
        "model": "classify",
        "is_train": True,
        "gpu_ids": [0] if on_gpu else [],
        "netG": {"net_type": "classifier", "backbone": "resnet50", "num_classes": 1000},
        "train": {"G_optimizer_type": optimizer, "G_optimizer_wd": 1e-4, "fast": fast, "precision": "fp32"},
    }
    batch = {"L": torch.rand(2, 3, 64, 64), "label": torch.tensor([0, 1])}
    with pretend_gpu() if on_gpu else nullcontext():
        model = define_Model(dict_to_nonedict(opt))
        model.init_train()
        model.train_step(batch, 1)
        with Operations() as operations:
            model.train_step(batch, 2)
    return operations.counts


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    row = table("Operations in a step of ResNet-50, with 1,000 classes", "Device", "Weights", "LARS", "Muon", "Guard")
    for device, on_gpu in (("CPU", False), ("pretend GPU", True)):
        for layout, fast in (("default", False), ("channels-last", True)):
            lars, muon = (count_step(optimizer, on_gpu, fast) for optimizer in ("lars", "muon"))
            row(device, layout, *(f"{count:,}" for count in (lars["optimiser"], muon["optimiser"], lars["guard"])))


if __name__ == "__main__":
    main()

"""Training on one GPU against the baseline: steps a second, how busy the GPU is, and what `fast` does to PSNR.

`--rehearse` runs the same code on the CPU at tiny sizes, where the figures mean nothing.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import baseline
import runs
import torch
from measure import parser_for, race, ratio, scratch, spread, table
from photos import sample_photos
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from data.select_dataset import define_Dataset
from kairkit.core.devices import usable_cores

CASES = {  # the recipe, the batch, and the steps of a run for PSNR
    "DnCNN": ("denoising/dncnn", 64, 1000),
    "RRDB": ("sr/rrdb", 16, 150),
    "SwinIR": ("sr/swinir_classical", 8, 150),
    "ResNet-50": ("classify/imagenet_resnet50", 64, 0),
}
TINY = {
    "DnCNN": {"netG.nb": 3, "netG.nc": 8},
    "RRDB": {"netG.nb": 1, "netG.nc": 8, "datasets.train.H_size": 16},
    "SwinIR": {"netG": {"depths": [2], "num_heads": [2], "embed_dim": 8}, "datasets.train.H_size": 32},
    "ResNet-50": {"netG.backbone.name": "resnet18", "datasets.train.image_size": 32},
}
FAST = {"train.fast": True}


def theirs(recipe: runs.Recipe, steps: int) -> Iterator[float]:
    opt = recipe.options()
    block = opt["datasets"]["train"]
    dataset = define_Dataset(block) if opt["model"] == "classify" else baseline.WholePhotos(block)
    opt["meta"] = getattr(dataset, "meta", None)
    while True:
        yield baseline.train(opt, dataset, steps, steps).step.wall


def ours(recipe: runs.Recipe, steps: int) -> Iterator[tuple[float, float]]:
    """A step's time, and the device's working time in a step. That is profiled in the warm-up."""
    on_gpu = bool(recipe.changes["gpu_ids"])
    activity, kind = (ProfilerActivity.CUDA, DeviceType.CUDA) if on_gpu else (ProfilerActivity.CPU, DeviceType.CPU)

    def watch(step: int) -> None:
        if step in (steps, steps + 2):
            runs.now()  # waits for the device
            profiler.start() if step == steps else profiler.stop()

    while True:
        profiler = profile(activities=[activity])
        seconds = runs.train(recipe, steps + 4, 2 * steps, watch).step.wall
        spans = [
            event.time_range
            for event in profiler.events()
            if event.device_type == kind and not event.is_user_annotation
        ]
        busy = end = 0.0
        for start, stop in sorted((span.start, span.end) for span in spans):  # streams overlap
            busy, end = busy + max(0, stop - max(start, end)), max(end, stop)
        yield seconds, busy / 1e6 / 2


def psnr(recipe: runs.Recipe, steps: int) -> Iterator[float | None]:
    yield runs.train(recipe.but({"train.G_scheduler_type": "cosine", "train.E_decay": 0}), 1, steps - 1).psnr


def recipe_for(name: str, folder: Path, rehearse: bool) -> runs.Recipe:
    path, batch, _ = CASES[name]
    classifies = path.startswith("classify")
    data = {"dataroot": str(folder / "classes")} if classifies else {"dataroot_H": str(folder / "photos")}
    workers = 0 if rehearse else min(8, usable_cores())
    train = {**data, "dataloader_batch_size": 2 if rehearse else batch, "dataloader_num_workers": workers}
    changes = {"gpu_ids": [] if rehearse else [0], "datasets.train": train, "train.manual_seed": 0, "train.fast": False}
    recipe = runs.Recipe(path, changes | ({"train.total_epoch": None} if classifies else {}))
    return recipe.but(TINY[name] if rehearse else {})


def main() -> None:
    parser = parser_for(__doc__, CASES, rounds=2)
    parser.add_argument("--compile", nargs="*", choices=CASES, default=["DnCNN"], help="also run with CUDA graphs")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (rehearse := arguments.rehearse) and not torch.cuda.is_available():
        raise SystemExit("There is no GPU here. --rehearse tries this benchmark's code on the CPU.")
    steps, size, threads = (1, (96, 96), 1) if rehearse else (16, (1356, 2040), min(4, usable_cores()))
    title = "A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name()
    row = table(title, "Network", "Trainer", "Steps a second", "Ratio", "Busy", "PSNR, dB")
    with scratch() as folder:
        sample_photos(folder / "photos", 16, size)
        test = {
            "datasets.test.dataroot_H": str(sample_photos(folder / "test", 2, (64, 64) if rehearse else (256, 256)))
        }
        for label in "ab":
            sample_photos(folder / "classes" / label, 32, (64, 64) if rehearse else (375, 500))
        for name in arguments.only:
            recipe = recipe_for(name, folder, rehearse)
            variants: dict[str, dict[str, Any]] = {"float32": {}, "`fast`": FAST}
            scores = {}
            if length := CASES[name][2]:
                scored = {
                    key: partial(psnr, recipe.but(test | v), 2 if rehearse else length) for key, v in variants.items()
                }
                scores = {key: f"{found[0]:.3f}" for key, found in race(scored, 1, threads, warm_up=0).items()}
            if name in arguments.compile:
                variants["`fast`, CUDA graphs"] = {**FAST, "train.compile": "reduce-overhead"}
            recipe = recipe.but({"datasets.test": None})
            contenders = {key: partial(ours, recipe.but(changes), steps) for key, changes in variants.items()}
            if name != "SwinIR" or find_spec("spandrel"):  # which has its authors' code
                contenders["Baseline"] = partial(theirs, recipe, steps)
            figures = race(contenders, arguments.rounds, threads, 0)
            slow = figures.pop("Baseline", None)
            row(name, "Baseline", spread(1 / seconds for seconds in slow) if slow else "needs spandrel", "", "", "")
            for key, found in figures.items():
                times, busy = [seconds for seconds, _ in found], (100 * work / seconds for seconds, work in found)
                gain = ratio(slow, times) if slow else ""
                row(name, key, spread(1 / t for t in times), gain, spread(busy, "%"), scores.get(key, ""))


if __name__ == "__main__":
    main()

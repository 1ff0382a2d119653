"""The time for one training sample of `dataset_type: realesrgan`, beside Real-ESRGAN's own code, on one thread.

python benchmarks/degradation.py McMaster --original BasicSR Real-ESRGAN

`--original` names checkouts of those two projects. Their code is run as it is, but for the device.
"""

import importlib
import itertools
import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from measure import Timing, parser_for, race, ratio, scratch, spread, table, timed

SAMPLES = 18


def ours(photos: str) -> Iterator[Timing]:
    from kairkit.core.memory import keep_freed_memory
    from kairkit.core.seed import seed_generators
    from kairkit.data.select_dataset import define_Dataset

    keep_freed_memory()  # as in a training run
    dataset = define_Dataset({"dataset_type": "realesrgan", "phase": "train", "dataroot_H": photos})
    indices = itertools.cycle(range(len(dataset)))
    seed_generators(0)
    while True:
        yield timed(lambda: dataset[next(indices)], 10 * SAMPLES)


def original(photos: str, basicsr: Path, realesrgan: Path, folder: Path) -> Iterator[Timing]:
    """Real-ESRNet's, which sharpens once as ours does. The pool is left out."""
    import torch
    import yaml

    for name, checkout in (("basicsr", basicsr), ("realesrgan", realesrgan)):  # their `__init__` needs an installation
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(checkout / name)]
    torch.nn.Module.cuda = lambda module: module
    tools = importlib.import_module("basicsr.utils")
    module = importlib.import_module("realesrgan.models.realesrnet_model")
    kind = importlib.import_module("realesrgan.data.realesrgan_dataset").RealESRGANDataset

    opt = yaml.safe_load((realesrgan / "options/train_realesrnet_x4plus.yml").read_text())
    (folder / "list.txt").write_text("\n".join(sorted(os.listdir(photos))))
    dataset = kind(opt["datasets"]["train"] | {"dataroot_gt": photos, "meta_info": folder / "list.txt"})
    model = object.__new__(module.RealESRNetModel)
    vars(model).update(opt=opt, is_train=True, device="cpu", _dequeue_and_enqueue=bool)
    vars(model).update(jpeger=tools.DiffJPEG(differentiable=False), usm_sharpener=tools.USMSharp())
    indices = itertools.cycle(range(len(dataset)))
    while True:
        yield timed(lambda: model.feed_data(torch.utils.data.default_collate([dataset[next(indices)]])), SAMPLES)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("photos", help="a folder of photos of at least 400 x 400")
    parser.add_argument("--original", nargs=2, type=Path, metavar=("BASICSR", "REAL_ESRGAN"))
    args = parser.parse_args()
    with scratch() as folder:
        contenders = {"kairkit": partial(ours, args.photos)}
        if args.original:
            contenders["Real-ESRGAN"] = partial(original, args.photos, *args.original, folder)
        times = {name: [each.cpu for each in found] for name, found in race(contenders, args.rounds, threads=1).items()}
    row = table("A target of 256 x 256 at scale 4, in CPU time", "Code", "A sample", "Samples a second", "Over kairkit")
    for name, seconds in times.items():
        milliseconds = spread((1000 * each for each in seconds), " ms")
        row(name, milliseconds, f"{1 / statistics.median(seconds):.3g}", ratio(seconds, times["kairkit"]))


if __name__ == "__main__":
    main()

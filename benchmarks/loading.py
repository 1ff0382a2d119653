"""Training patches per CPU-second from 2040x1356 PNG photos, on one core, batching included.

BasicSR takes part if this runs in its environment, which `everything.py` sets up.
"""

import cProfile
import importlib.util
import pstats
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import baseline
import cv2
from measure import Timing, alone, parser_for, race, ratio, scratch, shares, spread, table
from photos import sample_photos
from torch.utils.data import DataLoader, RandomSampler

from data.select_dataset import define_Dataset
from kairkit.core.memory import keep_freed_memory
from kairkit.stream.loaders import TrainLoader
from utils.utils_image import imresize_np

CASES = {
    "sr": {"H_size": 96},
    "dncnn": {"H_size": 40, "n_channels": 1},
    "jpeg": {"H_size": 126},
    "srmd": {"H_size": 96},
    "usrnet": {"H_size": 96},
    "blindsr": {"H_size": 320, "lq_patchsize": 72},
}
PHOTOS, BATCH, ROUND_SECONDS = 16, 16, 0.4


def block_of(kind: str, photos: Path) -> dict[str, Any]:
    shared = {"phase": "train", "scale": 4, "n_channels": 3, "dataloader_batch_size": BATCH}
    return {**shared, "dataset_type": kind, "dataroot_H": str(photos), **CASES[kind]}


def seconds_a_patch(batches: Iterator[Any], least: float = ROUND_SECONDS) -> float:
    start, patches = Timing.now(), 0
    while not patches or Timing.now().since(start).cpu < least:
        patches += len(next(iter(next(batches).values())))
    return Timing.now().since(start, patches).cpu


def costliest(batches: Iterator[Any]) -> str:
    with cProfile.Profile() as profiler:
        seconds_a_patch(batches, 1)
    functions = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    return shares([(name.strip("<>").removeprefix("built-in method "), f[2]) for (*_, name), f in functions.items()])


def ours(block: dict[str, Any], measure: Callable[..., Any] = seconds_a_patch) -> Iterator[Any]:
    keep_freed_memory()
    loader = TrainLoader(define_Dataset(block), block, seed=0)
    with loader.steps(1, None) as batches:
        for _ in range(loader.stream.steps_for(2)):  # one pass fills the cache and the next maps it
            next(batches)
        while True:
            yield measure(batches)


def plain_loader(make_dataset: Callable[[], Any], batch: int) -> Iterator[float]:
    dataset = make_dataset()
    batches = iter(DataLoader(dataset, batch, sampler=RandomSampler(dataset, num_samples=10**9)))
    while True:
        yield seconds_a_patch(batches)


def basicsr_dataset(photos: Path) -> Any:
    """BasicSR's pairs after its recommended preparation: sub-images of 480 px, 240 px apart, and their reductions."""
    from torchvision.transforms import functional

    sys.modules["torchvision.transforms.functional_tensor"] = functional  # BasicSR imports it; torchvision dropped it
    from basicsr.data.paired_image_dataset import PairedImageDataset

    roots = {name: photos.with_name(name) for name in ("gt", "lq")}
    for root in roots.values():
        root.mkdir()
    H = cv2.imread(str(photos / "0000.png"))
    images = {"gt": (H, 4), "lq": (imresize_np(H, 1 / 4).clip(0, 255).round().astype("uint8"), 1)}
    for top in range(0, H.shape[0] // 4 - 119, 60):
        for left in range(0, H.shape[1] // 4 - 119, 60):
            for name, (image, s) in images.items():
                part = image[top * s : (top + 120) * s, left * s : (left + 120) * s]
                cv2.imwrite(str(roots[name] / f"{top}_{left}.png"), part, [cv2.IMWRITE_PNG_COMPRESSION, 3])
    options = {"phase": "train", "scale": 4, "gt_size": 96, "use_hflip": True, "use_rot": True}
    folders = {f"dataroot_{name}": str(root) for name, root in roots.items()}
    return PairedImageDataset({**options, **folders, "io_backend": {"type": "disk"}})


def main() -> None:
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--profile", action="store_true", help="list the costliest functions instead")
    arguments = parser.parse_args()
    columns = ("Own time",) if arguments.profile else ("kairkit", "Against", "Theirs", "Ratio")
    row = table("Patches per CPU-second", "Type", *columns)
    with scratch() as folder:
        photos = sample_photos(folder / "photos", PHOTOS)
        for kind in arguments.only:
            block = block_of(kind, photos)
            label = f"`{kind}`, {block['H_size']} px"
            if arguments.profile:
                row(label, alone(partial(ours, block, costliest)))
                continue
            contenders = {"ours": partial(ours, block)}
            if hasattr(baseline.WholePhotos, kind):
                contenders["baseline"] = partial(plain_loader, partial(baseline.WholePhotos, block), 4)
            if kind == "sr" and importlib.util.find_spec("basicsr"):
                contenders["BasicSR, pre-cut"] = partial(plain_loader, partial(basicsr_dataset, photos), BATCH)
            figures = race(contenders, arguments.rounds, threads=1)
            rates = {name: spread(1 / seconds for seconds in found) for name, found in figures.items()}
            our_times = figures.pop("ours")
            for cells in [(n, rates[n], ratio(times, our_times)) for n, times in figures.items()] or [("", "", "")]:
                row(label, rates["ours"], *cells)


if __name__ == "__main__":
    main()

"""What `dataloader_reuse` gains: `dncnn` patches per CPU-second from 160 PNG photos of 2040x1356, with two workers.

Each round is a real run of one pass over the photos, with the least of networks. It counts all processes, from the
start of the workers to the last step, so every decode and every step is in it.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import runs
from growth import PHOTO_BYTES, PHOTOS, linked
from measure import parser_for, race, ratio, scratch, spread, table

from kairkit.core.cache import clear_cache
from kairkit.stream.loaders import TrainLoader

COPIES, BATCH, WORKERS, REUSE = 10, 16, 2, 64
CASES = {"beyond": "Ten times the cache's budget", "first": "It fits the cache, in the first pass"}


def cpu_seconds() -> float:
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def seconds_a_patch(photos: Path, case: str, reuse: int) -> Iterator[float]:
    os.environ["KAIRKIT_CACHE"] = str(photos.with_name(f"cache_{reuse}"))
    if case == "beyond":
        os.environ["KAIRKIT_CACHE_GB"] = str(PHOTOS * PHOTO_BYTES / 3 / 1e9)  # they are read as grey
    changes = {"netG.nb": 2, "netG.nc": 1, "train.G_optimizer_type": "adam", "datasets.train.H_size": 40}
    recipe = runs.Recipe("denoising/small", changes).on(photos, BATCH, WORKERS)
    recipe = recipe.but({"datasets.train.dataloader_reuse": reuse})
    last, marks, steps = PHOTOS * COPIES * reuse // BATCH, [], TrainLoader.steps

    def start_loading(*arguments: Any, **options: Any) -> Any:
        marks.append(cpu_seconds())
        return steps(*arguments, **options)

    def after_step(step: int) -> None:
        if step == last:  # the workers are still there
            marks.append(cpu_seconds())

    clear_cache()
    while True:
        with patch.object(TrainLoader, "steps", start_loading):
            runs.train(recipe, 1, last - 1, after_step)
        if case == "first":
            clear_cache()
        yield (marks[-1] - marks[-2]) / (last * BATCH)


def main() -> None:
    arguments = parser_for(__doc__, CASES, rounds=3).parse_args()
    row = table("Patches per CPU-second", "The set", "Without", f"With {REUSE}", "Ratio")
    with scratch() as folder:
        photos = linked(folder / "photos", COPIES)
        for case in arguments.only:
            contenders = {str(reuse): partial(seconds_a_patch, photos, case, reuse) for reuse in (1, REUSE)}
            times = race(contenders, arguments.rounds, threads=1).values()
            row(CASES[case], *(spread(1 / each for each in seconds) for seconds in times), ratio(*times))


if __name__ == "__main__":
    main()

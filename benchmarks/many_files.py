"""How a start grows with the number of files: `main_train.py` with `sr` and one step, once torch is imported."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import runs
from measure import alone, parser_for, scratch, spread, table, timed

import main_train
from kairkit.media.imageio import write_image

LINKS = 1000  # to one file, as NTFS allows no more


def add_names(folder: Path, numbers: range, suffix: str, side: int) -> None:
    for number in numbers:
        path = os.path.join(folder, f"{number:07}{suffix}.png")
        if (number - numbers.start) % LINKS == 0:
            write_image(original := path, np.zeros((side, side, 3), np.uint8))
        else:
            os.link(original, path)


def peak_bytes() -> int:
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start(recipe: runs.Recipe) -> Iterator[tuple[float, int]]:
    yield timed(partial(runs.run_command, main_train, *recipe.flags)).cpu, peak_bytes()


def main() -> None:
    parser = parser_for(__doc__, rounds=1)
    parser.add_argument("--files", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    arguments = parser.parse_args()
    row = table("A start", "Images", "CPU time", "Peak memory", "As pairs", "Peak memory")
    with scratch() as folder:
        counts = sorted(arguments.files)
        recipe = runs.Recipe("sr/small", {"train.total_iter": 1, "datasets.train.H_size": 16}).on(folder / "H", 4)
        for written, count in zip([0, *counts], counts):
            add_names(folder / "H", range(written, count), "", 16)
            add_names(folder / "L", range(written, count), "x2", 8)
            cells = []
            for inputs in (None, str(folder / "L")):
                changed = recipe.but({"datasets.train.dataroot_L": inputs, "path.root": str(folder)})
                tasks = (f"run_{count}_{len(cells)}_{number}" for number in range(arguments.rounds))
                seconds, peaks = zip(*(alone(partial(start, changed.but({"task": task}))) for task in tasks))
                cells += [spread(seconds, " s"), spread((peak / 1e6 for peak in peaks), " MB")]
            row(f"{count:,}", *cells)


if __name__ == "__main__":
    main()

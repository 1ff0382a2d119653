"""Time and memory to open a paired training set, as its number of files grows: python benchmarks/many_files.py"""

import argparse
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from data.select_dataset import DATASETS, define_Dataset
from kairkit.media.imageio import encode_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[10_000, 100_000])
    counts = sorted(parser.parse_args().pairs)
    H, L = (encode_image("a.png", np.zeros((side, side, 3), np.uint8)) for side in (16, 8))
    DATASETS.resolve("sr")  # imports torch, which would count as the first set's memory

    with tempfile.TemporaryDirectory() as name:
        folders = {key: Path(name, key) for key in ("dataroot_H", "dataroot_L")}
        block = {"dataset_type": "sr", "phase": "train", "scale": 2, "H_size": 16, **folders}
        for folder in folders.values():
            folder.mkdir()
        for written, count in zip([0, *counts], counts):
            for index in range(written, count):
                (folders["dataroot_H"] / f"{index}.png").write_bytes(H)
                (folders["dataroot_L"] / f"{index}x2.png").write_bytes(L)
            tracemalloc.start()  # it slows Python down, so the timed pass comes after it
            define_Dataset(block)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            start = time.process_time()
            define_Dataset(block)
            print(f"{count:,} pairs: {time.process_time() - start:.1f} s of CPU, {peak / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main()

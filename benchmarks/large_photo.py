"""Peak memory of restoring one large photo with DnCNN: python benchmarks/large_photo.py [--megapixels 24]"""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

LIMIT_BYTES = 2e9


def prepare(folder: Path, height: int, width: int, channels: int) -> None:
    """Write a photo and an untrained 17-layer DnCNN: neither's content affects the memory."""
    import numpy as np

    from kairkit.media.imageio import write_image
    from kairkit.weights.files import save_weights
    from models.network_dncnn import DnCNN

    write_image(folder / "photo.png", np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))
    save_weights(folder / "dncnn.pth", DnCNN(in_nc=channels, out_nc=channels, nc=64, nb=17, act_mode="R"))


def peak_bytes(command: list[str | Path]) -> int:
    process = subprocess.Popen(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"main_test.py ended with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=24)
    parser.add_argument("--channels", type=int, choices=(1, 3), default=3)
    arguments = parser.parse_args()
    if not hasattr(os, "wait4"):
        raise SystemExit("This benchmark reads peak memory as Linux and macOS report it.")
    height = round(math.sqrt(arguments.megapixels * 1e6 / 1.5))
    width = round(1.5 * height)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, because a child's peak starts from that of its parent.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(prepare, (folder, height, width, arguments.channels))
        files = ["--model_path", folder / "dncnn.pth", "--input", folder / "photo.png", "--output", folder / "out"]
        start = time.perf_counter()
        peak = peak_bytes([sys.executable, ROOT / "main_test.py", *map(str, files)])
        seconds = time.perf_counter() - start

    print(f"{width} x {height} x {arguments.channels}: peak memory {peak / 1e9:.2f} GB, {seconds:.0f} s")
    if peak >= LIMIT_BYTES:
        raise SystemExit(f"That is over the target of {LIMIT_BYTES / 1e9:.0f} GB.")


if __name__ == "__main__":
    main()

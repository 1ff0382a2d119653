"""Peak memory of restoring a video of N and of 10 N frames: python benchmarks/video_memory.py [--frames 100]"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from large_photo import ROOT, peak_bytes

RECIPE = ROOT / "options/video/small.json"
RATE, SAMPLE_RATE = 25, 48_000
MOST_GROWTH = 0.05


def write_clip(path: Path, count: int, height: int, width: int) -> None:
    """A noisy pattern that drifts, with noise for sound: both compress badly, so held packets would show."""
    import av
    import cv2
    import numpy as np

    rng = np.random.default_rng(0)
    pattern = cv2.resize(rng.integers(40, 200, (12, 16, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    with av.open(str(path), "w") as output:
        video = output.add_stream("libx264", RATE, {"preset": "ultrafast"}, width=width, height=height)
        sound = output.add_stream("pcm_s16le", SAMPLE_RATE)
        for number in range(count):
            pixels = np.roll(pattern, number, axis=1) // 2 + rng.integers(0, 100, pattern.shape, np.uint8)
            samples = rng.integers(-999, 999, (1, 2 * SAMPLE_RATE // RATE), np.int16)
            chunk = av.AudioFrame.from_ndarray(samples, format="s16", layout="stereo")
            chunk.sample_rate = SAMPLE_RATE
            output.mux(video.encode(av.VideoFrame.from_ndarray(pixels)) + sound.encode(chunk))
        output.mux(video.encode(None) + sound.encode(None))


def prepare(folder: Path, counts: list[int], height: int, width: int) -> None:
    """Write the clips and untrained weights, whose values do not affect the memory."""
    from kairkit.config.options import read_layers
    from kairkit.weights.files import save_weights
    from models.network_dncnn import DnCNN
    from models.select_network import build_network, registry_of

    for count in counts:
        write_clip(folder / f"{count}.mov", count, height, width)
    save_weights(folder / "image.pth", DnCNN(in_nc=3, out_nc=3, nc=32, nb=5, act_mode="R"))
    block = read_layers(RECIPE).values["netG"]
    save_weights(folder / "video.pth", build_network(block, registry_of(block["net_type"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100, help="N, which should be at least two of the model's chunks")
    parser.add_argument("--size", type=int, nargs=2, default=(320, 180), metavar=("WIDTH", "HEIGHT"))
    arguments = parser.parse_args()
    if not hasattr(os, "wait4"):
        raise SystemExit("This benchmark reads peak memory as Linux and macOS report it.")
    counts, (width, height) = [arguments.frames, 10 * arguments.frames], arguments.size

    rows, growths = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, because a child's peak starts from that of its parent.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(prepare, (folder, counts, height, width))
        models = {"DnCNN, 5 layers": [folder / "image.pth"], "video/small": [folder / "video.pth", "--opt", RECIPE]}
        for label, model in models.items():
            peaks = []
            for count in counts:
                flags = ["--model_path", *model, "--input", folder / f"{count}.mov", "--output", folder / "out"]
                start = time.perf_counter()
                peaks.append(peak_bytes([sys.executable, ROOT / "main_test.py", *flags]))
                rows.append(f"{label}, {count} frames: {peaks[-1] / 1e6:.0f} MB, {time.perf_counter() - start:.0f} s")
            growths.append(peaks[1] / peaks[0] - 1)

    print(*rows, sep="\n")
    print(f"The added frames of {width} x {height} are {9 * counts[0] * height * width * 12 / 1e6:.0f} MB as floats.")
    if max(growths) > MOST_GROWTH:
        raise SystemExit(f"Memory grew by {max(growths):.0%}, which is over the target of {MOST_GROWTH:.0%}.")


if __name__ == "__main__":
    main()

"""The size of `report.html` and the CPU time to refresh it, after a million synthetic steps that were all logged.

python benchmarks/report_refresh.py [PHOTOS]

With a folder of colour photos, also the report's share of the validations of a small denoiser that is tested on them.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import kairkit
import main_train
from kairkit.run.journal import Journal
from kairkit.run.report.html import Report, read_data
from kairkit.run.report.picks import Picker
from kairkit.run.report.records import METRICS
from kairkit.run.validation import Validation

STEPS = 1_000_000
INTERVAL = 5000
VALIDATIONS = 30


def log_steps(folder: Path, journal: Journal, steps: range) -> None:
    with open(folder / METRICS, "a", encoding="utf-8") as file:
        for step in steps:
            loss = random.lognormvariate(0, 0.1) * (30 if step % 345_678 == 0 else 1) / step**0.3
            print(
                json.dumps({"step": step, "phase": "train", "lr": 1e-4 / 2 ** (step // 200_000), "G_loss": loss}),
                file=file,
            )
            if step % INTERVAL == 0:
                scores = {"psnr": 30 - 20 * loss, "ssim": 0.9 - loss}
                print(json.dumps({"step": step, "phase": "test", **scores}), file=file)
                journal.validations.append({"step": step, "G": scores["psnr"]})


def measure(folder: Path) -> None:
    journal = Journal(0, metric="psnr")
    opt = {"task": "synthetic", "path": {"task": str(folder)}, "datasets": {}}
    report = Report(opt, SimpleNamespace(), journal, 0, None)
    for name, steps in (("first", range(1, STEPS + 1)), ("next", range(STEPS + 1, STEPS + INTERVAL + 1))):
        log_steps(folder, journal, steps)
        start = time.process_time()
        report.write(steps[-1], "In progress", {})
        print(f"{name} refresh: {time.process_time() - start:.2f} s")
    for path in (folder / METRICS, report.path):
        print(f"{path.name}: {path.stat().st_size / 1000:,.0f} kB")


def time_calls(owner: type, name: str, seconds: Counter[str]) -> None:
    method = getattr(owner, name)

    def timed(*args: Any) -> Any:
        start = time.process_time()
        result = method(*args)
        seconds[f"{owner.__name__}.{name}"] += time.process_time() - start
        return result

    setattr(owner, name, timed)


def measure_validations(folder: Path, photos: str) -> None:
    seconds: Counter[str] = Counter()
    for owner, name in (
        (Validation, "__call__"),
        (Picker, "watch"),
        (Picker, "picks"),
        (Report, "show"),
        (Report, "write"),
    ):
        time_calls(owner, name, seconds)
    changes = {"path.root": folder, "task": "run", "n_channels": 3}
    changes |= {"netG.in_nc": 3, "netG.out_nc": 3, "netG.nc": 16, "netG.nb": 4}
    changes |= {f"datasets.{part}.dataroot_H": photos for part in ("train", "test")}
    changes |= {"train.total_iter": 5 * VALIDATIONS, "train.checkpoint_test": 5, "train.save_images": 3}
    recipe = kairkit.ROOT / "options/denoising/small.json"
    if status := main_train.main(["--opt", str(recipe), "--set", *(f"{k}={v}" for k, v in changes.items())]):
        sys.exit(status)
    for name, total in seconds.items():
        print(f"{name}: {total / VALIDATIONS:.3f} s for each validation")
    path = folder / "run/report.html"
    (shown,) = read_data(path)["galleries"]
    side = max(image["width"] for image in shown["images"].values())
    print(f"{path.name}: {path.stat().st_size / 1000:,.0f} kB, {len(shown['steps'])} steps, crops of {side}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", nargs="?", help="a folder of colour photos")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary))
        if photos:
            measure_validations(Path(temporary), photos)


if __name__ == "__main__":
    main()

"""The size of `report.html` and the CPU time to refresh it, after a million synthetic steps that were all logged.

python benchmarks/report_refresh.py
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

from kairkit.run.journal import Journal
from kairkit.run.report.html import Report
from kairkit.run.report.records import METRICS

STEPS = 1_000_000
INTERVAL = 5000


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary))

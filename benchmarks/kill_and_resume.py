"""Kill a run with SIGKILL at random moments, resume it, and compare its end with that of an unbroken run.

Each trial is a run of its own, with BatchNorm, E, accumulation, data workers, a merge in mid-run and frequent saves.
The trials take turns between the built-in task and a user's task with nested state.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from photos import sample_photos

STEPS = 24
OPTIONS = {
    "gpu_ids": [],
    "n_channels": 1,
    "merge_bn": True,
    "merge_bn_startpoint": 12,
    "datasets": {
        "train": {"dataset_type": "dncnn", "dataroot_H": "train", "H_size": 24, "dataloader_num_workers": 1},
        "test": {"dataset_type": "dncnn", "dataroot_H": "test"},
    },
    "netG": {"net_type": "dncnn", "nc": 8, "nb": 4, "act_mode": "BR"},
    "train": {
        "G_optimizer_lr": 1e-3,
        "G_optimizer_reuse": True,
        "E_decay": 0.9,
        "accumulation_steps": 2,
        "manual_seed": 1,
        "total_iter": STEPS,
        "checkpoint_print": 1,
        "checkpoint_save": 2,
        "checkpoint_test": 6,
    },
}
MODELS = {"built-in": "plain", "nested": f"{Path(__file__).with_name('nested_task.py').resolve()}:NestedTask"}
COMPARED = [f"models/{STEPS}_{label}.pth" for label in ("G", "E", "optimizerG")]
COMPARED += ["models/best/best_G.pth", "metrics.jsonl"]


def train(folder: Path, task: str, model: str) -> None:
    import main_train

    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    multiprocessing.set_start_method(None, force=True)
    sys.exit(main_train.main(["--opt", "opt.json", "--set", f"task={task}", f"model={MODELS[model]}"]))


def run(folder: Path, task: str, model: str, kill_after: float | None = None) -> int | None:
    process = multiprocessing.Process(target=train, args=(folder, task, model))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    return process.exitcode


def contents(run_folder: Path) -> list[object]:
    import torch

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.numpy().tobytes() if isinstance(value, torch.Tensor) else value

    paths = [run_folder / name for name in COMPARED]
    return [plain(torch.load(path)) if path.suffix == ".pth" else path.read_bytes() for path in paths]


def moment(run_folder: Path) -> str:
    models = run_folder / "models"
    steps = {path.name.split("_")[0] for path in models.glob("*_G.pth")}
    if list(models.rglob(".*.partial")) or any(not (models / f"{step}_state.pth").exists() for step in steps):
        return "inside a write"
    return "between saves" if steps else "before the first save"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "forkserver" in multiprocessing.get_all_start_methods():  # else nearly every kill would hit the imports
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(["torch._dynamo", "tensorboardX", "cv2", "pydantic"])

    with tempfile.TemporaryDirectory() as name:
        folder, rng, moments, different = Path(name), random.Random(args.seed), Counter[str](), 0
        os.environ["KAIRKIT_CACHE"] = str(folder / "cache")
        sample_photos(folder / "train", count=4, size=(96, 96))
        sample_photos(folder / "test", count=2, size=(48, 48))
        (folder / "opt.json").write_text(json.dumps(OPTIONS))
        run(folder, "warm-up", "built-in")
        durations, expected, trials = {}, {}, Counter[str]()
        for model in MODELS:
            started = time.monotonic()
            run(folder, model, model)
            durations[model], expected[model] = time.monotonic() - started, contents(folder / "runs" / model)

        while trials.total() < args.kills:
            model = list(MODELS)[trials.total() % len(MODELS)]
            shutil.rmtree(folder / "runs" / "cut", ignore_errors=True)
            if run(folder, "cut", model, kill_after=rng.uniform(0, durations[model])) == 0:
                continue  # it finished first
            trials[model] += 1
            moments[moment(folder / "runs" / "cut")] += 1
            different += run(folder, "cut", model) != 0 or contents(folder / "runs" / "cut") != expected[model]
    print(f"{args.kills - different} of {args.kills} killed runs ended identical. Killed: {dict(moments)}")
    print(f"Tasks: {dict(trials)}")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Train and test a small model on data that needs no download. Everything is written under `demo/`."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import demo_data

import kairkit
import main_test
import main_train
from data.select_dataset import define_Dataset
from kairkit.media.imageio import read_image, write_image
from kairkit.run.evaluation import side_by_side
from utils.utils_image import calculate_psnr, imresize, tensor2uint


def roots(key: str) -> dict[str, str]:
    return {f"{part}.{key}": part for part in ("train", "test")}


@dataclass(frozen=True)
class Demo:
    options: str
    make_data: Callable[[Path], None] | None
    """None: the dataset draws its own samples."""
    changes: dict[str, Any] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=lambda: roots("dataroot"))
    """The folder of the data for each key of `datasets`."""
    caveat: str = "The data and its labels are synthetic."
    own_file: str | None = None
    """Among the data, for `--input`."""

    @property
    def restores_photos(self) -> bool:
        return self.make_data in (demo_data.photos, demo_data.noisy_photos)


def steps(count: int) -> dict[str, int]:
    every = {"train.checkpoint_test": count // 4, "train.checkpoint_save": count // 2}
    return {"train.total_iter": count, "train.checkpoint_print": count // 20, **every}


# The recipe's backbone is a download. Random features are enough to tell where a shape is.
UNTRAINED_FEATURES = {
    "netG.backbone": "convnet",
    "datasets.train.image_size": 32,
    "datasets.train.resize": 32,
    "train.G_optimizer_lr": 5e-3,
}
NOISY_AND_CLEAN = {"train.dataroot_L": "train", "test.dataroot_H": "test"}
IMAGES_AND_MASKS = {
    f"{part}.dataroot_{side}": f"{part}/{folder}"
    for part in ("train", "test")
    for side, folder in (("L", "images"), ("H", "masks"))
}
DEMOS = {
    "denoising": Demo("options/denoising/small", demo_data.photos, roots=roots("dataroot_H")),
    "neighbors": Demo("options/denoising/noisy_only", demo_data.noisy_photos, steps(400), NOISY_AND_CLEAN),
    "sr": Demo("options/sr/small", demo_data.photos, roots=roots("dataroot_H")),
    "gan": Demo("options/gan/small", demo_data.photos, roots=roots("dataroot_H")),
    "video": Demo(
        "options/video/small",
        demo_data.photo_pans,
        steps(600),
        roots("dataroot_gt"),
        caveat="Motion and noise are synthetic.",
        own_file="noisy.avi",
    ),
    "classify": Demo("options/classify/small", demo_data.synthetic_shapes, steps(300)),
    "moco": Demo("options/moco/small", demo_data.synthetic_shapes, steps(200) | {"train.queue_size": 256}),
    "simclr": Demo("options/simclr/small", demo_data.synthetic_shapes, steps(200)),
    "burst": Demo(
        "options/burst/small",
        demo_data.photo_tiles,
        {**steps(200), "path.backbone_init_from": None},
        caveat="The noise is synthetic.",
    ),
    "clips": Demo("options/clips/small_rnn", demo_data.synthetic_videos, steps(800) | UNTRAINED_FEATURES),
    "grounding": Demo("options/grounding/small", None, steps(600)),
    "segment": Demo(
        "examples/segment", demo_data.synthetic_scenes, steps(800), IMAGES_AND_MASKS, own_file="test/images"
    ),
}


def run(script: Any, *words: object) -> None:
    """What typing the command would do, without importing torch again."""
    argv = [str(word) for word in words]
    print(f"\n$ python {Path(script.__file__).name} {shlex.join(argv)}\n", flush=True)
    if status := script.main(argv):
        sys.exit(status)


def compare_with_input(run_folder: Path) -> None:
    """Score the test set's inputs as its outputs were scored, and put both beside the original."""
    opt = json.loads(max(run_folder.glob("options/*.json")).read_text(encoding="utf-8"))
    test_set, scale = define_Dataset(opt["datasets"]["test"]), opt["scale"]
    border, scores = scale if scale > 1 else 0, []
    for index in reversed(range(len(test_set))):
        sample = test_set[index]
        before, original = tensor2uint(imresize(sample["L"], scale)), tensor2uint(sample["H"])
        after = read_image(run_folder / "test" / f"{Path(sample['H_path']).stem}_E.png", opt["n_channels"])
        after = after.reshape(original.shape)
        scores.append([calculate_psnr(picture, original, border) for picture in (before, after)])
    write_image(run_folder / "before_after.png", side_by_side({"L": before, "E": after, "H": original}, side=None))
    start, end = map(fmean, zip(*scores))
    print(f"\n{'Bicubic' if scale > 1 else 'Noisy'} {start:.2f} dB, restored {end:.2f} dB: {end - start:+.2f} dB.")
    print(f"Before, after and the original: {run_folder / 'before_after.png'}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="denoising", choices=DEMOS)
    parser.add_argument("--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="change an option")
    args = parser.parse_args(argv)
    demo, run_folder = DEMOS[args.task], Path("demo", args.task)

    changes = {"path.root": "demo", "task": args.task, **demo.changes}
    if demo.make_data:
        data = Path("demo", "data", demo.make_data.__name__)
        if not (data / ".complete").exists():
            demo.make_data(data)
            (data / ".complete").touch()
        changes |= {f"datasets.{key}": (data / folder).as_posix() for key, folder in demo.roots.items()}
    assignments = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]
    recipe = kairkit.ROOT / f"{demo.options}.json"
    flags = [
        "--opt",
        os.path.relpath(recipe) if Path.cwd() in recipe.parents else recipe,
        "--set",
        *assignments,
        *args.set,
    ]

    run(main_train, *flags)
    run(main_test, *flags, *(["--output", run_folder] if demo.restores_photos else []))
    if demo.own_file:
        run(main_test, *flags, "--input", data / demo.own_file, "--output", run_folder / "restored")
    if demo.restores_photos:
        compare_with_input(run_folder)
    else:
        print(f"\n{demo.caveat}")
    print(f"Curves and pictures, for a browser: {run_folder / 'report.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

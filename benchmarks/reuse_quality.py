"""Whether `dataloader_reuse` costs quality: the same steps with and without it, for three seeds.

python benchmarks/reuse_quality.py testsets/set12 McMaster coco/images
"""

import argparse
import statistics

import runs
from measure import scratch, table

CHANGES = {"netG.nc": 16, "gpu_ids": [], "train.checkpoint_test": 10**9, "train.checkpoint_save": 0}
SEEDS, REUSE = (0, 1, 2), 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", help="the folder to score on")
    parser.add_argument("train", nargs="+", help="the folders to train on")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    roots = {"datasets.train.dataroot_H": arguments.train, "datasets.test.dataroot_H": arguments.test}
    recipe = runs.Recipe("denoising/small", CHANGES | roots)
    row = table("PSNR, dB", "Reuse", *(f"Seed {seed}" for seed in SEEDS), "Mean")
    with scratch():
        for reuse in (1, REUSE):
            changes = ({"datasets.train.dataloader_reuse": reuse, "train.manual_seed": seed} for seed in SEEDS)
            scores = [runs.train(recipe.but(each), 1, arguments.steps - 1).psnr for each in changes]
            row(str(reuse), *(f"{score:.3f}" for score in (*scores, statistics.mean(scores))))


if __name__ == "__main__":
    main()

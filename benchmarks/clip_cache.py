"""CPU time of a clip recipe's first epoch, which computes the features, and of the later ones, which find them.

python benchmarks/clip_cache.py video/train label/gt_train.csv
"""

import argparse

import runs
from measure import Timing, scratch, spread

import main_train

LATER_EPOCHS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataroot")
    parser.add_argument("labels", nargs="?")
    changes = {"gpu_ids": [], "datasets.train": vars(parser.parse_args()), "datasets.test": None}
    with scratch():
        model, loader, _ = main_train.build(runs.Recipe("clips/small_cnn", changes).options(), seed=0)
        model.init_train()
        length, seconds = loader.stream.steps_for(1), []
        for epoch in range(1 + LATER_EPOCHS):
            start = Timing.now()
            with loader.steps(epoch * length + 1, (epoch + 1) * length) as batches:
                for step, batch in enumerate(batches, epoch * length + 1):
                    model.train_step(batch, step)
            seconds.append(Timing.now().since(start).cpu)
    first, *later = seconds
    print(f"First epoch {first:.1f} s, later {spread(later, ' s')}: {spread((first / s for s in later), ' x')}")


if __name__ == "__main__":
    main()

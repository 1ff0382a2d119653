"""Whole training: IMDN x4 in batches of 8 from 2040x1356 PNG photos, on 2 cores. Needs a quiet machine."""

from collections.abc import Iterator
from functools import partial

import baseline
import runs
from measure import parser_for, race, ratio, scratch, spread, table
from photos import sample_photos

WARM_UP = 4  # two passes over the photos, which fill the cache


def theirs(recipe: runs.Recipe) -> Iterator[runs.Outcome]:
    opt = recipe.options()
    while True:
        yield baseline.train(opt, baseline.WholePhotos(opt["datasets"]["train"]), WARM_UP, steps=8)


def ours(recipe: runs.Recipe) -> Iterator[runs.Outcome]:
    while True:
        yield runs.train(recipe, WARM_UP, steps=12)


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with scratch() as folder:
        recipe = runs.Recipe("sr/imdn").on(sample_photos(folder / "photos", 16), 8, arguments.workers)
        contenders = {
            "Baseline": partial(theirs, recipe),
            "kairkit": partial(ours, recipe),
            "kairkit, `fast`": partial(ours, recipe.but({"train.fast": True})),
        }
        outcomes = race(contenders, arguments.rounds, arguments.threads, warm_up=0)
    row = table("Whole training", "Trainer", "A step", "Ratio", "Waiting for data", "CPU time without workers")
    for name, found in outcomes.items():
        seconds = [outcome.step.wall for outcome in found]
        row(
            name,
            spread(seconds, " s"),
            ratio((outcome.step.wall for outcome in outcomes["Baseline"]), seconds),
            spread((100 * outcome.waiting for outcome in found), "%"),
            spread((outcome.step.cpu for outcome in found), " s"),
        )


if __name__ == "__main__":
    main()

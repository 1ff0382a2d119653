"""What kairkit's loop adds to a bare loop over the same dataset and network, on one core in CPU time.

Both run in float32 with plain Adam and keep an average of the weights.
"""

from collections.abc import Iterator
from functools import partial

import baseline
import runs
from measure import parser_for, race, scratch, spread, table
from photos import sample_photos

from data.select_dataset import define_Dataset
from kairkit.core.memory import keep_freed_memory, use_huge_pages

CASES = {  # layers, width, batch, patch, timed steps
    "small": (7, 32, 8, 40, 10),  # options/denoising/small.json
    "tiny": (5, 16, 8, 32, 40),
    "least": (3, 4, 4, 16, 200),
}
WARM_UP = 3


def bare(recipe: runs.Recipe, steps: int) -> Iterator[float]:
    use_huge_pages()  # the gain of these two would hide the loop's cost
    keep_freed_memory()
    opt = recipe.options()
    dataset = define_Dataset(opt["datasets"]["train"])
    while True:
        yield baseline.train(opt, dataset, WARM_UP, steps).step.cpu


def ours(recipe: runs.Recipe, steps: int) -> Iterator[float]:
    while True:
        yield runs.train(recipe, WARM_UP, steps).step.cpu


def main() -> None:
    arguments = parser_for(__doc__, CASES, rounds=11).parse_args()
    row = table("The loop", "DnCNN", "Bare loop, ms a step", "Extra, ms", "Extra, %")
    with scratch() as folder:
        photos = sample_photos(folder / "photos", 32, (300, 300))
        for name in arguments.only:
            layers, width, batch, side, steps = CASES[name]
            changes = {"netG.nb": layers, "netG.nc": width, "datasets.train.H_size": side}
            changes |= {"train.fast": False, "train.G_optimizer_type": "adam"}
            recipe = runs.Recipe("denoising/small", changes).on(photos, batch)
            contenders = {loop.__name__: partial(loop, recipe, steps) for loop in (bare, ours)}
            pairs = list(zip(*race(contenders, arguments.rounds, threads=1).values()))
            row(
                f"{layers} layers of {width}, {batch} patches of {side} px",
                spread(1000 * plain for plain, _ in pairs),
                spread(1000 * (full - plain) for plain, full in pairs),
                spread(100 * (full / plain - 1) for plain, full in pairs),
            )


if __name__ == "__main__":
    main()

"""Restoring a folder of PNG photos on 2 cores, from reading the weights to the last file written.

The weights are untrained, which does not affect the time. Needs a quiet machine, or else `--cpu-time`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import baseline
import torch
from measure import alone, operator_shares, parser_for, race, ratio, scratch, spread, table, timed
from photos import sample_photos
from runs import Recipe, run_command

import main_export
import main_test

CASES = {  # the recipe, and the size of the photos
    "DnCNN": (Recipe("denoising/dncnn", {"n_channels": 3, "netG.in_nc": 3, "netG.out_nc": 3}), (321, 481)),
    "MSRResNet": (Recipe("sr/msrresnet"), (120, 160)),
    "SwinIR-light": (Recipe("sr/swinir_lightweight"), (120, 160)),
}
PHOTOS = 2


def theirs(recipe: Recipe, weights: Path, photos: Path, measure: Callable[..., Any]) -> Iterator[Any]:
    network = baseline.network_of(recipe.options()).eval()

    def restore() -> None:
        network.load_state_dict(torch.load(weights))
        baseline.restore(network, photos, photos.with_name("theirs"))

    while True:
        yield measure(restore)


def ours(recipe: Recipe, weights: Path, photos: Path, measure: Callable[..., Any]) -> Iterator[Any]:
    files = ["--model_path", weights, "--input", photos, "--output", photos.with_name("ours")]
    while True:
        yield measure(partial(run_command, main_test, *recipe.flags, *files))


def write_models(recipe: Recipe, weights: Path, int8: Path | None) -> Iterator[None]:
    torch.save(baseline.define_G(recipe.options()).state_dict(), weights)
    if int8:
        run_command(main_export, *recipe.flags, "--model_path", weights, "--format", "int8", "--output", int8)
    yield


def main() -> None:
    parser = parser_for(__doc__, CASES, rounds=3)
    parser.add_argument("--int8", nargs="*", choices=CASES, default=["DnCNN"], help="the networks to quantise too")
    parser.add_argument("--cpu-time", action="store_true", help="on one core, in CPU time")
    parser.add_argument("--profile", action="store_true", help="list the costliest operators instead")
    arguments = parser.parse_args()
    row = table(f"Restoring {PHOTOS} photos", "Network", "Baseline", "kairkit", "kairkit, int8")
    for name in arguments.only:
        with scratch() as folder:
            recipe, size = CASES[name]
            photos, weights = sample_photos(folder / "photos", PHOTOS, size), folder / "G.pth"
            int8 = folder / "int8.onnx" if name in arguments.int8 and not arguments.profile else None
            recipe = recipe.on(photos, 1)
            alone(partial(write_models, recipe, weights, int8))
            measure = operator_shares if arguments.profile else timed
            sides = {"baseline": (theirs, weights), "ours": (ours, weights)} | ({"int8": (ours, int8)} if int8 else {})
            contenders = {key: partial(side, recipe, file, photos, measure) for key, (side, file) in sides.items()}
            figures = race(contenders, 1 if arguments.profile else arguments.rounds, 1 if arguments.cpu_time else 2)
        if arguments.profile:
            cells = [found[0] for found in figures.values()]
        else:
            slow, *fast = ([t.cpu if arguments.cpu_time else t.wall for t in found] for found in figures.values())
            cells = [spread(slow, " s"), *(ratio(slow, times) for times in fast)]
        row(f"{name}, {size[1]}x{size[0]}", *cells, *[""] * (int8 is None))


if __name__ == "__main__":
    main()

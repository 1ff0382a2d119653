"""One training step on one core, in CPU time, with the batch already in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import baseline
import torch
from measure import operator_shares, parser_for, race, ratio, spread, table, timed
from runs import Recipe

from kairkit.core.memory import keep_freed_memory, use_huge_pages
from models.select_model import define_Model

CASES = {  # the recipe, and the batch
    "DnCNN": (Recipe("denoising/dncnn"), 16),
    "MSRResNet": (Recipe("sr/msrresnet"), 8),
    "SwinIR-light": (Recipe("sr/swinir_lightweight"), 1),
}


def baseline_step(opt: dict[str, Any]) -> Callable[..., Any]:
    return baseline.Trainer(opt).step


def our_step(opt: dict[str, Any]) -> Callable[..., Any]:
    use_huge_pages()
    keep_freed_memory()
    model, steps = define_Model(opt), count(1)
    model.init_train()
    return lambda batch: model.train_step(batch, next(steps))


def rounds(make_step: Callable[..., Any], recipe: Recipe, size: int, measure: Callable[..., Any]) -> Iterator[Any]:
    opt = recipe.but({"gpu_ids": []}).options()
    step = make_step(opt)
    side, channels = opt["datasets"]["train"]["H_size"], opt["n_channels"]
    batch = {key: torch.rand(size, channels, n, n) for key, n in (("L", side // opt["scale"]), ("H", side))}
    while True:
        yield measure(partial(step, batch))


def main() -> None:
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--profile", action="store_true", help="list the costliest operators instead")
    arguments = parser.parse_args()
    columns = ("Default", "`fast`") if arguments.profile else ("Default, against it", "`fast`, against it")
    row = table("One step", "Network", "Baseline", *columns)
    for name in arguments.only:
        recipe, size = CASES[name]
        sides = {
            "baseline": (baseline_step, recipe),
            "default": (our_step, recipe),
            "fast": (our_step, recipe.but({"train.fast": True})),
        }
        measure = operator_shares if arguments.profile else timed
        contenders = {key: partial(rounds, *side, size, measure) for key, side in sides.items()}
        figures = race(contenders, 1 if arguments.profile else arguments.rounds, threads=1, warm_up=2)
        if arguments.profile:
            row(name, *(found[0] for found in figures.values()))
        else:
            theirs, *ours = ([timing.cpu for timing in timings] for timings in figures.values())
            row(f"{name}, batch {size}", spread(theirs, " s"), *(ratio(theirs, times) for times in ours))


if __name__ == "__main__":
    main()

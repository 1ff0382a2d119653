"""What kairkit's loop adds to a bare loop over the same dataset and network, on one core in CPU time.

Both run in float32 with plain Adam and keep an average of the weights. kairkit writes a log line every 50 steps, and no
checkpoint. A round is a new pair of processes that take turns every few steps, so that both meet the same machine.
"""

import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import baseline
import cv2
import runs
import torch
from measure import parser_for, scratch, table
from photos import sample_photos

from data.select_dataset import define_Dataset
from kairkit.core.memory import keep_freed_memory, use_huge_pages

CASES = {  # layers, width, batch, patch, steps in a turn, turns in a round
    "small": (7, 32, 8, 40, 2, 25),  # options/denoising/small.json
    "tiny": (5, 16, 8, 32, 4, 25),
    "least": (3, 4, 4, 16, 10, 20),
}
WARM_UP = 20  # steps, in which a process meets nearly every photo

Loop = Callable[[runs.Recipe, int, Callable[[int], None]], None]


def bare(recipe: runs.Recipe, steps: int, after_step: Callable[[int], None]) -> None:
    use_huge_pages()  # the gain of these two would hide the loop's cost
    keep_freed_memory()
    opt = recipe.options()
    baseline.train(opt, define_Dataset(opt["datasets"]["train"]), WARM_UP, steps, after_step)


def ours(recipe: runs.Recipe, steps: int, after_step: Callable[[int], None]) -> None:
    runs.train(recipe, WARM_UP, steps, after_step)


def take_turns(loop: Loop, recipe: runs.Recipe, length: int, turns: int, referee: Connection, cache: str) -> None:
    """After the warm-up and after each turn, send its CPU time and wait for the next."""
    os.environ["KAIRKIT_CACHE"] = cache
    if hasattr(os, "sched_setaffinity"):  # the same core for both
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    began = 0.0

    def after_step(step: int) -> None:
        nonlocal began
        if step >= WARM_UP and (step - WARM_UP) % length == 0:
            referee.send(time.process_time() - began)
            referee.recv()
            began = time.process_time()

    loop(recipe, length * turns, after_step)


def one_round(recipe: runs.Recipe, length: int, turns: int) -> list[float]:
    """The seconds of a bare step, and of ours."""
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    players, seconds = [], [0.0, 0.0]
    for loop in (bare, ours):
        near, far = context.Pipe()
        arguments = (loop, recipe, length, turns, far, os.environ["KAIRKIT_CACHE"])
        (process := context.Process(target=take_turns, args=arguments, daemon=True)).start()
        far.close()  # so that its failure ends the wait
        near.recv()
        players.append((process, near))
    for _ in range(turns):
        for number, (_, pipe) in enumerate(players):
            pipe.send(None)
            seconds[number] += pipe.recv() / (length * turns)
    for process, pipe in players:
        pipe.send(None)
        process.join()
    return seconds


def median_with_interval(values: Iterable[float]) -> str:
    """The interval holds the true median with at least 95%, whatever the distribution. It needs six rounds."""
    ordered = sorted(values)
    count, median = len(ordered), f"{statistics.median(ordered):.3g}"
    inside = [k for k in range(count // 2) if sum(math.comb(count, i) for i in range(k + 1)) <= 0.025 * 2**count]
    return f"{median} ({ordered[inside[-1]]:.3g} to {ordered[-1 - inside[-1]]:.3g})" if inside else median


def main() -> None:
    arguments = parser_for(__doc__, CASES, rounds=9).parse_args()
    row = table("The loop: medians, with their 95% intervals", "DnCNN", "Bare loop, ms a step", "Extra, ms", "Extra, %")
    with scratch() as folder:
        photos = sample_photos(folder / "photos", 32, (300, 300))
        for name in arguments.only:
            layers, width, batch, side, length, turns = CASES[name]
            changes = {"netG.nb": layers, "netG.nc": width, "datasets.train.H_size": side}
            changes |= {"train.fast": False, "train.G_optimizer_type": "adam", "train.checkpoint_save": 0}
            recipe = runs.Recipe("denoising/small", changes).on(photos, batch)
            pairs = [one_round(recipe, length, turns) for _ in range(arguments.rounds)]
            row(
                f"{layers} layers of {width}, {batch} patches of {side} px",
                median_with_interval(1000 * plain for plain, _ in pairs),
                median_with_interval(1000 * (full - plain) for plain, full in pairs),
                median_with_interval(100 * (full / plain - 1) for plain, full in pairs),
            )


if __name__ == "__main__":
    main()

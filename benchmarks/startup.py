"""How long `main_train.py` takes to answer, each time in a new process. Needs a quiet machine."""

import os
import subprocess
import sys
import time

from measure import ROOT, parser_for, scratch, spread, table
from photos import sample_photos
from runs import Recipe

# Prints the clocks once torch is imported, around the import that its optimisers make, and after the first step.
FIRST_STEP = """
import os, sys, time
def note(name): print(name, time.perf_counter(), time.process_time(), flush=True)
note("python")
import torch
note("torch")
import main_train
from models.model_base import ModelBase
define, step = ModelBase.define_optimizer, ModelBase.train_step
ModelBase.define_optimizer = lambda *arguments: (note("ready"), define(*arguments), note("optimiser"))
ModelBase.train_step = lambda *arguments: (step(*arguments), note("step"), os._exit(0))
main_train.main(sys.argv[1:])
"""
SPANS = {
    "Importing torch": ("python", "torch"),
    "From there to the end of the first step": ("torch", "step"),
    "Of that, making the optimiser": ("ready", "optimiser"),
}


def python(*arguments: object, status: int = 0) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(done.stderr)
    return done.stdout


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time instead (not on Windows)")
    arguments = parser.parse_args()
    clock = (lambda: sum(os.times()[2:4])) if arguments.cpu_time else time.perf_counter
    row = table("Start-up", "What", "Time")
    with scratch() as folder:
        (broken := folder / "broken.json").write_text('{"task": "run" "scale": 4}')
        for name, flags, status in (("`--help`", ["--help"], 0), ("A syntax error", ["--opt", broken], 2)):
            seconds = []
            for _ in range(1 + arguments.rounds):
                start = clock()
                python("main_train.py", *flags, status=status)
                seconds.append(clock() - start)
            row(name, spread(seconds[1:], " s"))

        recipe = Recipe("denoising/small", {"path.root": str(folder)}).on(sample_photos(folder / "photos", 4), 16)
        notes = []
        for _ in range(1 + arguments.rounds):
            lines = map(str.split, python("-c", FIRST_STEP, *recipe.flags).splitlines())
            notes.append({name: float(cpu if arguments.cpu_time else wall) for name, wall, cpu in lines})
        for name, (first, last) in SPANS.items():
            row(name, spread((note[last] - note[first] for note in notes[1:]), " s"))


if __name__ == "__main__":
    main()

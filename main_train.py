"""Train a model from an option file. The same command again resumes the run.

python main_train.py --opt options/denoising/dncnn.json --set datasets.train.dataroot_H=photos
"""

# torch takes seconds to import, so it waits until the flags and the option file are known to be sound.
from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from kairkit.config.basicsr import refuse_its_run
from kairkit.config.layers import Layers
from kairkit.config.options import dict_to_nonedict, read_layers
from kairkit.config.project_options import resolve_with_project
from kairkit.config.registry import Declaration
from kairkit.config.user_code import references_in
from kairkit.core.errors import InputError
from kairkit.core.memory import keep_freed_memory
from kairkit.core.project import project_folder
from kairkit.core.slurm import tasks_of_step
from kairkit.run.cli import boolean, exit_status, parser_with_options
from kairkit.run.project import with_project

if TYPE_CHECKING:
    from kairkit.bridge import ModelBase
    from kairkit.stream.loaders import TestLoader, TrainLoader
    from kairkit.stream.sampler import Position

logger = logging.getLogger("train")


def train(opt: dict[str, Any]) -> int:
    """The one loop for every task. Every rank runs it, and it returns the exit status."""
    from kairkit.run.folder import Run
    from kairkit.run.progress import Progress
    from kairkit.run.validation import Validation

    with Run(opt) as run, with_project(opt):
        model, loader, test_loaders = build(opt, run.seed, position=run.position)
        run.start(model, loader)
        validation = Validation(run, model, test_loaders)

        step = first = run.step
        if validation.due(step):  # the run was cut off between this step's save and its validation
            validation(step, loader.stream.epoch(step))

        with (
            loader.steps(step + 1, run.last_step, pin_memory=model.stepper.backend.copies_ahead) as batches,
            closing(Progress(step, run.last_step, model.stepper.backend.stopwatch())) as progress,
        ):
            batches = progress.timed(model.stepper.prefetch(batches))
            while not (status := run.stop_status()) and not run.stalled() and (batch := next(batches, None)):
                step += 1
                model.train_step(batch, step)
                progress.advance(model.stepper.last_log(), model.current_learning_rate())

                logs = run.every(run.options.checkpoint_print, step)
                saves, validates = run.every(run.options.checkpoint_save, step), validation.due(step)
                if logs or saves or validates or step == first + 1:  # in between, nothing waits for a GPU
                    with progress.catching_up():
                        model.stepper.settle()
                if logs:
                    run.log(model, step, loader.stream.epoch(step), progress.figures())
                elif step == first + 1:
                    progress.announce_first(model.current_log() or {}, run.options.checkpoint_print)
                if saves:
                    run.save(model, step)
                if validates:
                    validation(step, loader.stream.epoch(step))

            with progress.catching_up():
                model.stepper.settle()
            run.save(model, step)
            validation.finish(step, progress.figures())
            progress.report()

        if skipped := model.stepper.guard.skipped:
            logger.warning(f"Not finite, and so left out: {skipped:,} of the run's {step:,} steps.")
        if status:
            logger.info(f"Stopped after step {step:,}. The same command goes on from there.")
        elif run.stalled():
            logger.info(
                f"Finished early at step {step:,}: no new best in {run.options.early_stop} validations. "
                "Raise train.early_stop to continue."
            )
        elif step == first:
            logger.info(f"This run is already finished, at step {step:,}. Raise train.total_iter to continue it.")
        else:
            logger.info(f"Finished at step {step:,}. The weights are in {run.models}.")
        news = run.changed_keys or [f"code of {name}, if it has changed" for name in references_in(opt)]
        if news and step == first and not status:
            logger.warning(f"Nothing was trained with the new {news[0]}. For a new run, change `task`.")
        return status


def build(
    opt: dict[str, Any], seed: int, ranks: int | None = None, position: Position | None = None
) -> tuple[ModelBase, TrainLoader, dict[str, TestLoader]]:
    """The data first: the task may need its `meta`, and the schedule its length. `position` is a checkpoint's."""
    from kairkit.bridge import build_dataset, define_Model, testing_sets
    from kairkit.core.seed import seed_generators
    from kairkit.stream.loaders import TrainLoader

    train_set = build_dataset(opt, "train", seed)
    loader = TrainLoader(train_set, opt["datasets"]["train"], seed, ranks)
    opt["meta"] = dict_to_nonedict(getattr(train_set, "meta", None) or {})
    loader.plan(opt["train"], position)

    test_loaders = testing_sets(opt)
    seed_generators(seed, "model")
    return define_Model(opt), loader, test_loaders


def check(opt: dict[str, Any]) -> int:
    """Read every file, take one step and score one sample, without writing anything."""
    from kairkit.bridge import check_datasets
    from kairkit.core.nested import describe_batch
    from kairkit.engine.logged import logged_numbers
    from kairkit.engine.transfers import batch_as_dict
    from kairkit.run.launch import planned_processes
    from kairkit.run.validation import try_one_sample

    check_datasets(opt)
    if (ranks := planned_processes(opt)) > 1:  # the step is that of one of them
        opt["gpu_ids"] = (opt["gpu_ids"] or [])[:1]
    model, loader, test_loaders = build(opt, opt["train"]["manual_seed"] or 0, ranks)
    model.init_train()
    model.reach_step(0)
    with loader.steps(1, 1) as batches:
        batch = next(batches)
        logger.info(f"A training batch has {describe_batch(batch_as_dict(batch))}.")
        model.train_step(batch, 1)
    model.stepper.settle()
    if model.stepper.guard.in_a_row:
        raise InputError(f"{opt['opt_path']}: the first step is not finite: {dict(model.current_log())}")
    try_one_sample(model, test_loaders, opt["train"]["best_metric"], opt["train"]["best_mode"])
    losses = ", ".join(f"{name} {value:.3e}" for name, value in logged_numbers(model.current_log()).items())
    print(f"OK: the options and the data are sound, and one step ran ({losses}). Nothing was written.")
    return 0


def declarations(opt: Mapping[str, Any]) -> Iterator[Declaration]:
    from kairkit.bridge import dataset_declarations, task_declarations

    yield from task_declarations(opt)
    yield from dataset_declarations({"train": None, **opt["datasets"]})


def checked_options(layers: Layers, opt_path: str) -> dict[str, Any]:
    if layers.wording and "train" not in (layers.values.get("datasets") or {}):
        raise InputError(f"{opt_path} has no datasets.train. A file for testing goes to main_test.py.")
    opt = dict_to_nonedict(resolve_with_project(layers, opt_path, True, declarations))
    if layers.wording:
        refuse_its_run(opt["path"]["task"])
    if len(layers.files) > 1:
        logger.info(f"Options from {', then '.join(map(str, layers.files))}.")
    return opt


@contextmanager
def _writing_nothing() -> Iterator[None]:
    """No bytecode and no cache, in data workers too, for as long as the block lasts."""
    bytecode, budget = sys.dont_write_bytecode, os.environ.get("KAIRKIT_CACHE_GB")
    sys.dont_write_bytecode, os.environ["KAIRKIT_CACHE_GB"] = True, "0"
    try:
        yield
    finally:
        sys.dont_write_bytecode = bytecode
        del os.environ["KAIRKIT_CACHE_GB"]
        os.environ.update({} if budget is None else {"KAIRKIT_CACHE_GB": budget})


def start(args: argparse.Namespace) -> int:
    with ExitStack() as stack:
        if args.check:
            stack.enter_context(_writing_nothing())
        processes = tasks_of_step() if args.launcher == "slurm" or args.dist else 0
        layers = read_layers(args.opt, args.set, project_folder(args.project), args.force_yml, processes)
        stack.enter_context(layers.wording.in_messages())
        if args.dist is not None:
            layers.add({"dist": args.dist}, "--dist")
        opt = checked_options(layers, args.opt)
        if args.check:
            with with_project(opt):
                return check(opt)

        from kairkit.run.launch import launch

        keep_freed_memory()  # for the life of the process, so not for a program that only calls `train`
        return launch(opt, args.launcher, partial(train, opt), restart=partial(exit_status, partial(start, args)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_with_options(__doc__, required=True)
    parser.add_argument("--check", action="store_true", help="check the options and data, run one step, write nothing")
    parser.add_argument("--dist", nargs="?", const=True, type=boolean, help="override the option `dist`")
    parser.add_argument("--launcher", default="pytorch", choices=["pytorch", "slurm", "none"], help="who starts ranks")
    parser.add_argument("--local_rank", "--local-rank", type=int, help="set by torch's older launcher")
    return exit_status(partial(start, parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())

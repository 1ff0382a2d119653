"""Score a model on its test sets, or run it on your own files.

python main_test.py --opt options/denoising/dncnn.json
python main_test.py --opt options/denoising/dncnn.json --model_path 5000_G.pth 10000_G.pth
python main_test.py --model_path 5000_G.pth --input photos --output restored
python main_test.py --model_path 5000_G.pth --input clip.mp4 --output restored
"""

# torch takes seconds to import, so it waits until the flags and the option file are known to be sound.
from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from kairkit.config.layers import Layers
from kairkit.config.options import read_layers
from kairkit.config.registry import Declaration
from kairkit.core.errors import InputError
from kairkit.core.project import project_folder
from kairkit.inference.request import Request
from kairkit.run.cli import add_table_flags, exit_status, parser_with_options, table_files
from kairkit.run.project import with_project
from kairkit.run.report.table import require_outputs

if TYPE_CHECKING:
    from kairkit.bridge import ModelBase


def score(opt: dict[str, Any], output: str | None, json_path: str | None, **tables: str | None) -> int:
    from kairkit.analysis.score.weights import require_all_scored, score_sets
    from kairkit.run.report.scoreboard import report_scores

    sets = []
    for scored in score_sets(opt, output):
        print(f"\ndatasets.{scored.test_set}\n{scored.in_full()}")
        sets.append(scored)
    report_scores([sets], json_path, **tables)
    require_all_scored([sets])
    return 0


def load_for_input(opt: dict[str, Any]) -> ModelBase:
    """The task for the user's own files. It reads a test sample only if it cannot check itself without."""
    from kairkit.bridge import load_Model, testing_sets

    def test_batches() -> Iterator[Mapping[str, Any]]:
        with suppress(InputError):  # a model is often used far from its data
            for loader in list(testing_sets(opt).values())[:1]:
                yield from filter(None, loader.rounds(limit=1))

    model = load_Model(opt)
    model.test_batches = test_batches
    return model


def declarations(scoring: bool, opt: Mapping[str, Any]) -> Iterator[Declaration]:
    from kairkit.bridge import dataset_declarations, task_declarations

    yield from task_declarations(opt)
    yield from dataset_declarations(
        name for name, block in opt["datasets"].items() if scoring and block["phase"] != "train"
    )


def checked_options(
    layers: Layers,
    opt_path: str | None,
    model_path: str | None,
    assignments: Sequence[str],
    scoring: bool,
    own_network: bool = False,
) -> dict[str, Any]:
    from kairkit.bridge import infer_options, training_meta
    from kairkit.run.trained import trained_options

    declare = partial(declarations, scoring)
    return trained_options(
        layers, opt_path, model_path, assignments, declare, infer_options, training_meta, own_network
    )


def options_of_each(
    layers: Layers, opt_path: str | None, model_paths: Sequence[str], all_steps: bool, assignments: Sequence[str]
) -> list[dict[str, Any]]:
    """For scoring these weights, or all of the run's, or else its newest. A wrong path shows before any is scored."""
    from kairkit.run.trained import saved_weights

    if all_steps:
        if model_paths or opt_path is None:
            raise InputError("--all_steps scores the run of --opt, so it needs that and takes no --model_path.")
        model_paths = saved_weights(deepcopy(layers), opt_path, assignments, partial(declarations, True))
    own_network = all_steps or len(model_paths) > 1
    paths: Sequence[str | None] = model_paths or [None]
    return [checked_options(deepcopy(layers), opt_path, path, assignments, True, own_network) for path in paths]


def start(args: argparse.Namespace) -> int:
    layers = read_layers(args.opt or None, project=project_folder(args.project), forced=args.force_yml)
    with layers.wording.in_messages():
        return _test(args, layers)


def _test(args: argparse.Namespace, layers: Layers) -> int:
    # A program may hand `start` the flags of an earlier release.
    weights = [args.model_path] if isinstance(args.model_path, str) else args.model_path or []
    files, all_steps = {"json": args.json, **table_files(args)}, getattr(args, "all_steps", False)
    flags = [f"test.tile={args.tile}"] * (args.tile is not None) + ["test.x8=true"] * args.x8
    if args.input is None:
        if args.skip_existing or args.strip_metadata:
            raise InputError("--skip_existing and --strip_metadata go with --input.")
        require_outputs(files)
        opts = options_of_each(layers, args.opt, weights, all_steps, [*args.set, *flags])
        if len(opts) > 1:
            from kairkit.analysis.score.weights import score_several

            return score_several(opts, args.output, args.json, **table_files(args))
        with with_project(opts[0]):
            return score(opts[0], args.output, args.json, **table_files(args))
    for flag in filter(files.get, files):
        raise InputError(f"--{flag} holds scores, and files given by --input have no targets to be scored against.")
    if all_steps or len(weights) > 1:
        raise InputError("--input takes one file of weights.")
    opt = checked_options(layers, args.opt, next(iter(weights), None), [*args.set, *flags], scoring=False)
    with with_project(opt):
        task = load_for_input(opt)
        with task.stepper.backend.scoring():
            failed = task.predict(Request(args.input, args.output, args.query, args.skip_existing, args.strip_metadata))
    if failed:
        raise InputError(f"{failed} of the files in {args.input} failed, as told above. Any others are done.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_with_options(__doc__, required=False)
    parser.add_argument(
        "--model_path", nargs="+", metavar="FILE", help="files or addresses; by default the run's newest"
    )
    parser.add_argument("--m", dest="model_path", nargs="+", help=argparse.SUPPRESS)  # or it may be --markdown
    parser.add_argument("--all_steps", action="store_true", help="score G and E of every step that the run has saved")
    parser.add_argument("--json", metavar="FILE", help="also write the scores here")
    add_table_flags(parser)
    parser.add_argument("--input", metavar="FILE_OR_DIR", help="run on these files, as they are, instead of scoring")
    parser.add_argument("--output", metavar="DIR", help="the folder for the results")
    parser.add_argument("--skip_existing", action="store_true", help="with --input: leave results that are there")
    parser.add_argument("--strip_metadata", action="store_true", help="with --input: copy no EXIF, resolution or place")
    parser.add_argument("--query", metavar="TEXT", help="the phrase to look for, for grounding")
    parser.add_argument("--tile", type=int, metavar="N", help="work in tiles of N pixels; 0: never")
    parser.add_argument("--x8", action="store_true", help="average over the eight flips and quarter turns")
    return exit_status(partial(start, parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())

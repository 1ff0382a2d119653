"""Score a model on its test sets, or run it on your own files.

python main_test.py --opt options/denoising/dncnn.json
python main_test.py --model_path 5000_G.pth --input photos --output restored
python main_test.py --model_path 5000_G.pth --input clip.mp4 --output restored
"""

# torch takes seconds to import, so it waits until the flags and the option file are known to be sound.
from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kairkit.config.layers import Layers
from kairkit.config.options import read_layers
from kairkit.config.registry import Declaration
from kairkit.core.errors import InputError, RunError, some
from kairkit.core.files import file_name, user_path
from kairkit.core.project import project_folder
from kairkit.inference.request import Request
from kairkit.run.cli import exit_status, parser_with_options
from kairkit.run.project import with_project

if TYPE_CHECKING:
    from kairkit.bridge import ModelBase
    from kairkit.run.evaluation import Result

logger = logging.getLogger("train")


def score_sets(opt: dict[str, Any], output: str | None) -> Iterator[tuple[str, Result, str]]:
    """For each test set its name, G's result and the protocol."""
    from kairkit.bridge import complete_meta, load_Model, testing_sets
    from kairkit.media.imageio import suffix_for, write_bands
    from kairkit.run.evaluation import evaluate

    loaders = testing_sets(opt)
    if not loaders:
        raise InputError(f"{opt['opt_path']}: there is no datasets.test to score. For your own files, give --input.")
    complete_meta(opt, next(iter(loaders.values())).dataset)
    model = load_Model(opt)

    def save(folder: Path | None, sample: str, pixels: Any) -> None:
        if folder:
            write_bands(folder / file_name(Path(sample).stem, f"_E{suffix_for(pixels.dtype, pixels.shape[2])}"), pixels)

    def save_frame(folder: Path | None, clip: str, frame: str, pixels: Any) -> None:
        if folder:
            ending = suffix_for(pixels.dtype, pixels.shape[2])
            write_bands(folder / file_name(Path(clip).stem) / file_name(frame, ending), pixels)

    for name, loader in loaders.items():
        own = loader.options.results_dir
        folder = Path(output, name) if output else user_path(own) if own else None
        rounds, pictures = loader.rounds(model.test_batch_size), None if folder else 0
        savers: dict[str, Any] = {"save": partial(save, folder), "save_frame": partial(save_frame, folder)}
        results = evaluate(model, rounds, pictures=pictures, finite_only=True, with_average=False, **savers)
        result = results["G"]
        for notice in result.notices(opt):
            logger.warning(f"datasets.{name}: {notice}")
        for title, picture in result.pictures.items():
            save(folder, title, picture)
        if folder and not output:
            logger.info(f"The pictures of datasets.{name} are in {folder}.")
        yield name, result, result.protocol_of(model)


def score(opt: dict[str, Any], output: str | None, json_path: str | None) -> int:
    from kairkit.core.files import atomic_write
    from kairkit.run.report.records import to_json
    from kairkit.run.report.terminal import format_result, result_json

    weights, reports, results = opt["path"]["pretrained_netG"], {}, {}
    for name, result, protocol in score_sets(opt, output):
        results[name] = result
        reports[name] = {**result_json(result), "weights": weights, "protocol": protocol}
        label = f"label:    {label}\n" if (label := opt["datasets"][name].get("name")) else ""
        print(f"\ndatasets.{name}\nweights:  {weights}\nprotocol: {protocol}\n{label}")
        print(format_result(result))
    if json_path:
        first = next(iter(reports.values()))
        with atomic_write(json_path) as file:
            file.write(to_json({**first, "sets": reports} if len(reports) > 1 else first, indent=2).encode())
    require_all_scored(results)
    return 0


def require_all_scored(results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        if result.failed:
            raise RunError(
                f"datasets.{name}: the model gave NaN or infinite values for {len(result.failed):,} of "
                f"{len(result.failed) + len(result.items):,} samples, which are neither scored nor written: "
                f"{some(result.failed)}. Check its weights and these inputs."
            )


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
    layers: Layers, opt_path: str | None, model_path: str | None, assignments: Sequence[str], scoring: bool
) -> dict[str, Any]:
    from kairkit.bridge import infer_options, training_meta
    from kairkit.run.trained import trained_options

    declare = partial(declarations, scoring)
    return trained_options(layers, opt_path, model_path, assignments, declare, infer_options, training_meta)


def start(args: argparse.Namespace) -> int:
    layers = read_layers(args.opt or None, project=project_folder(args.project), forced=args.force_yml)
    with layers.wording.in_messages():
        return _test(args, layers)


def _test(args: argparse.Namespace, layers: Layers) -> int:
    if args.input and args.json:
        raise InputError("--json holds scores, and files given by --input have no targets to be scored against.")
    if args.input is None and (args.skip_existing or args.strip_metadata):
        raise InputError("--skip_existing and --strip_metadata go with --input.")
    flags = [f"test.tile={args.tile}"] * (args.tile is not None) + ["test.x8=true"] * args.x8
    opt = checked_options(layers, args.opt, args.model_path, [*args.set, *flags], scoring=args.input is None)
    with with_project(opt):
        if args.input is None:
            return score(opt, args.output, args.json)
        task = load_for_input(opt)
        with task.stepper.backend.scoring():
            failed = task.predict(Request(args.input, args.output, args.query, args.skip_existing, args.strip_metadata))
    if failed:
        raise InputError(f"{failed} of the files in {args.input} failed, as told above. Any others are done.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_with_options(__doc__, required=False)
    parser.add_argument("--model_path", metavar="FILE", help="a file or an address; by default the run's newest")
    parser.add_argument("--json", metavar="FILE", help="also write the scores here")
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

"""Export a trained network: in its published keys, with BatchNorm folded, as ONNX, as int8 ONNX or as safetensors.

python main_export.py --model_path 5000_G.pth --format onnx
python main_export.py --opt options/denoising/dncnn.json --format int8 --output dncnn_int8.onnx
"""

# torch takes seconds to import, so it waits until the flags and the option file are known to be sound.
from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kairkit.config.layers import Layers
from kairkit.config.options import read_layers
from kairkit.config.registry import Declaration
from kairkit.config.schema import Block
from kairkit.core.errors import InputError
from kairkit.core.files import require_folder, require_replaceable, user_path
from kairkit.core.project import project_folder
from kairkit.run.cli import exit_status, parser_with_options
from kairkit.run.project import with_project

if TYPE_CHECKING:
    from kairkit.stream.loaders import TestLoader

# What follows the source's name in the default output.
ENDINGS = {
    "fused": "_fused.pth",
    "int8": "_int8.onnx",
    "onnx": ".onnx",
    "published": "_published.pth",
    "safetensors": ".safetensors",
}

_CHECKPOINT_NAME = re.compile(r"\d+_[a-z0-9]+\.pth|.*_[GED]\.pth", re.IGNORECASE)

logger = logging.getLogger("train")


def export(opt: dict[str, Any], kind: str, output: Path, say: Callable[[str], object] = print) -> int:
    from kairkit.bridge import load_Model, training_meta
    from kairkit.exporting.formats import Export

    opt["meta"] = opt["meta"] or training_meta(opt)  # for a program that made `opt` without `checked_options`
    test_name = next((name for name, block in opt["datasets"].items() if block["phase"] != "train"), None)
    train = open_dataset(opt, "train") if kind == "int8" else None
    test = open_dataset(opt, test_name)
    task = load_Model(opt)
    if kind == "int8" and test and not train:
        logger.warning("Without a training set, int8 is calibrated on the test set. Its cost there may flatter it.")
    test_batches = (lambda: filter(None, test.rounds(task.test_batch_size))) if test else None
    Export(task, kind, test_batches, partial(spread_over, train) if train else test_batches, say).write(output)
    return 0


def open_dataset(opt: dict[str, Any], name: str | None) -> TestLoader | None:
    """None if there is no such data here: an export often happens far from where the run was trained."""
    from kairkit.bridge import build_dataset, complete_meta
    from kairkit.stream.loaders import TestLoader

    if name is None or name not in opt["datasets"]:
        return None
    try:
        dataset = build_dataset(opt, name)
    except InputError as error:
        logger.warning(f"{error} Going on without it.")
        return None
    complete_meta(opt, dataset)
    return TestLoader(dataset, {**opt["datasets"][name], "dataloader_num_workers": 0})


def spread_over(loader: TestLoader) -> Iterator[Mapping[str, Any]]:
    """Training samples one by one, shuffled, since folders are sorted by class. They repeat without end."""
    from kairkit.stream.loaders import TrainLoader

    with TrainLoader(loader.dataset, {"dataloader_batch_size": 1}, seed=0).steps(1, None) as batches:
        yield from batches


def choose_output(source: Path, kind: str, given: str | None) -> Path:
    from kairkit.core.folders import suffix_of
    from kairkit.run.checkpoints import Checkpoints
    from kairkit.weights.addresses import is_fetched

    if suffix_of(source) == ".onnx":
        raise InputError(f"{source} is an export already. Give --model_path the weights that it was made from.")
    default = source.with_name(Path(source.name.removesuffix(".tar")).stem + ENDINGS[kind])
    output = user_path(given) if given else Path(default.name) if is_fetched(source) else default
    if output.is_dir():
        output /= default.name
    # Any other ending names a file of torch's.
    wanted, found = (suffix_of(path) if suffix_of(path) in ENDINGS.values() else None for path in (default, output))
    if wanted != found and (kind, found) != ("published", ".safetensors"):
        raise InputError(f"--output {output}: the name of this format's file should end in {default.suffix}.")
    require_folder(output.parent)
    if output.exists() and output.samefile(source):
        raise InputError(f"{output} is the source itself, which is never overwritten. Give another name by --output.")
    if kind == "published":  # its name is easily that of the file that the run started from
        require_replaceable(output, "an export", _is_ours)
    folder = output.resolve().parent
    sets = Checkpoints(folder.parent if folder.name == "best" else folder).sets()
    own = [found.state() for found in sets if output.exists() and output.name.startswith(f"{found.step}_")]
    if (sets and _CHECKPOINT_NAME.fullmatch(output.name)) or any(s and output.name in s["files"] for s in own):
        raise InputError(f"The run in {folder} would take {output.name} for a checkpoint. Give another --output.")
    return output


def _is_ours(path: Path) -> bool:
    from kairkit.weights.files import read_description

    with suppress(InputError):
        return bool(read_description(path))
    return False


def declarations(opt: Mapping[str, Any]) -> Iterator[Declaration]:
    from kairkit.bridge import dataset_declarations, task_declarations
    from kairkit.exporting.formats import ExportOptions

    yield from task_declarations(opt)
    yield Block(("export",), ExportOptions)
    yield from dataset_declarations(opt["datasets"])


def checked_options(
    layers: Layers, opt_path: str | None, model_path: str | None, assignments: Sequence[str]
) -> dict[str, Any]:
    from kairkit.bridge import infer_options, training_meta
    from kairkit.run.trained import trained_options

    on_cpu = [*assignments, "device=cpu", "gpu_ids=[]", "train.fast=false"]  # as the runtimes that it is compared with
    return trained_options(layers, opt_path, model_path, on_cpu, declarations, infer_options, training_meta)


def start(args: argparse.Namespace) -> int:
    layers = read_layers(args.opt or None, project=project_folder(args.project), forced=args.force_yml)
    with layers.wording.in_messages():
        opt = checked_options(layers, args.opt, args.model_path, args.set)
        output = choose_output(Path(opt["path"]["pretrained_netG"]), args.format, args.output)
        with with_project(opt):
            return export(opt, args.format, output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_with_options(__doc__, required=False)
    parser.add_argument("--model_path", metavar="FILE", help="a file or an address; by default the run's newest")
    parser.add_argument("--format", required=True, choices=ENDINGS)
    parser.add_argument("--output", metavar="FILE", help="by default beside the weights")
    return exit_status(partial(start, parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())

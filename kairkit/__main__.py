"""The jobs around training: recipes, samples and the image cache before it; scores, comparisons and costs after it.

To train, test and export, use kairkit-train, kairkit-test and kairkit-export.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kairkit.analysis.compare import command as compare_command
from kairkit.analysis.profile import command as profile_command
from kairkit.analysis.score import command as score_command
from kairkit.config.json_file import format_json
from kairkit.config.layers import Layers
from kairkit.config.options import dict_to_nonedict, read_layers
from kairkit.config.project_options import resolve_with_project
from kairkit.config.recipes import Recipes
from kairkit.config.registry import Declaration
from kairkit.core.project import project_folder
from kairkit.run.cli import exit_status, parser_with_options
from kairkit.run.project import with_project


def list_recipes(args: argparse.Namespace) -> int:
    recipes = Recipes()
    width = max(map(len, recipes.names))
    for name in recipes.names:
        print(f"{name:{width}}  {recipes.summary(name)}")
    return 0


def copy_recipe(args: argparse.Namespace) -> int:
    target = Recipes().copy(args.name, args.target)
    print(f"Wrote {target}. Set its data folders, then run: kairkit-train --opt {target}")
    return 0


def translate(args: argparse.Namespace) -> int:
    layers = read_layers(args.opt, args.set, project_folder(args.project), args.force_yml)
    options = {"recursive": False, "task": Path(args.opt).stem, **layers.values}
    print(format_json(options, [f"From {Path(args.opt).name}."]), end="")
    return 0


def preview(args: argparse.Namespace) -> int:
    layers = read_layers(args.opt, args.set, project_folder(args.project), args.force_yml)
    with layers.wording.in_messages():
        return _preview(args, layers)


def _preview(args: argparse.Namespace, layers: Layers) -> int:
    from kairkit import bridge
    from kairkit.run.preview import checked_output, write_preview

    def declarations(opt: Mapping[str, Any]) -> Iterator[Declaration]:
        yield from bridge.task_declarations(opt) if opt.get("netG") else ()
        yield from bridge.dataset_declarations(opt["datasets"])

    opt = dict_to_nonedict(resolve_with_project(layers, args.opt, True, declarations))
    output = checked_output(opt, args.dataset, args.count, args.output)
    with with_project(opt):
        opt["meta"] = None if args.dataset == "train" else bridge.training_meta(opt)
        dataset = bridge.build_dataset(opt, args.dataset, opt["train"]["manual_seed"] or 0)
        count = write_preview(opt, args.dataset, dataset, args.count, output)
    print(f"Wrote {output}, with {count} samples of datasets.{args.dataset}.")
    return 0


def show_cache(args: argparse.Namespace) -> int:
    from kairkit.core.cache import cache_folder, cache_size, clear_cache

    if args.clear:
        print(f"Freed {clear_cache() / 1e6:,.1f} MB in {cache_folder()}")
    else:
        print(f"{cache_size() / 1e6:,.1f} MB in {cache_folder()}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("kairkit", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("recipes", help="list the shipped option files").set_defaults(command=list_recipes)

    copy = commands.add_parser("copy", help="write a recipe, with all that it inherits, as one file")
    copy.add_argument("name", help="such as sr/small")
    copy.add_argument("target", nargs="?", type=Path, default=Path(), help="a new file, or a folder; by default here")
    copy.set_defaults(command=copy_recipe)

    reading = partial(commands.add_parser, parents=[parser_with_options(None, required=True)], add_help=False)
    reading("translate", help="print an option file of BasicSR's as one of ours").set_defaults(command=translate)

    sheet = reading("preview", help="write a sheet of what a dataset feeds the network")
    sheet.add_argument("--dataset", default="train", metavar="NAME", help="a block of `datasets`; by default train")
    sheet.add_argument("--count", type=int, default=16, metavar="N", help="samples to show; by default 16")
    sheet.add_argument("--output", default="preview.png", metavar="FILE", help="by default preview.png")
    sheet.set_defaults(command=preview)

    for name, module, summary in (
        ("score", score_command, "score folders of results that any tool made"),
        ("compare", compare_command, "put runs side by side, in a table and on a page"),
        ("profile", profile_command, "count a network's parameters and operations, and time it"),
    ):
        job = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(job)
        job.set_defaults(command=module.command)

    cache = commands.add_parser("cache", help="show the place and size of the cache of decoded images")
    cache.add_argument("--clear", action="store_true", help="empty it; running trainings fill it again")
    cache.set_defaults(command=show_cache)

    args = parser.parse_args(argv)
    return exit_status(partial(args.command, args))


if __name__ == "__main__":
    sys.exit(main())

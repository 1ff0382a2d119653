"""List the shipped recipes, copy one out, or look after the image cache.

To train, test and export, use kairkit-train, kairkit-test and kairkit-export.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kairkit.config.recipes import Recipes
from kairkit.core.names import ROOT
from kairkit.run.cli import exit_status


def list_recipes(args: argparse.Namespace) -> int:
    recipes = Recipes(ROOT / "options")
    width = max(map(len, recipes.names))
    for name in recipes.names:
        print(f"{name:{width}}  {recipes.summary(name)}")
    return 0


def copy_recipe(args: argparse.Namespace) -> int:
    target = Recipes(ROOT / "options").copy(args.name, args.target)
    print(f"Wrote {target}. Set its data folders, then run: kairkit-train --opt {target}")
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

    cache = commands.add_parser("cache", help="show the place and size of the cache of decoded images")
    cache.add_argument("--clear", action="store_true", help="empty it; running trainings fill it again")
    cache.set_defaults(command=show_cache)

    args = parser.parse_args(argv)
    return exit_status(partial(args.command, args))


if __name__ == "__main__":
    sys.exit(main())

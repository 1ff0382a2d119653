"""Count the parameters, multiply-adds and activations of a network, and measure the time and the peak memory of one
untiled pass. An option file needs neither weights nor data. Several files give one table, with a row for each.
"""

import argparse
import os
from dataclasses import asdict

from kairkit.analysis.profile.request import DEFAULT_SECONDS, Request, is_option_file
from kairkit.config.options import read_layers
from kairkit.config.recipes import Recipes
from kairkit.core.errors import InputError
from kairkit.core.files import real_path
from kairkit.core.project import project_folder
from kairkit.run.cli import add_option_flags, add_table_flags, table_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar="FILE", help="option files, recipes or weights, a row for each")
    add_option_flags(parser, required=False)
    parser.add_argument("--model_path", metavar="FILE", help="weights, as a file or an address; --opt describes them")
    parser.add_argument(
        "--size",
        metavar="N|HxW",
        help="of the input: a side, or height x width as in 720x1280; by default the task's own, or 256 for a restorer",
    )
    parser.add_argument("--frames", type=int, metavar="N", help="of a clip or a burst")
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="S",
        help=f"begin no timed pass after so long; by default {DEFAULT_SECONDS:g}, and 0 only counts",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the figures here")
    add_table_flags(parser)


def command(args: argparse.Namespace) -> int:
    from kairkit.analysis.profile.result import table_of
    from kairkit.run.report.table import require_outputs

    rows = _rows(args)
    request = Request.of(args.size, args.frames, args.seconds, is_for_several=len(rows) > 1)
    outputs = {"json": args.json, **table_files(args)}
    require_outputs(outputs)
    read = {real_path(path) for row in rows for path in row if path}
    for kind, path in outputs.items():
        if path and real_path(path) in read:
            raise InputError(f"--{kind}: {path} is what is profiled. Name another file.")
    project = project_folder(args.project)
    all_layers = [read_layers(opt_path, project=project, forced=args.force_yml) for opt_path, _ in rows]

    from kairkit.analysis.profile.measure import profile_of
    from kairkit.run.report.records import write_json
    from kairkit.run.report.scoreboard import short_names
    from kairkit.run.report.terminal import print_table

    names, profiles = short_names([weights or opt_path or "" for opt_path, weights in rows]), []
    for name, layers, row in zip(names, all_layers, rows):
        with layers.wording.in_messages():
            profiles.append(profile_of(name, layers, *row, args.set, request))
    table = table_of(profiles)
    print_table(table)
    table.write(**table_files(args))
    if args.json:
        write_json(args.json, [asdict(profile) | {"notes": profile.table().notes} for profile in profiles])
    return 0


def _rows(args: argparse.Namespace) -> list[tuple[str | None, str | None]]:
    """An option file and weights for each. `--opt` describes the weights, and is a row itself if there are none."""
    for source in args.sources:
        if os.path.isdir(source):
            raise InputError(f"{source} is a folder. Name an option file, or a file of weights.")
    opt_path = args.opt or None
    rows: list[tuple[str | None, str | None]] = [
        (source, None) if is_option_file(source) else (opt_path, source)
        for source in map(Recipes().file_for, args.sources)
    ]
    if args.model_path or (opt_path and not any(weights for _, weights in rows)):
        rows.insert(0, (opt_path, args.model_path or None))
    if not rows:
        raise InputError("Name an option file or weights to profile: by themselves, or with --opt or --model_path.")
    return rows

"""Score folders of results that any tool made, as main_test.py would score the network.

The last folder holds the targets. A result is named as its target, with a suffix such as _SR or x4. Several folders of
results give one table. The exit status is 2 if a target is left without a score.
"""

import argparse
import json
import os

from kairkit.run.cli import add_list, add_table_flags, table_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RESULTS [RESULTS ...] TARGETS [options]"
    parser.add_argument("folders", nargs="+", metavar="RESULTS, TARGETS", help="folders of images, or single files")
    parser.add_argument("--scale", type=int, metavar="N", help="cut targets to a multiple of N, and leave out N pixels")
    parser.add_argument("--border", type=int, metavar="N", help="pixels left out on each side; by default the scale")
    add_list(parser, "--metrics", "NAME", "such as psnr_y, lpips or file.py:Name; by default PSNR and SSIM, of Y too")
    parser.add_argument("--suffix", metavar="TEXT", help="take only the results whose names end so, such as _SR")
    parser.add_argument("--no_targets", action="store_true", help="all folders hold results, for metrics such as niqe")
    add_list(parser, "--set", "KEY=VALUE", "change an option, such as test.y_rounded=false or data_range=4095")
    parser.add_argument("--json", metavar="FILE", help="also write the scores here, as main_test.py does")
    add_table_flags(parser)


def command(args: argparse.Namespace) -> int:
    from kairkit.analysis.score.options import checked_options
    from kairkit.analysis.score.results import match_folders, require_complete, score_folder
    from kairkit.run.report.scoreboard import report_scores
    from kairkit.run.report.table import require_outputs

    flags = {"scale": args.scale, "test.metrics": args.metrics or None, "test.border": args.border}
    opt = checked_options([*args.set, *(f"{k}={json.dumps(value)}" for k, value in flags.items() if value is not None)])
    require_outputs({"json": args.json, **table_files(args)})
    sources = [os.path.expanduser(folder) for folder in args.folders]
    targets = None if args.no_targets or len(sources) == 1 else sources.pop()
    scored = [score_folder(folder, opt) for folder in match_folders(sources, targets, opt, args.suffix)]
    board = [[one] for one in scored]
    if len(scored) == 1:
        print(scored[0].in_full("results"))
    report_scores(board, args.json, "results", **table_files(args))
    require_complete(scored)
    return 0

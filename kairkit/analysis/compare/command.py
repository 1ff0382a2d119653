"""Put runs side by side: the options that differ, the best and the last scores, parameters and speed."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kairkit.core.errors import InputError
from kairkit.core.files import user_path
from kairkit.run.cli import add_list, add_table_flags, table_files

if TYPE_CHECKING:
    from kairkit.run.report.table import Table

logger = logging.getLogger("train")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
    add_list(parser, "--metrics", "NAME", "the scores, named as in metrics.jsonl; the first one ranks")
    parser.add_argument("--means", action="store_true", help="one row for the runs that differ only in their seed")
    add_list(parser, "--columns", "NAME", "only these, named as in the CSV file")
    add_list(parser, "--names", "NAME", "what to call the runs, one for each; seeds may share one")
    add_table_flags(parser)
    parser.add_argument("--html", metavar="FILE", help="write a page with the table, the curves and the pictures")
    parser.add_argument("--figure", metavar="FILE", help="write the same crop of each run side by side, as a PNG file")
    add_list(parser, "--crop", "NAME[@LEFT,TOP,SIDE]", "the test images to show, and where")


def command(args: argparse.Namespace) -> int:
    from kairkit.run.report.terminal import print_table

    files = {**table_files(args), "html": args.html, "figure": args.figure}
    print_table(compare_runs(args.runs, args.names, args.metrics, args.means, args.columns, args.crop, files))
    for path in filter(None, files.values()):
        logger.info(f"Wrote {path}.")
    return 0


def compare_runs(
    runs: Sequence[str],
    names: Sequence[str],
    metrics: Sequence[str],
    means: bool,
    columns: Sequence[str],
    crops: Sequence[str],
    files: Mapping[str, str | None],
) -> Table:
    """Writes the `files`, which go by their flags, once all that was asked for is known to be there."""
    from kairkit.analysis.compare.comparison import Comparison
    from kairkit.analysis.compare.crops import Crops, read_requests
    from kairkit.analysis.compare.figure import draw_figure
    from kairkit.analysis.compare.page import write_comparison
    from kairkit.analysis.compare.stored_runs import read_runs
    from kairkit.media.imageio import write_image
    from kairkit.run.report.html import NAME as REPORT
    from kairkit.run.report.table import require_outputs

    html, figure = files["html"], files["figure"]
    require_outputs(files)
    if crops and not (html or figure):
        raise InputError("--crop goes with --html or --figure.")
    if figure and not figure.lower().endswith(".png"):
        raise InputError(f"--figure: {figure} should end in .png, which keeps every pixel.")
    if html and (page := user_path(html)).name == REPORT and page.with_name("models").is_dir():
        raise InputError(f"--html: {html} is that run's own report. Name another file.")
    requests, comparison = read_requests(crops), Comparison(read_runs(runs, names), metrics)
    table = comparison.table(means)
    table = table.with_columns(columns) if columns else table
    if html or figure:
        pictures = Crops(comparison, requests)
        if figure and not pictures.shown:
            raise InputError("--figure: none of these runs has saved a picture at its last validation.")
        for note in pictures.notes:
            logger.warning(note)
        if figure:
            write_image(user_path(figure), draw_figure(pictures.shown))
        if html:
            write_comparison(user_path(html), comparison, [table] if columns else comparison.in_two(table), pictures)
    table.write(files["csv"], files["markdown"], files["latex"])
    return table

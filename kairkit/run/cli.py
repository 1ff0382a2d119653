"""What the commands share: common flags, and the exit status. Imports nothing heavy, so `--help` is quick."""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable

from kairkit.core.errors import InputError, RunError
from kairkit.core.memory import use_huge_pages
from kairkit.core.names import claimed
from kairkit.core.streams import unread_output_forgiven
from kairkit.run.failures import failures_explained

TABLE_KINDS = {"csv": "CSV", "markdown": "Markdown", "latex": "LaTeX"}


def parser_with_options(description: str | None, *, required: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_option_flags(parser, required=required)
    return parser


def add_option_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--opt", "-opt", required=required, metavar="FILE", help="the option file, in JSON or YAML")
    parser.add_argument("--project", metavar="DIR", help="a project built on KAIR, whose models, data and utils to use")
    add_list(
        parser, "--set", "KEY=VALUE", "change an option, such as train.total_iter=1000; VALUE is JSON, or else text"
    )
    add_list(
        parser,
        "--force_yml",
        "KEY=VALUE",
        "likewise as in BasicSR, in the file's own keys: train:total_iter=1000; VALUE is YAML",
    )
    parser.add_argument("--auto_resume", action="store_true", help="has no effect, as every run resumes")


def add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    """A flag that takes several values, and may be given again."""
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=metavar, help=text)


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    for kind, title in TABLE_KINDS.items():
        parser.add_argument(f"--{kind}", metavar="FILE", help=f"also write the table here, as {title}")


def table_files(args: argparse.Namespace) -> dict[str, str | None]:
    """What `add_table_flags` has gathered, as `Table.write` takes it."""
    return {kind: getattr(args, kind, None) for kind in TABLE_KINDS}


def boolean(text: str) -> bool:
    for value, words in ((True, ("true", "yes", "on", "1")), (False, ("false", "no", "off", "0"))):
        if text.lower() in words:
            return value
    raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")


def exit_status(command: Callable[[], int]) -> int:
    """Run a command. A failure with a known cause becomes one message; anything else keeps its traceback."""
    use_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's code page, on Windows, cannot spell every file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    with unread_output_forgiven():
        return _status_of(command)


def _status_of(command: Callable[[], int]) -> int:
    from kairkit.core.logs import log_to_terminal

    try:
        with claimed(), log_to_terminal(quiet=_rank() > 0), failures_explained():
            return command()
    except KeyboardInterrupt:
        return 130
    except (InputError, RunError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    if rank := _rank():  # a launch may have set it since, from SLURM's variables
        time.sleep(2)  # if rank 0 has the same fault, the launcher ends this process first and it is said once
    print(f"Error{f' on rank {rank}' if rank else ''}: {message}", file=sys.stderr)
    return status


def _rank() -> int:
    return int(os.environ.get("RANK") or 0)

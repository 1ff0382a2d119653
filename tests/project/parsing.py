"""Checking a command without running it: its program's own parser reads it, and its options are looked up."""

import argparse
import functools
import importlib
import json
import logging
import os
import re
import runpy
import shlex
import sys
from dataclasses import replace
from unittest import mock

import jsonschema

from kairkit.config.options import read_layers, resolve
from tests.project.manual import OURS, Command
from tests.support.harness import ROOT

BENCHMARKS = ROOT / "benchmarks"
SCHEMA = json.loads((ROOT / "options/schema.json").read_text(encoding="utf-8"))
KEY_NOTICE = re.compile(r"unknown key|has no effect, as none")


class _Reached(BaseException):
    """Stops a program where it would read its arguments."""


def parser_of(start):
    def stop(parser, *_, **__):
        raise _Reached(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            start()
        except _Reached as reached:
            return reached.args[0]
    raise AssertionError("the program has no parser")


def run_script(path):
    """As `python path` would, but nothing stays of its neighbours, its variables or its choice of preloaded modules."""
    with (
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        mock.patch.dict(os.environ),
        mock.patch("multiprocessing.context.BaseContext.set_forkserver_preload"),
    ):
        before = set(sys.modules)
        try:
            runpy.run_path(str(path), run_name="__main__")
        finally:
            for name in {neighbour.stem for neighbour in path.parent.glob("*.py")} - before:
                sys.modules.pop(name, None)


def parse(parser, command):
    def error(message):
        raise AssertionError(f"{shlex.join(command.words)}: {message}")

    for one in _with_subcommands(parser):
        one.error, one.allow_abbrev = error, False
        for action in one._actions:
            action.required = action.required and command.whole
    arguments = [{"N": "1"}.get(word, word) for word in command.words[1:] if word != "..."]
    try:
        return parser.parse_args(arguments)
    except AssertionError as refusal:
        if command.whole or "expected" not in str(refusal):
            raise
    return parser.parse_args([*arguments, "task=x" if arguments[-1] == "--set" else "1"])


def _with_subcommands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for sub in action.choices.values():
                yield from _with_subcommands(sub)


def check(command, pytest_parser):
    program, *arguments = command.words
    for name in command.environment:
        assert not name.startswith("KAIRKIT") or f'"{name}"' in _source("kairkit", "tests/conftest.py"), name
    if program in OURS:
        _check_ours(command)
    elif program in ("torchrun", "torch.distributed.launch"):
        start = functools.partial(importlib.import_module(program.replace("torchrun", "torch.distributed.run")).main)
        launched = parse(parser_of(start), command)
        if launched.training_script:
            assert launched.no_python != launched.training_script.endswith(".py"), command.words
            check(replace(command, words=[launched.training_script, *launched.training_script_args]), pytest_parser)
    elif program in ("sbatch", "srun"):
        _check_slurm(command, pytest_parser)
    elif program == "make":
        _check_make(arguments, pytest_parser)
    elif program == "pytest":
        _check_pytest(arguments, pytest_parser)
    elif program == "pip":
        assert arguments[0] in ("install", "uninstall"), command.words
        for extra in re.findall(r"\w+", "".join(re.findall(r"\[.*?\]", " ".join(arguments)))):
            assert f"\n{extra} = [" in _source("pyproject.toml"), f"there is no extra {extra}"
    elif program == "venv":
        parse(parser_of(importlib.import_module("venv").main), command)
    else:
        path = ROOT / program if "/" in program else BENCHMARKS / program
        assert path.suffix == ".py" and path.is_file(), f"{program} is no program that this test knows"
        assert re.search(r"parse_(known_)?args\(", path.read_text(encoding="utf-8")), f"{program} has no parser"
        parse(parser_of(lambda: run_script(path)), command)


def _check_ours(command):
    program = importlib.import_module(OURS[command.words[0]])
    args = parse(parser_of(lambda: program.main([])), command)
    opt, assignments = getattr(args, "opt", None) or "", getattr(args, "set", [])
    if getattr(args, "name", None):
        assert (ROOT / "options" / f"{args.name}.json").is_file(), f"there is no recipe {args.name}"
    if getattr(args, "project", None):
        return  # its keys are its own
    for assignment in assignments:
        check_assignment(assignment)
    if opt.startswith(("options/", "examples/")):
        assert (ROOT / opt).is_file(), f"there is no {opt}"
        declarations = importlib.import_module("main_export").declarations  # those of the other commands, and more
        with mock.patch.object(logging.getLogger("train"), "warning") as warning:
            resolve(read_layers(ROOT / opt, assignments, forced=args.force_yml), opt, True, declarations)
        assert not KEY_NOTICE.search(str(warning.call_args_list)), warning.call_args_list


def _check_slurm(command, pytest_parser):
    """SLURM is not at hand, so sbatch's flags must be among those that its script sets, and srun's go unchecked."""
    program, *words = command.words
    flags = []
    while words and words[0].startswith("-"):
        flags.append(words.pop(0).partition("=")[0])
    if program == "sbatch":
        assert (ROOT / words[0]).is_file(), f"there is no {words[0]}"
        for flag in flags:
            assert re.search(rf"^#SBATCH {flag}\b", _source(words[0]), re.M), f"{words[0]} has no {flag}"
        words[0] = "kairkit-train"  # to which it hands its arguments
    if words and words != ["bash"]:
        check(replace(Command.read(shlex.join(words)), whole=command.whole), pytest_parser)


def _check_make(arguments, pytest_parser):
    takers = {"TASK": "examples/demo.py", "BENCHMARK": "benchmarks/gpu.py"}
    for word in arguments:
        name, is_variable, value = word.partition("=")
        found = f"$({name})" in _source("Makefile") if is_variable else f"\n{name}:" in _source("Makefile")
        assert found, f"the Makefile has no {name}"
        if name in takers:
            check(Command.read(f"{takers[name]} {value}"), pytest_parser)


def _check_pytest(arguments, parser):
    args, unknown = parser.parse_known_and_unknown_args(arguments)
    assert not unknown, f"pytest does not take {unknown}"
    for name in args.file_or_dir:
        assert (ROOT / name).exists(), f"there is no {name}"
    for word in set(re.findall(r"\w+", args.keyword)) - {"and", "or", "not"}:
        assert re.search(rf"def test_\w*{word}", _source(*args.file_or_dir or ["tests"])), f"no test is named {word}"


@functools.cache
def _source(*names):
    paths = [path for name in names for path in (sorted((ROOT / name).rglob("*.py")) or [ROOT / name])]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def check_assignment(text):
    """`a.b=VALUE` as `--set` takes it, or the key alone. A value in capitals stands for any."""
    key, _, value = text.partition("=")
    if key == "a.b" or key.isupper():  # the syntax itself
        return
    key, *entry = re.split(r"\.\d+\b", key)  # of a list, into which the schema does not lead
    try:
        options = None if entry or re.fullmatch(r"[A-Z]*", value) else json.loads(value)
    except ValueError:
        options = value
    for name in reversed(key.split(".")):
        options = {name: options}
    assert not (faults := faults_of(options)), f"{text}: {faults}. A new key needs `make reference`."


def faults_of(options):
    """Unknown keys and wrong values, by options/schema.json."""
    return [*_unknown(options, SCHEMA), *(error.message for error in _validator().iter_errors(options))]


@functools.cache
def _validator():
    return jsonschema.Draft202012Validator(SCHEMA)


def _unknown(options, schema):
    if not isinstance(options, dict) or not {"properties", "additionalProperties"} & set(schema):
        return
    for key, value in options.items():
        if inner := schema.get("properties", {}).get(key) or schema.get("additionalProperties"):
            yield from _unknown(value, inner)
        elif key != "$schema" and not re.search(rf"^    {key}: ", _source("examples", "models/backbones"), re.M):
            yield f"unknown key {key}"  # the schema lacks the keys of the examples' own classes, and of backbones

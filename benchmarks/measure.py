"""What the speed benchmarks share: contenders that take turns, clocks, scratch folders and tables."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

Contender = Callable[[], Iterator[Any]]
"""A picklable generator function. It sets itself up, then does one round and yields its figure, without end."""

if "forkserver" in multiprocessing.get_all_start_methods():
    _CONTEXT: Any = multiprocessing.get_context("forkserver")
    _CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "cv2", "pydantic"])
else:
    _CONTEXT = multiprocessing.get_context("spawn")

_rounds: Iterator[Any]  # in a contender's process


class Timing(NamedTuple):
    """Seconds on the wall, and of this process's threads on a core."""

    wall: float
    cpu: float

    @classmethod
    def now(cls) -> "Timing":
        return cls(time.perf_counter(), time.process_time())

    def since(self, start: "Timing", units: int = 1) -> "Timing":
        return Timing((self.wall - start.wall) / units, (self.cpu - start.cpu) / units)


def timed(work: Callable[[], Any], times: int = 1) -> Timing:
    """The mean cost of a call."""
    start = Timing.now()
    for _ in range(times):
        work()
    return Timing.now().since(start, times)


def race(contenders: Mapping[str, Contender], rounds: int, threads: int, warm_up: int = 1) -> dict[str, list[Any]]:
    """Each contender's figures. They take turns, so that a change in the machine's speed meets them all.

    Each has a process of its own, as kairkit's settings for malloc and cuDNN would otherwise help the baseline.
    """
    figures: dict[str, list[Any]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, _CONTEXT, _enter, (contender, threads, dict(os.environ))))
            for name, contender in contenders.items()
        }
        for _ in range(warm_up + rounds):
            for name, pool in pools.items():
                figures[name].append(pool.submit(_next_round).result())
    return {name: values[warm_up:] for name, values in figures.items()}


def alone(contender: Contender) -> Any:
    """A contender's first figure."""
    return race({"": contender}, rounds=1, threads=1, warm_up=0)[""][0]


def _enter(contender: Contender, threads: int, environment: dict[str, str]) -> None:
    import cv2
    import torch

    global _rounds
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # data workers start as is usual here
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    _rounds = contender()


def _next_round() -> Any:
    return next(_rounds)


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder, which also holds the cache, so that the user's own is neither used nor filled."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        os.environ["KAIRKIT_CACHE"] = os.path.join(name, "cache")
        os.environ.pop("KAIRKIT_CACHE_GB", None)
        yield Path(name)


def parser_for(description: str | None, cases: Iterable[str] = (), rounds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=rounds, help="timed rounds, after the warm-up")
    if cases := list(cases):
        parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    return parser


def spread(values: Iterable[float], unit: str = "") -> str:
    """The median, then the least and the greatest."""
    values = sorted(values)
    middle, least, greatest = (_rounded(value) for value in (statistics.median(values), values[0], values[-1]))
    return f"{middle}{unit} ({least} to {greatest})" if len(values) > 1 else f"{middle}{unit}"


def ratio(slow: Iterable[float], fast: Iterable[float]) -> str:
    """Of times, round by round."""
    return spread((theirs / ours for theirs, ours in zip(slow, fast, strict=True)), " x")


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def table(title: str, *columns: str) -> Callable[..., None]:
    """Print the head of a Markdown table. The result prints a row."""

    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")
    return row


def shares(seconds: Sequence[tuple[str, float]], count: int = 7) -> str:
    total, largest = sum(time for _, time in seconds), sorted(seconds, key=lambda entry: -entry[1])[:count]
    return ", ".join(f"{name} {time / total:.0%}" for name, time in largest)


def operator_shares(work: Callable[[], Any]) -> str:
    """The torch operators that take most of a call, each without those that it calls."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return shares([(event.key.removeprefix("aten::"), event.self_cpu_time_total) for event in profiler.key_averages()])

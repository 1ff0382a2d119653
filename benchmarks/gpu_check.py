"""The steps of `make gpu-check` before and after its tests. They leave one file with all results.

This imports only the standard library at first, so that it can name the packages that are missing.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
_MODULES = {
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "charset-normalizer": "charset_normalizer",
    "pyyaml": "yaml",
}
_OPTIONAL = {"spandrel": "SwinIR's baseline is skipped", "skimage": "the photos are synthetic"}


def missing_packages() -> list[str]:
    listed = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\ndependencies = [")[2].partition("]")[0]
    names = [*re.findall(r'"([\w-]+)', listed), "pytest"]
    return [name for name in names if not find_spec(_MODULES.get(name, name))]


def start(results: Path, tests: Path, rehearse: bool) -> str | None:
    if missing := missing_packages():
        return (
            f"Missing packages: {' '.join(missing)}\n"
            "Install them with pip. For a machine without a network, fetch them elsewhere with `pip download`."
        )
    import torch

    if not (rehearse or torch.cuda.is_available()):
        return f"torch {torch.__version__} sees no GPU here. REHEARSE=1 tries this check's code without one."
    gpus = "A rehearsal without a GPU" if rehearse else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    lines = [f"{gpus}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}."]
    lines += [f"Without {module}, {effect}." for module, effect in _OPTIONAL.items() if not find_spec(module)]
    tests.unlink(missing_ok=True)
    results.parent.mkdir(parents=True, exist_ok=True)
    results.write_text("# GPU check\n\n" + "\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")
    return None


def finish(results: Path, tests: Path, seconds: float, flags: list[str]) -> str | None:
    """`seconds` are counted from `start`. The benchmark gets what the tests have left of them."""
    started = results.stat().st_mtime
    with results.open("a", encoding="utf-8", buffering=1) as file, TemporaryFile() as errors:
        summary, tests_passed = _test_summary(tests)
        file.write(f"\n## Tests\n\n{summary}\n\n## Benchmark\n")
        command = [sys.executable, ROOT / "benchmarks" / "gpu.py", *flags]
        benchmark = subprocess.Popen(command, stdout=file, stderr=errors, start_new_session=True)
        try:
            status = benchmark.wait(started + seconds - time.time())
        except subprocess.TimeoutExpired:
            status = 0
            file.write("\nThe time was up. `python benchmarks/gpu.py --only NAME` measures the other networks.\n")
        finally:
            if benchmark.poll() is None:  # with its contenders and their workers
                os.killpg(benchmark.pid, signal.SIGKILL) if os.name == "posix" else benchmark.kill()
        if status:
            errors.seek(0)
            file.write(f"\n````\n{errors.read().decode(errors='replace')}````\n")
        file.write(f"\nThe check took {time.time() - started:.0f} s.\n")
    tests.unlink(missing_ok=True)
    print(f"{results.read_text(encoding='utf-8')}\nThis is in {results}.")
    return "The tests failed." if not tests_passed else "The benchmark failed." if status else None


def _test_summary(junit: Path) -> tuple[str, bool]:
    if not junit.exists():
        return "pytest ended without a report.", False
    counts, details = Counter[str](), []
    for case in ElementTree.parse(junit).iter("testcase"):
        outcome = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if not case.get("name"):  # how pytest records the one that it was running
            counts["interrupted"] += 1
            details.append("\n\nThe terminal shows which test was interrupted. No later one ran.")
        elif outcome is None:
            counts["passed"] += 1
        elif outcome.tag == "skipped":
            counts[f"skipped ({outcome.get('message')})"] += 1
        else:
            counts["failed"] += 1
            details.append(f"\n\n### {case.get('name')}\n\n````\n{outcome.text}\n````")
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return f"{summary or 'No test ran'}.{''.join(details)}", bool(counts["passed"]) and not details


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("step", choices=["start", "finish"])
    parser.add_argument("results", type=Path, help="the file to write; pytest's report is this name with .xml added")
    parser.add_argument("--seconds", type=float, default=560, help="for the whole check")
    parser.add_argument("--rehearse", action="store_true")
    arguments, flags = parser.parse_known_args()  # the others are for gpu.py
    files = arguments.results, Path(f"{arguments.results}.xml")
    if arguments.step == "start":
        return start(*files, arguments.rehearse)
    return finish(*files, arguments.seconds, ["--rehearse", "--compile"] * arguments.rehearse + flags)


if __name__ == "__main__":
    sys.exit(main())

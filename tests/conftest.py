import _thread
import functools
import gc
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

# Tests run side by side, and their networks are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Without bytecode, each of some hundred processes would compile the project anew.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

gc.set_threshold(50_000)
_STARTUP = str(Path(__file__).parent / "support" / "startup")  # does the same for the processes that tests start
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))

pytest.register_assert_rewrite("tests.support.harness", "tests.support.browser")

_STARTED = time.monotonic()
_NUMBERS = itertools.count()


def _is_roomy_and_runs_programs(folder):
    return (
        os.access(folder, os.W_OK)
        and shutil.disk_usage(folder).free > 8 << 30
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    )


# A tiny run syncs dozens of files, and on a disk it waits longer for that than it computes.
if sys.platform == "linux" and "TMPDIR" not in os.environ and _is_roomy_and_runs_programs("/dev/shm"):
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_addoption(parser):
    parser.addoption("--skip-after", type=float, default=float("inf"), metavar="SECONDS", help="begin no test later")
    parser.addoption("--rehearse", action="store_true", help="run the tests marked gpu on a pretend one")


def pytest_configure(config):
    if config.getoption("dist", None) == "load":  # this would deal a file's tests, and so its fixtures, to all workers
        config.option.dist = "worksteal"
    # A test that is still running long after `--skip-after` is interrupted, and failing that pytest is ended.
    if (limit := config.getoption("--skip-after")) < float("inf"):
        for timer in (threading.Timer(1.5 * limit, _thread.interrupt_main), threading.Timer(2 * limit, os._exit, [1])):
            timer.daemon = True
            timer.start()


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so the collector need not pass over it again


@pytest.fixture(scope="session")
def reference():
    """The folder of reference data (KAIR's golden cases, benchmark photos), named by KAIRKIT_REFERENCE."""
    folder = Path(os.environ.get("KAIRKIT_REFERENCE") or Path(__file__).parents[2] / "shared")
    if not (folder / "kair" / "cases").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no reference data in {folder}: set KAIRKIT_REFERENCE")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KAIRKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def one_table_of_operators():
    """torch lists them again for each export to ONNX, which takes longer than a tiny network does."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.modules.get("onnxscript"):  # a collected file has asked for it
            from torch._export import utils
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
            patch.setattr(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops))
        yield


@pytest.fixture
def tmp_path(tmp_path):
    """pytest deletes a passed test's folder and gives its name out again, but a process remembers things by path."""
    folder = tmp_path / str(next(_NUMBERS))
    folder.mkdir()
    return folder


@pytest.fixture(autouse=True)
def seeded():
    """So that no test depends on which ones ran before it."""
    from kairkit.core.seed import seed_generators

    seed_generators("tests")


def pytest_runtest_setup(item):
    if time.monotonic() - _STARTED > item.config.getoption("--skip-after"):
        pytest.skip("the time was up")
    if item.get_closest_marker("download") and os.environ.get("KAIRKIT_DOWNLOADS") != "1":
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("downloads a model: set KAIRKIT_DOWNLOADS=1")
    if item.get_closest_marker("gpu") and not item.config.getoption("--rehearse"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder outside the checkout, into which its wheel is installed."""
    site = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site / "lib"]
    subprocess.run([*install, *site.glob("*.whl")], check=True)
    return site / "lib"


@pytest.fixture
def project(tmp_path):
    """A working folder with synthetic photos and a tiny denoiser's option file."""
    from tests.support.harness import Project, draw_photos

    draw_photos(tmp_path / "train", 5)
    draw_photos(tmp_path / "test", 2, seed=1)
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """A window of a real browser."""
    from tests.support.browser import chromium

    with chromium(tmp_path_factory) as started:
        yield started

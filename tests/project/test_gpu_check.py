"""`make gpu-check` on an image that has no extras."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import PATIENCE, ROOT, STARTUP

EXTRAS = (
    "av h5py hypothesis lmdb matplotlib onnx onnxruntime onnxscript selenium skimage spandrel tensorboard timm "
    "torchmetrics"
)

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def without(folder, modules, **variables):
    """An environment in which no Python process finds these."""
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({modules.split()}))\n"
    (folder / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + hiding)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "MAKE"))}
    return {**inherited, "PYTHONPATH": str(folder), **variables}


def run(command, environment):
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=PATIENCE)


def make(results, *flags):
    return ["make", "gpu-check", f"GPU_PYTHON={sys.executable}", f"GPU_RESULTS={results}", *flags]


def test_every_missing_package_is_named_before_anything_runs(tmp_path):
    done = run(make(tmp_path / "results.md"), without(tmp_path, "cv2 pydantic tensorboardX pytest torch"))
    assert done.returncode and "Traceback" not in done.stderr
    assert "Missing packages: opencv-python-headless pydantic tensorboardX torch pytest\n" in done.stderr


def test_without_a_gpu_it_stops_at_once(tmp_path):
    done = run(make(tmp_path / "results.md"), without(tmp_path, EXTRAS, CUDA_VISIBLE_DEVICES=""))
    assert done.returncode and "sees no GPU" in done.stderr and not (tmp_path / "results.md").exists()


def test_a_rehearsal_needs_no_extra_and_leaves_one_file(tmp_path):
    some_tests = {"PYTEST_ADDOPTS": "-k 'true_float32 or gpu_is_busy'", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = make(tmp_path / "out" / "results.md", "REHEARSE=1", "BENCHMARK=--only DnCNN SwinIR --rounds 1")
    done = run(command, without(tmp_path, EXTRAS, **some_tests))
    assert done.returncode == 0, done.stdout + done.stderr
    (text,) = (path.read_text() for path in (tmp_path / "out").iterdir())
    assert "1 passed, 1 skipped (needs a real GPU)." in text and "the photos are synthetic" in text
    assert "| SwinIR | Baseline | needs spandrel |" in text and "| SwinIR | `fast` |" in text
    rows = [line.split(" | ")[1:3] for line in text.splitlines() if line.startswith("| DnCNN")]
    assert [trainer for trainer, speed in rows if speed[0].isdigit()] == ["Baseline", "float32", "`fast`"]


def test_failed_tests_are_reported_and_the_benchmark_ends_with_the_time(tmp_path):
    results = tmp_path / "results.md"
    results.write_text("# GPU check\n")
    failure = '<testsuite><testcase name="test_a"><failure>assert 1 == 2</failure></testcase></testsuite>'
    (tmp_path / "results.md.xml").write_text(failure)
    done = run([sys.executable, "benchmarks/gpu_check.py", "finish", results, "--seconds", "0", "--rehearse"], None)
    assert (done.returncode, done.stderr) == (1, "The tests failed.\n")
    assert all(words in results.read_text() for words in ("1 failed.", "test_a", "assert 1 == 2", "The time was up"))


def test_an_interrupted_test_is_no_pass(tmp_path):
    results, tests = tmp_path / "results.md", tmp_path / "test_two.py"
    results.write_text("# GPU check\n")
    tests.write_text("def test_a():\n    pass\n\ndef test_b():\n    raise KeyboardInterrupt\n")
    run([sys.executable, "-m", "pytest", tests, "--junitxml", f"{results}.xml"], without(tmp_path, ""))
    done = run([sys.executable, "benchmarks/gpu_check.py", "finish", results, "--seconds", "0", "--rehearse"], None)
    assert done.returncode == 1 and "1 passed, 1 interrupted." in results.read_text()

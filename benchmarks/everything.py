"""Every CPU benchmark of docs/performance.md, as `make bench` runs them. The first time, it installs BasicSR."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent


def python_with_basicsr(folder: Path) -> Path:
    """An environment of its own that borrows this one's packages, so that both sides use the same torch and OpenCV."""
    python, done = folder / ("Scripts" if os.name == "nt" else "bin") / "python", folder / "complete"
    if not done.exists():
        venv.create(folder, with_pip=True)
        next(folder.rglob("site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, "setuptools>=70.1", "cython", "pyyaml", "requests"], check=True)
        # An isolated build would fetch a second torch, and its requirements a second OpenCV.
        subprocess.run([*install, "--no-deps", "--no-build-isolation", "basicsr==1.4.2"], check=True)
        done.touch()
    return python


def main() -> None:
    subprocess.run([python_with_basicsr(HERE.parent / ".venv" / "basicsr"), HERE / "loading.py"], check=True)
    loading = ("growth", "reuse", "video_loading")
    for name in (*loading, "step", "loop", "operations", "training", "restoring", "startup", "many_files"):
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)


if __name__ == "__main__":
    main()

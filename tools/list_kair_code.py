"""Write kairkit/config/kair_code.txt from a clone of KAIR: a fingerprint for each version that its history has had of
`ModelBase`'s methods, and of the code behind each name that kairkit has built in too.

python tools/list_kair_code.py path/to/KAIR
"""

import argparse
import ast
import functools
import subprocess
from collections.abc import Iterator
from pathlib import Path

from kairkit.config.kair_code import FINGERPRINTS, code_behind, fingerprint, methods_of_base, parsed
from kairkit.data.select_dataset import DATASETS
from kairkit.models.select_model import MODELS
from kairkit.models.select_network import DISCRIMINATORS, NETWORKS

REGISTRIES = {"model": MODELS, "netG": NETWORKS, "netD": DISCRIMINATORS, "dataset": DATASETS}


def git(clone: Path, *words: str) -> bytes:
    return subprocess.run(["git", "-C", clone, *words], capture_output=True, check=True).stdout


@functools.cache
def code_of(clone: Path, blob: str) -> ast.Module | None:
    try:
        return parsed(git(clone, "cat-file", "blob", blob))
    except SyntaxError:
        return None


def pieces_at(clone: Path, commit: str) -> Iterator[ast.AST]:
    rows = (line.split(maxsplit=3) for line in git(clone, "ls-tree", "-r", commit, "models", "data").splitlines())
    blobs = {path.decode(): blob.decode() for _, _, blob, path in rows}

    def read(path: str) -> ast.Module | None:
        return code_of(clone, blobs[path]) if path in blobs else None

    if base := read("models/model_base.py"):
        yield from methods_of_base(base).values()
    for kind, registry in REGISTRIES.items():
        for name in registry.entries:
            yield from (code for _, code in code_behind(read, kind, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    clone = parser.parse_args().clone
    commits = git(clone, "rev-list", "HEAD", "--", "models", "data").decode().split()
    pieces = {id(code): code for commit in commits for code in pieces_at(clone, commit)}
    FINGERPRINTS.write_text("".join(f"{mark}\n" for mark in sorted(set(map(fingerprint, pieces.values())))), "ascii")


if __name__ == "__main__":
    main()

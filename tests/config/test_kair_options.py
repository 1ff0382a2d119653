"""KAIR's own option files train, validate and save, given only paths, sizes and a length."""

import pytest

from tests.support.recipes import run_shrunk

COUNT = 20


@pytest.mark.parametrize("index", range(COUNT))
def test_kairs_file_runs_unchanged(reference, index, tmp_path):
    files = sorted((reference / "kair" / "options").rglob("*.json"))
    assert len(files) == COUNT
    run_shrunk(tmp_path, files[index], steps=2)

import multiprocessing
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kairkit.core import cache as array_cache
from kairkit.core.cache import cache_folder, cache_size, cached_array, clear_cache, file_key
from kairkit.core.errors import InputError

ENTRY_BYTES = 102_400  # what `values` takes on disk


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KAIRKIT_CACHE_GB", raising=False)


def values(number):
    return np.random.default_rng(number).integers(256, size=(100, 1000), dtype=np.uint8)


def was_cached(number):
    """Fetch an array, which must be right wherever it comes from."""
    calls = []
    array = cached_array(str(number), lambda: calls.append(1) or values(number))
    assert np.array_equal(array, values(number)) and not array.flags.writeable
    return not calls


def forget():
    """Drop what this process remembers, as a later run would."""
    array_cache._store.cache_clear()


def allow(monkeypatch, entries):
    monkeypatch.setenv("KAIRKIT_CACHE_GB", str((entries + 0.5) * ENTRY_BYTES / 1e9))


@pytest.mark.parametrize(
    "array",
    [np.arange(35, dtype=np.uint16).reshape(5, 7).T, np.ones((3, 1, 5), np.float16), np.float64(2), np.zeros((0, 4))],
)
def test_any_array_is_computed_once(array):
    cached_array("key", lambda: array)
    forget()
    again = cached_array("key", lambda: pytest.fail("computed twice"))
    assert again.dtype == array.dtype and np.array_equal(again, array)


def test_budget_of_zero_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("KAIRKIT_CACHE_GB", "0")
    assert not was_cached(0) and not was_cached(0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["20GB", "-1", "nan", "inf"])
def test_bad_budget_is_named(monkeypatch, text):
    monkeypatch.setenv("KAIRKIT_CACHE_GB", text)
    with pytest.raises(InputError, match="KAIRKIT_CACHE_GB"):
        was_cached(0)


def test_small_results_get_no_file():
    cached_array("small", lambda: np.zeros(10), min_bytes=81)
    assert cache_size() == 0


def test_set_larger_than_budget_keeps_its_first_part(monkeypatch, caplog):
    allow(monkeypatch, 3)
    assert not any(was_cached(number) for number in range(5))
    assert [was_cached(number) for number in range(5)] == [True, True, True, False, False]
    assert cache_size() == 3 * ENTRY_BYTES
    assert caplog.text.count("Raise KAIRKIT_CACHE_GB") == 1


def test_old_dataset_gives_way_but_what_is_in_use_stays(monkeypatch):
    allow(monkeypatch, 3)
    for number in range(3):
        was_cached(number)
    for entry in cache_folder().glob("*.array"):
        os.utime(entry, (1e9, 1e9))
    forget()
    assert [was_cached(number) for number in (0, 10, 11, 12)] == [True, False, False, False]
    assert [was_cached(number) for number in (0, 10, 11, 12, 1)] == [True, True, True, False, False]


def test_processes_share_one_budget(monkeypatch):
    allow(monkeypatch, 7)
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(was_cached, range(30)))
    assert cache_size() == 7 * ENTRY_BYTES
    assert sum(was_cached(number) for number in range(30)) == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5000],
        lambda data: bytes(len(data)),
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data.replace(b"[100, 1000]", b"[1000, 100]"),
    ],
)
def test_damaged_entry_is_replaced(damage):
    was_cached(0)
    (entry,) = cache_folder().glob("*.array")
    entry.write_bytes(damage(entry.read_bytes()))
    forget()
    assert not was_cached(0) and was_cached(0)


def test_folder_that_cannot_be_written(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way")
    assert not was_cached(0) and not was_cached(0)
    assert caplog.text.count("cannot be written") == 1


def test_nearly_full_disk_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    assert not was_cached(0) and cache_size() == 0
    assert "nearly full" in caplog.text


def test_clearing_spares_other_files_and_the_cache_fills_again(monkeypatch):
    allow(monkeypatch, 1)
    assert clear_cache() == 0
    was_cached(0)
    (cache_folder() / "notes.txt").write_text("mine")
    assert clear_cache() == ENTRY_BYTES and cache_size() == 0
    assert (cache_folder() / "notes.txt").exists()
    assert not was_cached(0) and was_cached(0)


def test_key_follows_the_file(tmp_path):
    path = tmp_path / "photo"
    path.write_bytes(b"one")
    before = file_key(path)
    assert file_key(path) == before
    os.utime(path, (1e9, 1e9))
    assert file_key(path) != before


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
def test_more_entries_than_open_files():
    script = """
import resource, numpy as np, torch
from kairkit.core.cache import cached_array
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for number in range(200):
    cached_array(str(number), lambda: np.full(4, number))
held = [cached_array(str(number), None) for number in range(200)]
assert [array[0] for array in held] == list(range(200))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_no_entry_stays_mapped_where_the_address_space_is_limited(monkeypatch):
    resource = pytest.importorskip("resource")

    def entry(key):
        cached_array(key, lambda: np.arange(10))
        return weakref.ref(cached_array(key, lambda: pytest.fail("not cached")))

    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert entry("unlimited")() is not None
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**12,) * 2)
    assert entry("limited")() is None

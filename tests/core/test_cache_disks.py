"""The cache beside other runs, and on disks and systems that are mocked: shared ones, quotas, Windows."""

import errno
import mmap
import os
import shutil
import time
import weakref
from pathlib import Path

import platformdirs
import pytest
import torch

from kairkit.core import cache, cache_entry, cache_store, disks
from kairkit.core.cache import cache_folder, cache_size, cached_array, clear_cache
from tests.core.test_cache import ENTRY_BYTES, allow, empty_cache, forget, values, was_cached  # noqa: F401
from tests.core.test_disks import mount, posix


def entries():
    return sorted(cache_folder().glob("*.array"))


def last_used(seconds_ago):
    for entry in entries():
        os.utime(entry, (time.time() - seconds_ago,) * 2)


def start_another_run(monkeypatch):
    forget()
    monkeypatch.setattr(cache_store, "_STARTED", time.time() + 1)


def test_a_new_run_spares_what_another_has_just_used(monkeypatch):
    allow(monkeypatch, 1)
    was_cached(0)
    last_used(60)
    start_another_run(monkeypatch)
    assert [was_cached(number) for number in (1, 1)] == [False, False]
    monkeypatch.setattr(cache_store, "_IN_USE_SECONDS", 0)  # the other run has ended a while ago
    assert [was_cached(number) for number in (1, 1)] == [False, True]


def test_an_entry_that_stays_mapped_is_marked_as_used_again(monkeypatch):
    allow(monkeypatch, 1)
    assert [was_cached(0), was_cached(0)] == [False, True]
    last_used(86_400)
    later = time.monotonic() + 3600
    with monkeypatch.context() as clock:
        clock.setattr(time, "monotonic", lambda: later)
        assert was_cached(0)
    start_another_run(monkeypatch)
    assert [was_cached(number) for number in (1, 0)] == [False, True]


def test_on_a_network_disk_an_array_outlives_its_file(tmp_path, monkeypatch):
    mount(monkeypatch, {tmp_path: "nfs4"})
    was_cached(0)
    array, (entry,) = cached_array("0", None), entries()
    with open(entry, "r+b") as file:  # a map would show this, and one of a file that is gone would end the process
        file.write(bytes(ENTRY_BYTES))
    assert (array == values(0)).all()
    forget()
    assert [was_cached(0), was_cached(0)] == [False, True]


def test_on_a_network_disk_memory_is_bounded(tmp_path, monkeypatch):
    mount(monkeypatch, {tmp_path: "lustre"})
    monkeypatch.setattr(cache_store, "_MAX_READ_BYTES", 2.5 * ENTRY_BYTES)
    assert not any(was_cached(number) for number in range(5))
    for _ in range(2):
        arrays = [weakref.ref(cached_array(str(number), None)) for number in range(5)]
        assert [array() is not None for array in arrays] == [False, False, False, True, True]


@pytest.mark.parametrize("name", ["ENOLCK", "EOPNOTSUPP", "ENOSYS"])
def test_the_cache_works_without_locks(monkeypatch, caplog, name):
    def refuse(*_):
        raise OSError(getattr(errno, name), name)

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    cache_folder().mkdir(parents=True)
    (cache_folder() / "lock").touch()  # as a lock that is only a file would stay after a kill
    assert [was_cached(0), was_cached(0)] == [False, True]
    assert clear_cache() == ENTRY_BYTES and not caplog.text


def test_nodes_that_lose_each_others_tally_still_keep_the_budget(tmp_path, monkeypatch):
    mount(monkeypatch, {tmp_path: "nfs"})
    allow(monkeypatch, 4)
    for number in range(8):
        was_cached(number)
        if number == 2:
            (cache_folder() / "bytes_used").write_text("0")
    assert cache_size() == 4 * ENTRY_BYTES


def test_another_nodes_write_is_no_leftover():
    cache_folder().mkdir(parents=True)
    old, new = (cache_folder() / f".{digit * 32}.partial" for digit in "01")
    old.touch(), new.touch(), os.utime(old, (1e9, 1e9))
    was_cached(0)
    assert new.exists() and not old.exists()


def test_an_entry_that_another_process_has_just_written_stays():
    def compute_slowly():
        was_cached(0)
        os.link(entries()[0], cache_folder() / "first")
        return values(0)

    cached_array("0", compute_slowly)
    assert entries()[0].samefile(cache_folder() / "first")


def test_at_a_quota_the_cache_makes_room_and_stays_smaller(monkeypatch, caplog):
    def replace_or_refuse(source, target, replace=os.replace):
        if len(entries()) >= 5:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_refuse)
    monkeypatch.setattr(cache_store, "_KEEP_FREE_BYTES", 2 * ENTRY_BYTES)
    assert not any(was_cached(number) for number in range(10))
    assert cache_size() == 3 * ENTRY_BYTES and caplog.text.count("disk quota") == 1


def test_windows_maps_for_reading_alone(monkeypatch):
    monkeypatch.setattr(cache_entry, "_ON_WINDOWS", True)
    monkeypatch.setattr(torch, "from_file", lambda *_, **__: pytest.fail("mapped for copy-on-write"))
    assert [was_cached(0), was_cached(0)] == [False, True]
    base = cached_array("0", None)
    while not isinstance(base, memoryview | mmap.mmap):
        base = base.base
    assert memoryview(base).readonly and isinstance(memoryview(base).obj, mmap.mmap)


@posix
def test_no_entry_stays_mapped_where_memory_is_never_overcommitted(monkeypatch):
    monkeypatch.setattr(cache_entry, "_never_overcommits", lambda: True)
    was_cached(0)
    array = weakref.ref(cached_array("0", None))
    assert array() is None


@pytest.fixture
def home(tmp_path, monkeypatch):
    """No folder is named, and the system's scratch is `tmp_path / "scratch"`."""
    for name in ("KAIRKIT_CACHE", "TMPDIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda *_, **__: str(tmp_path / "home"))
    monkeypatch.setattr(disks, "_SCRATCH", (str(tmp_path / "scratch"),))
    monkeypatch.setattr(cache, "_LEAST_SCRATCH_BYTES", 0)
    forget()
    yield tmp_path / "home"
    forget()


@posix
@pytest.mark.parametrize(
    ("of_home", "of_scratch", "chosen"),
    [("ext4", "ext4", "home"), ("nfs", "ext4", "scratch"), ("nfs", "tmpfs", "home")],
)
def test_a_local_disk_is_preferred_to_a_home_on_the_network(home, monkeypatch, of_home, of_scratch, chosen):
    mount(monkeypatch, {home: of_home, home.with_name("scratch"): of_scratch})
    assert [was_cached(0), was_cached(0)] == [False, True]
    assert cache_folder().is_relative_to(home.with_name(chosen))


@posix
def test_scratch_stays_private_after_the_system_has_cleaned_it(home, monkeypatch):
    mount(monkeypatch, {home: "nfs"})
    shutil.rmtree(cache_folder().parent)
    assert [was_cached(0), was_cached(0)] == [False, True]
    assert not cache_folder().parent.stat().st_mode & 0o077


@posix
def test_a_cache_that_is_off_makes_no_scratch(home, monkeypatch):
    mount(monkeypatch, {home: "nfs"})
    monkeypatch.setenv("KAIRKIT_CACHE_GB", "0")
    was_cached(0)
    assert not list(home.with_name("scratch").iterdir())


@pytest.mark.parametrize("kind", ["ext4", "nfs"])
def test_a_run_names_the_cache_once_and_warns_of_a_network_disk(project, monkeypatch, kind):
    mount(monkeypatch, {Path(os.environ["KAIRKIT_CACHE"]): kind})
    monkeypatch.setenv("KAIRKIT_CACHE_GB", "7")
    text = project.train({"train.total_iter": 2}).ok().text
    assert text.count(f"The cache is in {cache_folder()}, and may grow to 7 GB") == 1
    assert text.count("Warning: The cache is on a network disk") == (kind == "nfs")

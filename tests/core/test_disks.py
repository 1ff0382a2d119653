"""Telling disks apart, from a mocked table of mounts, and finding a safe local folder."""

import os
import stat
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from kairkit.core import disks
from kairkit.core.disks import disk_kind, local_scratch

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and modes")


def mount(monkeypatch, kinds, options="rw"):
    """Pretend that each folder is a mount of the given type, on an otherwise local disk."""
    pairs = [(Path.cwd().anchor, "ext4"), *(kinds.items() if isinstance(kinds, dict) else kinds)]
    table = [SimpleNamespace(mountpoint=os.path.realpath(at), fstype=kind, opts=options) for at, kind in pairs]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table if all else [])


@posix
def test_the_innermost_and_latest_mount_decides(tmp_path, monkeypatch):
    home = tmp_path / "home"
    kinds = [(home / "ssd", "xfs"), (home, "autofs"), (home, "nfs4"), (home / "far", "fuse.sshfs")]
    mount(monkeypatch, [*kinds, (tmp_path / "ram", "tmpfs")])
    (tmp_path / "link").symlink_to(home / "me")
    found = [disk_kind(tmp_path / name / "cache") for name in ("home", "home/far", "link", "home/ssd", "home2", "ram")]
    assert found == ["network", "network", "network", "local", "local", "memory"]


def test_a_remote_drive_of_windows_is_known_by_its_options(tmp_path, monkeypatch):
    mount(monkeypatch, {tmp_path: "NTFS"}, "rw,remote")
    assert disk_kind(tmp_path) == "network"


def test_hidden_mounts_count_as_local(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: (tmp_path / "mounts").read_text())
    assert disk_kind(tmp_path) == "local"


@pytest.fixture
def bases(tmp_path, monkeypatch):
    """Two folders that stand in for `TMPDIR` and the system's own."""
    first, second = tmp_path / "first", tmp_path / "second"
    for base in (first, second):
        base.mkdir()
        base.chmod(0o1777)
    monkeypatch.setenv("TMPDIR", str(first))
    monkeypatch.setattr(disks, "_SCRATCH", (str(second),))
    mount(monkeypatch, {})
    return first, second


@posix
def test_scratch_is_private_and_is_made_only_where_there_is_room(bases):
    assert local_scratch("ours", 10**18) is None
    folder = local_scratch("ours", 0)
    assert folder.parent == bases[0] and stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert local_scratch("ours", 10**18) == folder


@posix
@pytest.mark.parametrize("fault", ["tmpfs", "nfs", "open", "link", "swappable", "absent"])
def test_unsafe_scratch_is_passed_over(bases, monkeypatch, fault):
    first, second = bases
    folder = first / f"ours-{os.getuid()}"
    {
        "open": lambda: (folder.mkdir(), folder.chmod(0o755)),
        "link": lambda: folder.symlink_to(first.parent),
        "swappable": lambda: first.chmod(0o777),
        "absent": first.rmdir,
    }.get(fault, lambda: mount(monkeypatch, {first: fault}))()
    assert local_scratch("ours", 0).parent == second


@posix
def test_scratch_that_another_user_owns_is_passed_over(bases, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert local_scratch("ours", 0) is None

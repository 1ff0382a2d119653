"""A cache folder: which entries it holds within its budget, and which of them a process keeps at hand."""

import errno
import hashlib
import logging
import math
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from kairkit.core.cache_entry import HEADER_BYTES, map_entry, maps_count_as_memory, read_entry, write_entry
from kairkit.core.disks import disk_kind, require_private
from kairkit.core.errors import RunError
from kairkit.core.files import PARTIAL_PATTERN, make_folder, patiently
from kairkit.core.locks import has_locks, locked

_SUFFIX = ".array"
_BLOCK_BYTES = 4096  # what a file takes on disk is a multiple of this
_KEEP_FREE_BYTES = 2 * 10**9  # checkpoints may go to the same disk
_MAX_MAPS = 16_384  # Linux allows a process 65,530
_MAX_READ_BYTES = 256 * 10**6
_RENEW_SECONDS = 120  # no oftener, since a new time makes an NFS client drop its copy of the file
_IN_USE_SECONDS = 600
_RECOUNTS = 20  # while one process fills the budget
_STARTED = time.time()

logger = logging.getLogger("train")


class Store:
    """One cache folder, as this process sees it. Readers take no lock; writers take turns and keep a tally.

    An entry's modification time is its mark of use. `private` is for a root among other users' folders.
    """

    def __init__(self, root: Path, *, private: bool = False) -> None:
        self.folder, self._private = root / "arrays", private
        # There, a mapped file that another machine deletes is a bus error at the next touch.
        self.on_network = disk_kind(self.folder) == "network"
        self._tally = self.folder / "bytes_used"
        self._at_hand: OrderedDict[str, np.ndarray] = OrderedDict()
        self._bytes_at_hand = 0
        self._renew_at: dict[str, float] = {}
        self._verified: set[str] = set()
        self._idle: list[tuple[float, Path]] | None = None  # by last use, oldest last; None before the first write
        self._has_locks: bool | None = None
        self._uncounted = 0  # bytes written since the last count
        self._quota = math.inf
        self._warned = False

    def get(self, key: str) -> np.ndarray | None:
        if (array := self._at_hand.get(key)) is not None:
            self._at_hand.move_to_end(key)
            if time.monotonic() > self._renew_at[key]:
                self._renew_at[key] = time.monotonic() + _RENEW_SECONDS
                _mark_as_used(self._path(key))
            return array
        path = self._path(key)
        try:
            array = read_entry(path) if self.on_network else map_entry(path, verify=path.name not in self._verified)
        except (OSError, RuntimeError, ValueError):  # absent or damaged: the next write replaces it
            return None
        _mark_as_used(path)
        self._verified.add(path.name)
        if not maps_count_as_memory():
            self._keep(key, array)
        return array

    def put(self, key: str, array: np.ndarray, budget: int) -> bool:
        """Whether the cache holds it now."""
        try:
            with self._locked():
                # Another process may have been quicker, and a third may be reading its entry.
                return self.get(key) is not None or self._add(self._path(key), array, budget)
        except (OSError, RunError) as error:
            self._warn(f"cannot be written ({error.__cause__ or error})", "Set KAIRKIT_CACHE to another folder.")
            return False

    def entries(self) -> Iterator[tuple[float, int, Path]]:
        """Time of last use, size and path of each entry."""
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                yield status.st_mtime, _on_disk(status.st_size), path

    def clear(self) -> int:
        for known in (self._at_hand, self._renew_at, self._verified):
            known.clear()
        self._bytes_at_hand = 0
        if not self.folder.is_dir():
            return 0
        with self._locked():
            _remove(self._tally)
            return sum(_remove(path) for _, _, path in list(self.entries()))

    def _keep(self, key: str, array: np.ndarray) -> None:
        self._at_hand[key], self._renew_at[key] = array, time.monotonic() + _RENEW_SECONDS
        self._bytes_at_hand += array.nbytes
        while len(self._at_hand) > _MAX_MAPS or (self.on_network and self._bytes_at_hand > _MAX_READ_BYTES):
            oldest, dropped = self._at_hand.popitem(last=False)
            self._bytes_at_hand -= dropped.nbytes
            del self._renew_at[oldest]

    def _path(self, key: str) -> Path:
        return self.folder / (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest() + _SUFFIX)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Only the tally needs the lock. Without one, each entry is still whole or absent."""
        if self._private:  # the system's cleaner may have removed it
            require_private(self.folder.parent)
        make_folder(self.folder)
        if self._has_locks is None:
            self._has_locks = has_locks(self.folder / "lock")
        with locked(self.folder / "lock", timeout=10) if self._has_locks else nullcontext():
            yield

    def _add(self, path: Path, array: np.ndarray, budget: int) -> bool:
        size = _on_disk(HEADER_BYTES + array.nbytes)
        used = self._used(budget) - _remove(path)
        room = min(budget, self._quota, used + shutil.disk_usage(self.folder).free - _KEEP_FREE_BYTES)
        if size <= room:
            used -= self._evict(used + size - room, _idle_before())
        fits = used + size <= room
        try:
            patiently(Path.write_text, self._tally, str(used + size * fits))
            if fits:
                write_entry(path, array)
                self._uncounted += size
            elif room < budget:
                self._warn("is on a disk that is nearly full", "Set KAIRKIT_CACHE to a folder on another disk.")
            else:
                self._warn(f"is full at {budget / 1e9:g} GB", "Raise KAIRKIT_CACHE_GB.")
        except (OSError, RunError) as error:
            if getattr(error.__cause__ or error, "errno", None) != errno.EDQUOT:
                raise
            self._give_way_to_checkpoints()
            return False
        return fits

    def _give_way_to_checkpoints(self) -> None:
        """A disk's free space says nothing of a user's quota, which shows only when it is reached."""
        self._quota = self._count() - self._evict(_KEEP_FREE_BYTES, math.inf)
        _remove(self._tally)
        self._warn("has reached your disk quota, and has made room", "Set KAIRKIT_CACHE to a folder on another disk.")

    def _used(self, budget: int) -> int:
        """The tally. Each process first counts afresh, since files may have been deleted or writers killed.

        Where locks are missing or hold on one node only, writers lose each other's additions, so they count again.
        """
        may_drift = self.on_network or not self._has_locks
        if self._idle is not None and not (may_drift and self._uncounted > budget / _RECOUNTS):
            with suppress(OSError, ValueError):
                return int(self._tally.read_text())
        return self._count()

    def _count(self) -> int:
        for leftover in self.folder.glob(PARTIAL_PATTERN):
            _remove(leftover, unused_since=_idle_before())  # a newer one may be another node's write
        entries = sorted(self.entries(), reverse=True)
        self._idle, self._uncounted = [(last_use, path) for last_use, _, path in entries], 0
        return sum(size for _, size, _ in entries)

    def _evict(self, wanted: float, unused_since: float) -> int:
        """Delete entries that nothing has used since then, oldest first. Returns the bytes freed."""
        freed = 0
        while freed < wanted and self._idle and self._idle[-1][0] < unused_since:
            freed += _remove(self._idle.pop()[1], unused_since)
        return freed

    def _warn(self, state: str, remedy: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(f"The cache {self.folder} {state}. Results are the same, but loading is slower. {remedy}")


def _idle_before() -> float:
    """An old dataset gives way. Another run's does not, and one over the budget does not keep pushing itself out."""
    return min(_STARTED, time.time() - _IN_USE_SECONDS)


def _mark_as_used(path: Path) -> None:
    with suppress(OSError):
        if path.stat().st_mtime < max(_STARTED, time.time() - _RENEW_SECONDS):
            os.utime(path)


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES


def _remove(path: Path, unused_since: float = math.inf) -> int:
    """The bytes freed. None are if the file is gone already, or Windows holds it because it is mapped."""
    with suppress(OSError):
        if (status := path.stat()).st_mtime < unused_since:
            path.unlink()
            return _on_disk(status.st_size)
    return 0

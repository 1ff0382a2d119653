"""Arrays that are costly to make, kept on disk and memory-mapped, so that workers, ranks and later runs share them.

The cache only saves time. Whatever goes wrong with it, the array is computed again and the result is the same.
"""

import functools
import hashlib
import json
import logging
import math
import os
import shutil
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from kairkit.core.errors import InputError, RunError
from kairkit.core.files import PARTIAL_SUFFIX, StrPath, atomic_write, user_path

DEFAULT_BUDGET_GB = 40

_SUFFIX = ".array"
_HEADER_BYTES = 256  # an entry is a checksum of 8 bytes, dtype and shape as JSON, and from here on the values
_BLOCK_BYTES = 4096  # what a file takes on disk is a multiple of this
_KEEP_FREE_BYTES = 2 * 10**9  # checkpoints may go to the same disk
_MAX_MAPS = 16_384  # Linux allows a process 65,530
_STARTED = time.time()

logger = logging.getLogger("train")


def cached_array(key: str, compute: Callable[[], np.ndarray], *, min_bytes: int = 0) -> np.ndarray:
    """The read-only result of `compute`, which is called only if the cache has nothing under `key`.

    Args:
        key: Everything that the result depends on. `file_key` covers a file.
        compute: Makes the array.
        min_bytes: Smaller results are not worth a file.
    """
    budget = _budget()
    store = _store(os.environ.get("KAIRKIT_CACHE"))
    if budget and (found := store.get(key)) is not None:
        return found
    array = np.asarray(compute(), order="C").view()
    array.flags.writeable = False
    if budget and array.nbytes >= min_bytes:
        store.put(key, array, budget)
    return array


def file_key(path: StrPath) -> str:
    """A key that changes whenever the file does. Raises OSError if there is no such file."""
    status = os.stat(path)
    # The change time also tells apart files that were unpacked or copied with their old modification time.
    return f"{os.path.abspath(path)}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def cache_folder() -> Path:
    return _store(os.environ.get("KAIRKIT_CACHE")).folder


def cache_size() -> int:
    """The bytes that the cache takes on disk."""
    return sum(size for _, size, _ in _store(os.environ.get("KAIRKIT_CACHE")).entries())


def clear_cache() -> int:
    """Delete every entry, and nothing else in the folder. Returns the bytes freed. Safe while runs go on."""
    return _store(os.environ.get("KAIRKIT_CACHE")).clear()


def _budget() -> int:
    text = os.environ.get("KAIRKIT_CACHE_GB") or DEFAULT_BUDGET_GB
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    raise InputError(
        f'KAIRKIT_CACHE_GB is "{text}". It should be a number of gigabytes, such as 20, or 0 for no cache.'
    )


@functools.cache
def _store(root: str | None) -> "_Store":
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("kairkit", appauthor=False)
    return _Store(user_path(root).absolute() / "arrays")


class _Store:
    """One cache folder, as this process sees it. Readers take no lock; writers take turns and keep a tally."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tally = folder / "bytes_used"
        self._maps: OrderedDict[str, np.ndarray] = OrderedDict()
        self._verified: set[str] = set()
        self._idle: list[Path] | None = None  # what may make room, oldest last; None before the first write
        self._warned = False

    def get(self, key: str) -> np.ndarray | None:
        if key in self._maps:
            self._maps.move_to_end(key)
            return self._maps[key]
        path = self._path(key)
        try:
            array = _map_entry(path, verify=path.name not in self._verified)
        except (OSError, RuntimeError, ValueError):  # absent or damaged: the next write replaces it
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as in use
        self._verified.add(path.name)
        if not _address_space_is_limited():
            self._maps[key] = array
        if len(self._maps) > _MAX_MAPS:
            self._maps.popitem(last=False)
        return array

    def put(self, key: str, array: np.ndarray, budget: int) -> None:
        path, size = self._path(key), _on_disk(_HEADER_BYTES + array.nbytes)
        try:
            with self._locked():
                used = self._used() - _remove(path)
                room = min(budget, used + shutil.disk_usage(self.folder).free - _KEEP_FREE_BYTES)
                if size <= room:
                    used -= self._evict(used + size - room)
                fits = used + size <= room
                self._tally.write_text(str(used + size * fits))
                if fits:
                    _write_entry(path, array)
                elif room < budget:
                    self._warn("is on a disk that is nearly full", "Set KAIRKIT_CACHE to a folder on another disk.")
                else:
                    self._warn(f"is full at {budget / 1e9:g} GB", "Raise KAIRKIT_CACHE_GB.")
        except (OSError, RunError, NotImplementedError) as error:  # the last from a file system without locks
            self._warn(f"cannot be written ({error.__cause__ or error})", "Set KAIRKIT_CACHE to another folder.")

    def entries(self) -> Iterator[tuple[float, int, Path]]:
        """Time of last use, size and path of each entry."""
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                yield status.st_mtime, _on_disk(status.st_size), path

    def clear(self) -> int:
        self._maps.clear()
        self._verified.clear()
        if not self.folder.is_dir():
            return 0
        with self._locked():
            _remove(self._tally)
            return sum(_remove(path) for _, _, path in list(self.entries()))

    def _path(self, key: str) -> Path:
        return self.folder / (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest() + _SUFFIX)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock").acquire(timeout=10, poll_interval=0.002):
            yield

    def _used(self) -> int:
        """The tally. Each process first counts afresh, since files may have been deleted or writers killed."""
        if self._idle is not None:
            with suppress(OSError, ValueError):
                return int(self._tally.read_text())
        for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            _remove(leftover)
        entries = sorted(self.entries(), reverse=True)
        self._idle = [path for last_use, _, path in entries if last_use < _STARTED]
        return sum(size for _, size, _ in entries)

    def _evict(self, wanted: int) -> int:
        """Delete entries that nothing has used since this process began, oldest first. Returns the bytes freed.

        An old dataset thus gives way, while one that is larger than the budget does not keep pushing itself out.
        """
        freed = 0
        while freed < wanted and self._idle:
            path = self._idle.pop()
            with suppress(OSError):
                if path.stat().st_mtime < _STARTED:
                    freed += _remove(path)
        return freed

    def _warn(self, state: str, remedy: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(f"The cache {self.folder} {state}. Results are the same, but loading is slower. {remedy}")


def _address_space_is_limited() -> bool:
    """As by `ulimit -v` and many batch systems. A map counts towards that limit, though it takes no memory."""
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def _write_entry(path: Path, array: np.ndarray) -> None:
    values = array.reshape(-1).view(np.uint8)
    header = json.dumps([array.dtype.str, array.shape]).encode().ljust(_HEADER_BYTES - 8)
    total = (_checksum(np.frombuffer(header, np.uint8)) + _checksum(values)) % 2**64
    with atomic_write(path, durable=False) as file:  # the checksum finds what a power cut spoils
        file.write(total.to_bytes(8, "little") + header)
        file.write(values.data)


def _map_entry(path: Path, verify: bool) -> np.ndarray:
    import torch

    size = path.stat().st_size
    # Python's and NumPy's maps each hold a file open, and a process may be allowed as few as 256.
    raw = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy()
    if size < _HEADER_BYTES or (verify and int.from_bytes(raw[:8].tobytes(), "little") != _checksum(raw[8:])):
        raise ValueError(f"{path} is damaged")
    dtype, shape = json.loads(raw[8:_HEADER_BYTES].tobytes())
    raw.flags.writeable = False
    return raw[_HEADER_BYTES:].view(dtype).reshape(shape)


def _checksum(data: np.ndarray) -> int:
    """The sum of the 64-bit words: enough against accidents, and as fast as memory."""
    whole = data.size - data.size % 8
    return (int(data[:whole].view("<u8").sum()) + int(data[whole:].sum())) % 2**64


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES


def _remove(path: Path) -> int:
    """The bytes freed. None are if the file is gone already, or Windows holds it because it is mapped."""
    try:
        size = path.stat().st_size
        path.unlink()
    except OSError:
        return 0
    return _on_disk(size)

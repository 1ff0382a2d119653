"""Arrays that are costly to make, kept on disk and memory-mapped, so that workers, ranks and later runs share them.

The cache only saves time. Whatever goes wrong with it, the array is computed again and the result is the same.
"""

import functools
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from kairkit.core.cache_store import Store
from kairkit.core.disks import disk_kind, local_scratch
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, patiently, user_path

DEFAULT_BUDGET_GB = 40

_LEAST_SCRATCH_BYTES = 10 * 10**9

logger = logging.getLogger("train")
_seconds_without_room = 0.0


def cached_array(key: str, compute: Callable[[], np.ndarray], *, min_bytes: int = 0) -> np.ndarray:
    """The read-only result of `compute`, which is called only if the cache has nothing under `key`.

    Args:
        key: Everything that the result depends on. `file_key` covers a file.
        compute: Makes the array.
        min_bytes: Smaller results are not worth a file.
    """
    global _seconds_without_room
    budget = cache_budget()
    store = _store(os.environ.get("KAIRKIT_CACHE")) if budget else None
    if store and (found := store.get(key)) is not None:
        return found
    began = time.perf_counter()
    array = np.asarray(compute(), order="C").view()
    array.flags.writeable = False
    if array.nbytes >= min_bytes and not (store and store.put(key, array, budget)):
        _seconds_without_room += time.perf_counter() - began
    return array


def seconds_without_room() -> float:
    """What this process has spent on arrays that the cache did not take."""
    return _seconds_without_room


def file_key(path: StrPath) -> str:
    """A key that changes whenever the file does. Raises OSError if there is no such file."""
    status = patiently(os.stat, path)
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


def announce_cache() -> None:
    """Once for a run, as the cache is the one thing that it writes outside its folder."""
    if budget := cache_budget():
        store = _store(os.environ.get("KAIRKIT_CACHE"))
        logger.info(f"The cache is in {store.folder}, and may grow to {budget / 1e9:g} GB.")
        if store.on_network:
            logger.warning(
                "The cache is on a network disk. Loading is slower there, and the cache may count towards the same "
                "quota as checkpoints. Set KAIRKIT_CACHE to a folder on a local disk, or lower KAIRKIT_CACHE_GB."
            )


def cache_budget() -> int:
    """In bytes."""
    text = os.environ.get("KAIRKIT_CACHE_GB") or DEFAULT_BUDGET_GB
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    raise InputError(
        f'KAIRKIT_CACHE_GB is "{text}". It should be a number of gigabytes, such as 20, or 0 for no cache.'
    )


@functools.cache
def _store(root: str | None) -> Store:
    if root:
        return Store(user_path(root).absolute())
    import platformdirs

    usual = Path(platformdirs.user_cache_dir("kairkit", appauthor=False)).absolute()
    nearer = local_scratch("kairkit", _LEAST_SCRATCH_BYTES) if disk_kind(usual) == "network" else None
    return Store(nearer, private=True) if nearer else Store(usual)

"""Locks on files, which die with their process."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path

from kairkit.core.files import patiently


def has_locks(lock_file: Path) -> bool:
    """Lustre and NFS may be mounted without. filelock would then fail, or leave a lock that outlives a kill."""
    if sys.platform == "win32":
        return True
    import fcntl

    with patiently(open, lock_file, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)
    return True


def locked(lock_file: Path, timeout: float) -> AbstractContextManager[object]:
    """Only where `has_locks`. Raises TimeoutError if another process keeps the lock for so many seconds."""
    return patiently(_acquire, lock_file, timeout)


def _acquire(lock_file: Path, timeout: float) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(lock_file).acquire(timeout=timeout, poll_interval=0.002)

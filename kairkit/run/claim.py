"""One writer for a run folder: also if it is removed under a living job, or its file system has no locks."""

import os
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import filelock

from kairkit.core.errors import InputError, RunError
from kairkit.core.files import atomic_write

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 6.0  # without locks, a job that gives no sign for so long counts as dead


class Claim:
    """`.lock` keeps a second job out. `.owner` names the job that came last, so that an earlier one stops."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._mark = folder, folder / ".owner"
        self._name = uuid.uuid4().hex.encode()
        self._descriptor: int | None = None

    def __enter__(self) -> "Claim":
        with ExitStack() as stack:
            if has_locks := _has_locks(self.folder / ".lock"):
                try:
                    stack.enter_context(filelock.FileLock(self.folder / ".lock").acquire(timeout=1))
                except filelock.Timeout:
                    raise self._in_use() from None
            elif self._owner_lives():
                raise self._in_use()
            self._write_mark()
            stack.callback(self._remove_mark)
            if os.name == "posix":  # while it is open, no other folder can get its number
                self._descriptor = os.open(self.folder, os.O_RDONLY)
                stack.callback(os.close, self._descriptor)
            if not has_locks:
                ended = threading.Event()
                threading.Thread(target=self._beat, args=(ended,), daemon=True).start()
                stack.callback(ended.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def holds(self) -> bool:
        if mark := self._read_mark():
            return mark.startswith(self._name)
        with suppress(OSError):  # someone has tidied the hidden files, or else the folder is another
            return self._descriptor is None or os.path.samestat(os.fstat(self._descriptor), os.stat(self.folder))
        return False

    def require(self) -> None:
        if not self.holds():
            raise RunError(
                f"{self.folder} was removed, moved or taken over by another job while this one ran. This one stops, "
                "and writes nothing more there."
            )

    def _in_use(self) -> InputError:
        return InputError(f"{self.folder} is in use by another run. Stop that one, or change `task`.")

    def _read_mark(self) -> bytes:
        with suppress(OSError):
            return self._mark.read_bytes()
        return b""

    def _write_mark(self) -> None:
        with atomic_write(self._mark, durable=False) as file:
            file.write(self._name)

    def _remove_mark(self) -> None:
        if self._read_mark().startswith(self._name):
            with suppress(OSError):
                self._mark.unlink()

    def _owner_lives(self) -> bool:
        """By its beats, since neither clocks nor process numbers mean the same on two nodes."""
        first, deadline = self._read_mark(), time.monotonic() + _SILENCE_SECONDS
        while first and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 2)
            if (now := self._read_mark()) != first:
                return bool(now)
        return False

    def _beat(self, ended: threading.Event) -> None:
        """Through the open file, so that a successor's mark is never overwritten."""
        with suppress(OSError), open(self._mark, "r+b", buffering=0) as file:
            for beat in count() if file.read(len(self._name)) == self._name else ():
                file.seek(len(self._name))
                file.write(b" %d" % beat)
                os.fsync(file.fileno())
                if ended.wait(_BEAT_SECONDS):
                    return


def _has_locks(path: Path) -> bool:
    """Lustre and NFS may be mounted without. filelock would then fail, or leave a lock that outlives a kill."""
    if sys.platform == "win32":
        return True
    import fcntl

    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)
    return True

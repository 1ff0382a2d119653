"""One writer for a run folder: also if it is removed under a living job, or its disk's locks are not to be trusted."""

import logging
import os
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from kairkit.core.disks import disk_kind
from kairkit.core.errors import InputError, RunError
from kairkit.core.files import atomic_write, discard, patiently
from kairkit.core.locks import has_locks, locked

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 6.0  # where locks cannot tell, a job that gives no sign for so long counts as dead

logger = logging.getLogger("train")


class Claim:
    """`.lock` keeps a second job out. `.owner` names the job that came last, so that an earlier one stops."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._mark = folder, folder / ".owner"
        self._name = uuid.uuid4().hex.encode()
        self._descriptor: int | None = None

    def __enter__(self) -> "Claim":
        with ExitStack() as stack:
            lock_file = self.folder / ".lock"
            if locks := has_locks(lock_file):
                try:
                    stack.enter_context(locked(lock_file, timeout=1))
                except TimeoutError:
                    raise self._in_use() from None
            else:
                logger.warning(
                    f"{self.folder} is on a file system without locks. Signs of life keep a second run out instead, "
                    f"so a start after a kill first waits {_SILENCE_SECONDS:g} s."
                )
            # A network disk may grant each node its own locks, as with NFS's `nolock` or Lustre's `localflock`.
            needs_beats = not locks or disk_kind(self.folder) == "network"
            if needs_beats and self._owner_lives():
                raise self._in_use()
            self._write_mark()
            stack.callback(self._remove_mark)
            if os.name == "posix":  # while it is open, no other folder can get its number
                self._descriptor = patiently(os.open, self.folder, os.O_RDONLY)
                stack.callback(os.close, self._descriptor)
            if needs_beats:
                ended = threading.Event()
                heart = threading.Thread(target=self._beat, args=(ended,), daemon=True)
                heart.start()
                stack.callback(heart.join)  # Windows would not delete the mark while it is open
                stack.callback(ended.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def holds(self) -> bool:
        if mark := self._read_mark():
            return mark.startswith(self._name)
        with suppress(OSError):  # someone has tidied the hidden files, or else the folder is another
            now = patiently(os.stat, self.folder)
            return self._descriptor is None or os.path.samestat(os.fstat(self._descriptor), now)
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
            return patiently(Path.read_bytes, self._mark)
        return b""

    def _write_mark(self) -> None:
        with atomic_write(self._mark, durable=False) as file:
            file.write(self._name)

    def _remove_mark(self) -> None:
        if self._read_mark().startswith(self._name):
            discard(self._mark)

    def _owner_lives(self) -> bool:
        """By its beats, since neither clocks nor process numbers mean the same on two nodes."""
        first, deadline = self._read_mark(), time.monotonic() + _SILENCE_SECONDS
        while first and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 2)
            if (now := self._read_mark()) != first:
                return bool(now)
        return False

    def _beat(self, ended: threading.Event) -> None:
        """Read and written through one open file, so that a successor's mark is never overwritten."""
        for beat in count():
            with suppress(OSError), open(self._mark, "r+b", buffering=0) as file:  # a failure costs only this beat
                if file.read(len(self._name)) == self._name:
                    file.seek(len(self._name))
                    file.write(b" %d" % beat)
                    os.fsync(file.fileno())
            if ended.wait(_BEAT_SECONDS):
                return

"""One array of the cache as a file: a checksum of 8 bytes, dtype and shape as JSON, and the values."""

import functools
import json
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from kairkit.core.files import atomic_write

HEADER_BYTES = 256
_ON_WINDOWS = sys.platform == "win32"


def write_entry(path: Path, array: np.ndarray) -> None:
    values = array.reshape(-1).view(np.uint8)
    header = json.dumps([array.dtype.str, array.shape]).encode().ljust(HEADER_BYTES - 8)
    total = (_checksum(np.frombuffer(header, np.uint8)) + _checksum(values)) % 2**64
    with atomic_write(path, durable=False) as file:  # the checksum finds what a power cut spoils
        file.write(total.to_bytes(8, "little") + header)
        file.write(values.data)


def read_entry(path: Path) -> np.ndarray:
    """A copy in memory, which outlives whatever becomes of the file."""
    return _unpack(np.frombuffer(path.read_bytes(), np.uint8), verify=True)


def map_entry(path: Path, verify: bool) -> np.ndarray:
    if _ON_WINDOWS:  # torch maps for copy-on-write, which counts in full against RAM plus page file there
        with open(path, "rb") as file:
            return _unpack(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8), verify)
    import torch

    # On POSIX, Python's and NumPy's maps each hold a file open, and a process may be allowed as few as 256.
    raw = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8).numpy()
    return _unpack(raw, verify)


def maps_count_as_memory() -> bool:
    """As under `ulimit -v`, many batch systems, and Linux without overcommit, though a map takes no memory."""
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return _never_overcommits() or any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


@functools.cache
def _never_overcommits() -> bool:
    with suppress(OSError):
        return Path("/proc/sys/vm/overcommit_memory").read_bytes().strip() == b"2"
    return False


def _unpack(raw: np.ndarray, verify: bool) -> np.ndarray:
    if raw.size < HEADER_BYTES or (verify and int.from_bytes(raw[:8].tobytes(), "little") != _checksum(raw[8:])):
        raise ValueError("The entry is damaged.")
    dtype, shape = json.loads(raw[8:HEADER_BYTES].tobytes())
    raw.flags.writeable = False
    return raw[HEADER_BYTES:].view(dtype).reshape(shape)


def _checksum(data: np.ndarray) -> int:
    """The sum of the 64-bit words: enough against accidents, and as fast as memory."""
    whole = data.size - data.size % 8
    return (int(data[:whole].view("<u8").sum()) + int(data[whole:].sum())) % 2**64

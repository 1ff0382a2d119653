"""Randomness as a pure function of the run's seed and a position in the run."""

import hashlib
import random
import struct

import numpy as np
import torch

from kairkit.core.backends import backend_of


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on `key` alone, such as `(seed, "epoch", 3)`."""
    return int.from_bytes(_digest(key)[:8], "little") >> 1


def seed_generators(*key: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and those of the GPUs if `device` is one."""
    # NumPy and torch both run MT19937, so one seed for both would correlate their draws.
    for_python, for_numpy, for_torch = struct.unpack("<QIQ", _digest(key))
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed visits every backend and is far slower
    if device is not None:
        backend_of(device).seed(for_torch)


def _digest(key: tuple[int | str, ...]) -> bytes:
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=20).digest()

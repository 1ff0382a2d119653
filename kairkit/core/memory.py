"""Sparing a CPU the page faults of fresh activations. Results do not change. Imports no torch."""

import ctypes
import os
import platform


def use_huge_pages() -> None:
    """Have torch ask Linux for 2 MB pages for large tensors. It reads this setting when it makes its first tensor."""
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault the same activations in again.

    For training only: images of many sizes would leave a heap of several times their need.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)

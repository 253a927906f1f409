"""Keeps glibc from handing a request's buffers back to the system, only to fault them in again for the next.

These are the limits that glibc itself arrives at once it has freed one block of 32 MiB.
"""

import ctypes
import platform

import numpy as np

from tilemul_workers._machine.cores import usable_memory_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED_BYTES = 32 << 20


def reuse_freed_memory() -> None:
    """Sets glibc to keep freed buffers. Only for a process of our own."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # or each thread would keep that much, where `trim` cannot reach it


def hint_at_reuse() -> None:
    """Makes glibc keep freed buffers, without changing its settings, by freeing one large untouched block."""
    np.empty(_LARGEST_REUSED_BYTES // 2, np.uint8)


def can_allocate(*sizes: int) -> bool:
    """True if each of these blocks fits in memory, and the system would grant them all. None is touched."""
    try:
        blocks = [np.empty(nbytes, np.uint8) for nbytes in sizes]
    except MemoryError:
        return False
    return max(map(len, blocks)) <= usable_memory_bytes()


def trim() -> None:
    """Returns freed memory to the system, once a burst of work is over."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

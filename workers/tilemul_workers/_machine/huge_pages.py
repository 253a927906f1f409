"""Reads the object store through 2 MiB pages, which stream faster than 4 KiB ones and fill far faster.

Linux gives shared memory such pages when a process asks with MADV_COLLAPSE (since 6.1), but only through a
mapping that is aligned to them, and Ray's is not. So each process maps the store a second time, aligned and
read-only. Wherever a step is refused, the store is simply read as Ray mapped it.
"""

import ctypes
import errno
import math
import mmap
import sys
import weakref
from pathlib import Path

import numpy as np

from tilemul._contract.dtypes import Array

_PAGE_BYTES = 2 << 20
_PROT_NONE, _MREMAP_TO_ADDRESS, _MADV_POPULATE_READ, _MADV_COLLAPSE = 0, 3, 22, 25
_LIBC = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int) -> int:
    """Calls a function of the C library with arguments of at most a pointer's size. -1 is a failure."""
    function = getattr(_LIBC, name)
    function.restype = ctypes.c_ssize_t if name in ("mmap", "mremap") else ctypes.c_int
    return int(function(*map(ctypes.c_ssize_t, arguments)))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class _Store:
    """One mapping of a whole file in shared memory, and its aligned twin."""

    def __init__(self, start: int, nbytes: int) -> None:
        self.start, self.nbytes, self.twin = start, nbytes, -1
        self._asked = bytearray(nbytes // _PAGE_BYTES)
        flags, reserved_bytes = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, nbytes + _PAGE_BYTES
        if (reserved := _call("mmap", 0, reserved_bytes, _PROT_NONE, flags, -1, 0)) != -1:
            weakref.finalize(self, _call, "munmap", reserved, reserved_bytes).atexit = False
            # With an old size of 0, mremap maps the same pages again.
            self.twin = _call(
                "mremap", start, 0, nbytes, _MREMAP_TO_ADDRESS, reserved + -reserved % _PAGE_BYTES
            )
        if self.twin != -1:
            _call("mprotect", self.twin, nbytes, mmap.PROT_READ)

    def enlarge(self, offset: int, nbytes: int) -> None:
        """Asks for a huge page, once, for each page in this range. That copies what the page holds."""
        for page in range(
            offset // _PAGE_BYTES, min(math.ceil((offset + nbytes) / _PAGE_BYTES), len(self._asked))
        ):
            if not self._asked[page]:
                self._asked[page], at = True, self.twin + page * _PAGE_BYTES
                _call("madvise", at, mmap.PAGESIZE, _MADV_POPULATE_READ)  # a wholly empty page is refused
                _call("madvise", at, _PAGE_BYTES, _MADV_COLLAPSE)


class _View:
    """An array interface to the aligned mapping. It keeps that mapping and the stored object alive."""

    def __init__(self, array: Array, store: _Store) -> None:
        self._owners = array, store
        address = _address(array) - store.start + store.twin
        self.__array_interface__ = array.__array_interface__ | {"data": (address, True)}


class HugePages:
    """Gives views of one object store through huge pages. The store must stay mapped while this lives."""

    def __init__(self) -> None:
        self._store: _Store | None = None
        self._used_bytes = 0  # the store fills from its start

    def view(self, shard: Array) -> Array:
        """A view of the shard through huge pages if possible, and otherwise the shard. Never a copy."""
        if shard.dtype != np.uint8 or shard.ndim != 1 or not shard.flags.c_contiguous:
            return shard
        store = self._store = self._store or _store_around(_address(shard))
        if store is None or store.twin == -1:
            return shard
        offset = _address(shard) - store.start
        if not 0 <= offset <= store.nbytes - shard.nbytes:
            return shard
        self._used_bytes = max(self._used_bytes, offset + shard.nbytes)
        if shard.nbytes < _PAGE_BYTES:
            return shard
        store.enlarge(offset, shard.nbytes)
        return np.asarray(_View(shard, store))

    def expect(self, nbytes: int) -> bool:
        """Takes and enlarges the pages where the next object is likely to lie, before anything is in them.

        False if shared memory has no room for them.
        """
        store, offset = self._store, self._used_bytes - self._used_bytes % mmap.PAGESIZE
        if store is None or store.twin == -1 or not _PAGE_BYTES <= nbytes <= store.nbytes - offset:
            return True
        store.enlarge(offset, nbytes)
        # Else Ray's copy faults each 4 KiB. EFAULT stands for the SIGBUS that the copy would get.
        failed = _call("madvise", store.start + offset, nbytes, _MADV_POPULATE_READ)
        return not failed or ctypes.get_errno() != errno.EFAULT


def _store_around(address: int) -> _Store | None:
    """The shared-memory mapping that holds this address, or None. A store on disk has no huge pages."""
    if sys.platform != "linux":
        return None
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if b" /dev/shm/" in line:
            extent, _, offset, *_ = line.split()
            start, stop = (int(edge, 16) for edge in extent.split(b"-"))
            if start <= address < stop and not int(offset, 16):
                return _Store(start, stop - start)
    return None

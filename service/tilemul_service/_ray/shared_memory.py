"""Checks that /dev/shm has room before a process writes to the object store.

The store is a sparse file there, whose pages are taken when first written. If other programs have filled
/dev/shm meanwhile, that write kills the writer with SIGBUS. Ray looks only once, at its start.
"""

import ctypes
import functools
import mmap
import shutil
from pathlib import Path

import numpy as np

_FOLDER = "/dev/shm"
_MARGIN_BYTES = 16 << 20  # for the allocator's own notes, and for what others write at the same moment


class SharedMemoryFullError(Exception):
    """/dev/shm cannot back an object of the store. The text is one line for the operator."""

    @classmethod
    def of(cls, nbytes: int) -> "SharedMemoryFullError":
        free_bytes = shutil.disk_usage(_FOLDER).free
        return cls(
            f"{_FOLDER} is full: {free_bytes >> 20} MiB are free, too little for the object store to take "
            f"{-(-nbytes >> 20)} MiB more; make room there, or give each server less --object-store-bytes"
        )


def require_room(nbytes: int) -> None:
    """Raises unless an object of this size can be written, wherever in the store it is placed."""
    if (store := _store_mapping()) is None:
        return
    free_bytes = shutil.disk_usage(_FOLDER).free
    if free_bytes < nbytes + _MARGIN_BYTES and free_bytes < _unbacked_bytes(store):
        raise SharedMemoryFullError.of(nbytes)


@functools.cache
def _store_mapping() -> range | None:
    """The store's addresses, which Ray maps when a process connects. None if it lies elsewhere."""
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        if f" {_FOLDER}/plasma".encode() in line and b" rw-s " in line:
            return range(*(int(edge, 16) for edge in line.split()[0].split(b"-")))
    return None


def _unbacked_bytes(store: range) -> int:
    """Counts the store's bytes that have no pages yet."""
    is_resident = np.zeros(len(store) // mmap.PAGESIZE, np.uint8)
    ctypes.CDLL(None).mincore(ctypes.c_void_p(store.start), ctypes.c_size_t(len(store)), is_resident.ctypes)
    return len(store) - int(np.count_nonzero(is_resident & 1)) * mmap.PAGESIZE

"""Maps stored files so that damage to one, while it is being read, is an error for just its readers.

Pages that a file has lost read as zeros (see `_c/common/guard.c`). So whoever has read from a mapping checks
it afterwards, before the outcome is served or kept.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NoReturn, Self

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.raw import chunks
from tilemul_workers._engine.native import ffi, lib

_TRUST_SECONDS = 0.05  # a cut shows at once. A write in place shows in a `stat`, which is made this often
_SCANNED_BYTES = 1 << 16
_KEPT_BYTES = 64 << 10  # so small a file is not worth a call to the system


class SharedMapping(mmap.mmap):
    """A mapping whose pages are a file's, so a process may give them back at any time."""


def release_pages(array: Array) -> None:
    """Takes the file that an array lies in, if any, out of the process's memory until it is read again."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, SharedMapping) and len(owner) > _KEPT_BYTES:
        with contextlib.suppress(OSError):  # the process has locked its pages
            owner.madvise(mmap.MADV_DONTNEED)


def passing_chunks(array: Array) -> Iterator[memoryview]:
    """Yields an array's bytes, and leaves no more than a chunk of its file in the process's memory."""
    for chunk in chunks(array):
        yield chunk
        release_pages(array)


class FileMapping(SharedMapping):
    """A whole file, read-only. It stays valid when the file is removed or replaced."""

    # The last byte that is not zero, and its place. If a cut has spared that, it has changed no value.
    last_at: int
    last: int
    trusted_until: float
    _path: str
    _status: os.stat_result
    _fail: Callable[[], NoReturn]
    _guard: Any

    @classmethod
    def of(cls, file: IO[bytes], fail: Callable[[], NoReturn]) -> Self:
        """Maps an open file. `fail` is called, and raises, whenever a check finds it changed."""
        self = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._path, self._status, self._fail = file.name, os.fstat(file.fileno()), fail
        if lib:
            with ffi.from_buffer(self) as start:
                self._guard = ffi.gc(lib.tm_guard_begin(start, len(self)), lib.tm_guard_end)
        self.last_at, self.last, self.trusted_until = 0, -1, time.monotonic() + _TRUST_SECONDS
        for stop in range(len(self), 0, -_SCANNED_BYTES):
            if piece := self[(first := max(0, stop - _SCANNED_BYTES)) : stop].rstrip(b"\0"):
                self.last_at, self.last = first + len(piece) - 1, piece[-1]
                break
        return self

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            now, then = os.stat(self._path), self._status
            if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (
                then.st_size,
                then.st_mtime_ns,
            ):
                self.last = -1
        if self[self.last_at] != self.last:
            self._fail()
        self.trusted_until = time.monotonic() + _TRUST_SECONDS


def check_mappings(mappings: Iterable[FileMapping]) -> None:
    """Raises `DamagedDataError` unless what was read from these files so far can be trusted."""
    for mapping in mappings:
        if mapping[mapping.last_at] != mapping.last or time.monotonic() > mapping.trusted_until:
            mapping.check()


@contextlib.contextmanager
def checked_after(mappings: Sequence[FileMapping]) -> Iterator[None]:
    """Checks the files after the block. Their damage takes the place of any error that it caused there."""
    try:
        yield
    finally:
        check_mappings(mappings)

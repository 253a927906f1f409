"""Writes files so that none is ever half there, and counts them against the quota.

A file starts as a `Draft` in the scratch folder, with its blocks reserved, and gets its real name only when
it is whole and on the disk. Reserving matters most for mapped files: there a full disk would be a SIGBUS.
"""

import contextlib
import errno
import math
import mmap
import os
import secrets
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import StorageFullError
from tilemul._contract.files import sync, sync_descriptor
from tilemul._contract.raw import Body, Buffer, Shape
from tilemul._contract.wire import tensors
from tilemul_workers._machine.task_thread import TaskThread
from tilemul_workers._operands.mapping import SharedMapping
from tilemul_workers._store.space import Space
from tilemul_workers._store.spare import SpareRoom
from tilemul_workers._store.witness import Witness

_ADVICE = "delete matrices, rows or results, or make more room"
_HEADROOM_BYTES = 256 << 20  # at most; left free so that the database can still grow
_BLOCK_BYTES = 64 << 10  # at most; a file takes whole blocks


@contextlib.contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageFullError(f"the disk is full ({error.strerror}); {_ADVICE}") from None


class Disk(Space):
    """Counts the bytes that the data folder's files and drafts take, and refuses what would not fit."""

    def __init__(self, root: Path, files: Iterable[Path], quota_bytes: int | None, witness: Witness) -> None:
        super().__init__()
        self.root, self.scratch, self._witness = root, root / "scratch", witness
        # What each was counted as. Its size now is no guide: another program may have cut or removed it.
        self._file_bytes = {path: path.stat().st_size for path in files}
        self.used_bytes = sum(self._file_bytes.values())
        self.prunable_bytes: Callable[[], int] = lambda: 0  # the catalogue, which knows, replaces this
        self._quota_bytes = quota_bytes
        self._loans: dict[Callable[[], None], int] = {}  # bytes, by the call that gives them up
        self._spare = SpareRoom(self.scratch)
        self.janitor = TaskThread("tilemul-janitor")  # freeing a large file takes too long for a request

    def keep_free(self, owner: int, nbytes: int) -> None:
        with self._lock:
            self._spare.want(owner, nbytes)

    def settle(self) -> None:
        self.janitor.call(lambda: None)

    def check_room(self, nbytes: int, *, overdraw: bool = False) -> None:
        """Raises unless these bytes fit. `overdraw` passes the quota, and may take the disk's last block."""
        try:
            self._check_room_now(nbytes, overdraw)
        except StorageFullError:
            self.settle()
            self._recall_loans(nbytes, overdraw)
            self._check_room_now(nbytes, overdraw)

    def _recall_loans(self, nbytes: int, overdraw: bool) -> None:
        """Takes back lent bytes until so many fit, unless all of them would be too few."""
        for give_up in list(self._loans):
            if self._has_room(nbytes, overdraw) or not self._has_room(nbytes - self._lent_bytes(), overdraw):
                return
            give_up()

    def _lent_bytes(self) -> int:
        with self._lock:
            return sum(self._loans.values())

    def _has_room(self, nbytes: int, overdraw: bool) -> bool:
        try:
            self._check_room_now(nbytes, overdraw)
        except StorageFullError:
            return False
        return True

    def _check_room_now(self, nbytes: int, overdraw: bool) -> None:
        if self._quota_bytes is not None and not overdraw and self.used_bytes + nbytes > self._quota_bytes:
            raise StorageFullError(
                f"this needs {nbytes:,} bytes of disk, and {self.used_bytes:,} of the quota of "
                f"{self._quota_bytes:,} are in use; {self._advice()}"
            )
        usage = shutil.disk_usage(self.scratch)
        headroom = 0 if overdraw else max(min(_HEADROOM_BYTES, usage.total // 16), self._spare.wanted_bytes)
        room = max(0, usage.free + self._spare.held_bytes - headroom)
        if nbytes > room:
            raise StorageFullError(
                f"the disk is full: this needs {nbytes:,} bytes, and {room:,} are free; " + self._advice()
            )

    def _advice(self) -> str:
        if nbytes := self.prunable_bytes():
            return (
                f"`tilemul prune` would free {nbytes:,} bytes that names have moved away from; or {_ADVICE}"
            )
        return _ADVICE

    def take(self, nbytes: int, *, overdraw: bool = False) -> None:
        self.check_room(nbytes, overdraw=overdraw)
        self._take_now(nbytes, overdraw)

    def lend(self, nbytes: int, give_up: Callable[[], None]) -> None:
        """Sets the size of a file that can be done without. `give_up` removes it, and calls `end_loan`."""
        with self._lock:
            self._take_now(nbytes - self._loans.get(give_up, 0), overdraw=False)
            self._loans[give_up] = nbytes

    def end_loan(self, give_up: Callable[[], None]) -> None:
        with self._lock:
            self.give_back(self._loans.pop(give_up, 0))

    def _take_now(self, nbytes: int, overdraw: bool) -> None:
        with self._lock:
            self._check_room_now(nbytes, overdraw)
            if overdraw:
                self._spare.give_up(nbytes + _BLOCK_BYTES)
            elif not self._spare.fill():
                raise StorageFullError(f"the file system's quota is full; {self._advice()}")
            self.used_bytes += nbytes

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.give_back(self._file_bytes.pop(path, 0))
        with self._lock:
            self._spare.fill()
        self._witness.removed(f"{path.parent.name}/{path.name}")

    def bytes_of(self, path: Path) -> int:
        return self._file_bytes.get(path, 0)

    def rename(self, draft: Path, path: Path, taken_bytes: int) -> None:
        """Moves a draft and its bytes to a file, in place of any earlier file of that name."""
        self._witness.expect_unlisted([f"{path.parent.name}/{path.name}"])
        draft.replace(path)
        self.give_back(self.bytes_of(path))
        self._file_bytes[path] = taken_bytes

    def draft(self, nbytes: int, start: Iterable[Buffer] = (), *, overdraw: bool = False) -> "Draft":
        """A file of this size, with its first bytes written. One that replaces a larger may `overdraw`."""
        draft = Draft(self, overdraw=overdraw)
        try:
            draft.reserve(nbytes)
            draft.append(start)
        except BaseException:
            draft.discard()
            raise
        return draft

    def draft_of(self, body: Body, *, overdraw: bool = False) -> "Draft":
        return self.draft(body.nbytes, body, overdraw=overdraw)

    def draft_arrays(
        self, layout: Mapping[str, tuple[Shape, DType]], *, overdraw: bool = False
    ) -> tuple["Draft", dict[str, Array]]:
        """Lays out a safetensors file, and returns it with mapped arrays that fill it in."""
        header, offsets = tensors.header(layout)
        nbytes = len(header) + sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        draft = self.draft(nbytes, [header], overdraw=overdraw)
        return draft, {
            name: np.frombuffer(draft.mapping(), dtype, math.prod(shape), offsets[name]).reshape(shape)
            for name, (shape, dtype) in layout.items()
        }

    def restart_in_child(self) -> None:
        super().restart_in_child()
        self.janitor.abandon()
        self._spare.abandon()

    def close(self) -> None:
        self.janitor.close()
        self._spare.abandon()


class Draft(contextlib.AbstractContextManager["Draft"]):
    """A file in the making. Leaving its `with` block discards it, unless it was published."""

    def __init__(self, disk: Disk, *, overdraw: bool = False) -> None:
        self._disk, self._overdraw = disk, overdraw
        self.path = disk.scratch / secrets.token_hex(12)
        self._reserved_bytes = 0
        self._written_bytes = 0
        self._mapping: mmap.mmap | None = None
        with full_disk_explained():
            self._file = self.path.open("x+b")

    def reserve(self, total_bytes: int) -> None:
        start, more = self._reserved_bytes, total_bytes - self._reserved_bytes
        if more <= 0:
            return
        self._disk.take(more, overdraw=self._overdraw)
        self._reserved_bytes = total_bytes
        with full_disk_explained():
            if sys.platform == "darwin":
                self._file.truncate(total_bytes)
            else:
                os.posix_fallocate(self._file.fileno(), start, more)

    def append(self, chunks: Iterable[Buffer]) -> None:
        with full_disk_explained():
            for chunk in chunks:
                self._written_bytes += len(chunk)
                self.reserve(self._written_bytes)
                self._file.write(chunk)
            self._file.flush()

    def mapping(self) -> mmap.mmap:
        """The whole file, writable. It stays valid when the draft is published or discarded."""
        if self._mapping is None:
            self._mapping = SharedMapping(self._file.fileno(), self._reserved_bytes)
        return self._mapping

    def detach(self) -> mmap.mmap:
        """Hands the mapping over. Its bytes count for as long as it lives, even once the draft is gone."""
        mapping = self.mapping()
        weakref.finalize(mapping, self._disk.give_back, self._reserved_bytes)
        self._reserved_bytes = 0
        return mapping

    def flush(self) -> None:
        """Syncs the file. This slow half of publishing may be done first, outside any lock."""
        with full_disk_explained():
            if self._mapping is not None:
                self._mapping.flush()
            sync_descriptor(self._file.fileno())

    def publish(self, path: Path) -> None:
        """Gives the file its name, atomically and durably."""
        self.flush()
        with full_disk_explained():
            self._disk.rename(self.path, path, self._reserved_bytes)
            self._reserved_bytes = 0
            sync(path.parent)

    def discard(self) -> None:
        self._mapping = None
        with contextlib.suppress(OSError):  # closing writes out what a full disk refused before
            self._file.close()
        self._disk.give_back(self._reserved_bytes)
        self._reserved_bytes = 0
        self.path.unlink(missing_ok=True)

    def discard_soon(self) -> None:
        self._disk.janitor.submit(self.discard)

    def __exit__(self, *_: object) -> None:
        self.discard()

"""A file of records that a job appends as it goes, to be spared that work after a restart.

Losing a record only costs time. So nothing is synced, reading ends at the first record that fails its
checksum, a full disk ends the recording, and the file is removed if anything else needs its room.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from tilemul._contract.errors import Error
from tilemul._contract.raw import Body
from tilemul_workers._machine.locks import Lock
from tilemul_workers._store.disk import Disk

_LENGTH_BYTES, _DIGEST_BYTES = 8, 32


class Journal:
    """Each record has its length before it, and its BLAKE3 digest after it."""

    def __init__(self, path: Path, disk: Disk) -> None:
        self._path, self._disk, self._lock = path, disk, Lock()
        self._nbytes = 0  # of the sound records, after which the next is written
        self._is_closed = False
        with contextlib.suppress(FileNotFoundError):
            try:
                disk.lend(path.stat().st_size, self.remove)
            except Error:
                path.unlink()

    def records(self) -> Iterator[bytes]:
        """Those of earlier attempts. New ones are appended after the last that was taken."""
        self._nbytes = 0
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while (length := int.from_bytes(file.read(_LENGTH_BYTES), "little")) < size:
                if blake3(record := file.read(length)).digest() != file.read(_DIGEST_BYTES):
                    return
                self._nbytes = file.tell()
                yield record

    def append(self, record: Body) -> None:
        nbytes, digest = _LENGTH_BYTES + record.nbytes + _DIGEST_BYTES, blake3()
        with self._lock:
            if self._is_closed:
                return
            try:
                self._disk.lend(self._nbytes + nbytes, self.remove)
                with self._path.open("ab") as file:
                    file.truncate(self._nbytes)
                    file.write(record.nbytes.to_bytes(_LENGTH_BYTES, "little"))
                    for part in record:
                        file.write(part)
                        digest.update(bytes(part))
                    file.write(digest.digest())
                self._nbytes += nbytes
            except (OSError, Error):
                self._is_closed = True

    def remove(self) -> None:
        with self._lock:
            self._path.unlink(missing_ok=True)
            self._disk.end_loan(self.remove)
            self._is_closed = True

"""Holds the room in which a segment can be written again without its dead rows, however the disk fills up.

The blocks belong to a file without a name. So no backup copies them, and they go when the process does.
"""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

_LEFT_FREE_BYTES = 2 << 20


class SpareRoom:
    """As much room as the most that any owner wants. Its caller takes turns."""

    def __init__(self, scratch: Path) -> None:
        self.wanted_bytes = self.held_bytes = 0
        self._scratch, self._by_owner = scratch, dict[int, int]()
        self._file: IO[bytes] | None = None

    def want(self, owner: int, nbytes: int) -> None:
        self._by_owner = {key: each for key, each in (self._by_owner | {owner: nbytes}).items() if each}
        self.wanted_bytes = max(self._by_owner.values(), default=0)
        self.give_up(self.held_bytes - self.wanted_bytes)
        self.fill()

    def fill(self) -> bool:
        """Takes what it lacks, if that is free. False if the file system refuses, as under its quota."""
        more = self.wanted_bytes - self.held_bytes
        if (
            more <= 0
            or sys.platform == "darwin"
            or shutil.disk_usage(self._scratch).free < more + _LEFT_FREE_BYTES
        ):
            return True
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), self.held_bytes, more)
        except OSError as error:
            self._cut()  # it may have taken a part
            return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        self.held_bytes = self.wanted_bytes
        return True

    def give_up(self, nbytes: int) -> None:
        if nbytes > 0 and self.held_bytes:
            self.held_bytes = max(0, self.held_bytes - nbytes)
            self._cut()

    def _cut(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.truncate(self.held_bytes)

    def abandon(self) -> None:
        """Closes the file. A forked child may do so too: its parent then keeps the blocks."""
        if self._file:
            self._file.close()
        self._file, self.wanted_bytes, self.held_bytes = None, 0, 0

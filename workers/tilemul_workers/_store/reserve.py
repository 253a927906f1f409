"""Even a delete must be written down. So a file holds some blocks back, and gives them up on a full disk."""

import contextlib
import os
import shutil
from pathlib import Path

NAME = "tilemul.reserve"
_UNIT_BYTES = 1 << 20
_ROWS_A_UNIT = 2_000_000  # of collections; to mark any of them dead takes under half a unit
_STEP_BYTES = 128 << 10


class Reserve:
    """The reserve file of one folder. Its caller takes turns."""

    def __init__(self, root: Path) -> None:
        self._path = root / NAME
        self._nbytes = self._path.stat().st_size if self._path.exists() else 0

    def fill(self, rows: int) -> None:
        """Makes it large enough for collections of so many rows, if the disk has room to spare."""
        wanted_bytes = _UNIT_BYTES * (1 + rows // _ROWS_A_UNIT)
        with contextlib.suppress(OSError):
            if self._nbytes < wanted_bytes and shutil.disk_usage(self._path.parent).free > 2 * wanted_bytes:
                with self._path.open("ab", buffering=0) as file:
                    while self._nbytes < wanted_bytes:
                        self._nbytes += file.write(os.urandom(_STEP_BYTES))  # zeros might be compressed away

    def spend(self) -> bool:
        """Gives up some of its blocks. False if it had none."""
        held_bytes, self._nbytes = self._nbytes, max(0, self._nbytes - _STEP_BYTES)
        with contextlib.suppress(OSError):
            os.truncate(self._path, self._nbytes)
        return held_bytes > 0

"""Where a reply's body goes. A sink lends the transport a window to fill, so nothing is copied twice.

`advance` takes bytes from the front of the last window. `restart` drops what came so far.
"""

import contextlib
import mmap
from collections.abc import Iterator
from typing import BinaryIO, Protocol

import numpy as np

from tilemul._http.transport import PIECE_BYTES


class Sink(Protocol):
    position: int

    def restart(self, nbytes: int | None) -> None: ...

    def window(self) -> memoryview: ...

    def advance(self, nbytes: int) -> None: ...


class MemorySink:
    """Keeps a body in memory."""

    def __init__(self) -> None:
        self.position = 0
        self._memory = memoryview(b"")

    @property
    def body(self) -> memoryview:
        """The bytes so far. They are writable and aligned, so an array in them needs no copy."""
        return self._memory[: self.position]

    def restart(self, nbytes: int | None) -> None:
        self.position = 0
        self._memory = np.empty(nbytes or 0, np.uint8).data

    def window(self) -> memoryview:
        if self.position == len(self._memory):
            grown = np.empty(2 * self.position + 4096, np.uint8).data
            grown[: self.position] = self._memory
            self._memory = grown
        return self._memory[self.position : self.position + PIECE_BYTES]

    def advance(self, nbytes: int) -> None:
        self.position += nbytes


class FileSink:
    """Writes a body to a file."""

    def __init__(self, file: BinaryIO) -> None:
        self.position = 0
        self.file = file
        self._window = memoryview(bytearray(PIECE_BYTES))

    def restart(self, nbytes: int | None) -> None:
        self.position = self.file.seek(0)
        self.file.truncate()

    def window(self) -> memoryview:
        return self._window

    def advance(self, nbytes: int) -> None:
        self.position += self.file.write(self._window[:nbytes])

    @contextlib.contextmanager
    def mapped(self) -> Iterator[bytes | mmap.mmap]:
        """What was written. Only the parts that are looked at are read."""
        if not self.position:
            yield b""
            return
        self.file.flush()
        with (
            open(self.file.name, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as body,
        ):
            yield body

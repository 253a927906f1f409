"""A buffer as a file, for libraries that want one. `io.BytesIO` would copy it."""

import io
from typing import Any

from tilemul._contract.raw import Buffer


class _BufferFile(io.RawIOBase):
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._buffer))[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        piece = self._buffer[self._position : self._position + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def open_buffer(buffer: Buffer) -> io.BufferedReader:
    return io.BufferedReader(_BufferFile(buffer))

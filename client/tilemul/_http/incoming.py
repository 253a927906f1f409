"""Reads one HTTP/1.1 reply from a socket.

http.client hands every head to the email parser, which is slow. This reader is kept only while it saves
over a tenth of a small request, as `python -m benchmarks transport` measures.
A reply that breaks the protocol raises `ConnectionError`.
"""

import re
import socket

_READ_AHEAD_BYTES = 64 << 10
_MOST_HEAD_BYTES = 128 << 10
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) (\d{3})\b")
_FIELD_NAME = re.compile(r"\r\n([^:\r]*):?")
_CHUNK_SIZE = re.compile(rb"[0-9A-Fa-f]{1,16}\b")


class Incoming:
    """A reply. Its head is read at once, and its body on demand. `ahead` is what was read of it already."""

    def __init__(self, sock: socket.socket, ahead: bytes = b"") -> None:
        self._socket, self._ahead = sock, ahead
        self.status = 100
        while self.status < 200:  # a proxy may send interim replies
            first, *fields = _FIELD_NAME.split(self._read_until(b"\r\n\r\n").decode("latin-1"))
            if not (parts := _STATUS_LINE.match(first)):
                raise ConnectionError("the reply is not HTTP")
            minor_version, self.status = parts[1], int(parts[2])
        self.headers = dict(zip(map(str.lower, fields[::2]), map(str.strip, fields[1::2]), strict=True))
        self._stays_open = minor_version == "1" and "close" not in self.headers.get("connection", "").lower()

        self._more_chunks = "chunked" in self.headers.get("transfer-encoding", "").lower()
        self._left: int | None  # of the body or of its present chunk; None if it ends with the connection
        if self._more_chunks or self.status in (204, 304):
            self._left = 0
        else:
            length = self.headers.get("content-length", "")
            self._left = int(length) if length.isdecimal() else None

    @property
    def frees_socket(self) -> bool:
        """Whether the socket is ready for another request."""
        return self._stays_open and self._left == 0 and not self._more_chunks and not self._ahead

    def take_whole(self) -> memoryview | None:
        """The body in memory of its own, if it all came with the head."""
        if self._left != len(self._ahead) or self._more_chunks:
            return None
        body, self._ahead, self._left = bytearray(self._ahead), b"", 0
        return memoryview(body)

    def read_into(self, window: memoryview) -> int:
        """Fill some of `window`, and say how much: 0 at the end of the body."""
        if self._left == 0 and self._more_chunks:
            self._left = self._next_chunk_size()
        window = window[: self._left]
        if not window:
            return 0
        if self._ahead:
            count = min(len(window), len(self._ahead))
            window[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        else:
            count = self._socket.recv_into(window)
        if self._left is not None:
            if not count:
                raise ConnectionError("the reply broke off")
            self._left -= count
        return count

    def _next_chunk_size(self) -> int:
        line = self._read_until(b"\r\n") or self._read_until(b"\r\n")  # the chunk before ends in a break
        if not (digits := _CHUNK_SIZE.match(line)):
            raise ConnectionError("the reply has a malformed chunk")
        size = int(digits[0], 16)
        if not size:
            while self._read_until(b"\r\n"):  # trailers
                pass
            self._more_chunks = False
        return size

    def _read_until(self, mark: bytes) -> bytes:
        while mark not in self._ahead:
            if len(self._ahead) > _MOST_HEAD_BYTES:
                raise ConnectionError("the reply is not HTTP")
            if not (arrived := self._socket.recv(_READ_AHEAD_BYTES)):
                raise ConnectionError("the other side closed it")
            self._ahead += arrived
        text, _, self._ahead = self._ahead.partition(mark)
        return text

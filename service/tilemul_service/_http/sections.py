"""Reads a body one section at a time, and undoes its `Content-Encoding`.

A compressed body is inflated only as far as it is read. So a small body cannot stand for more than the sizes
that were checked against the limits.
"""

import zlib
from collections.abc import Iterator

from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import Buffer
from tilemul_workers import Scratch

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_BYTES = 256 << 10


class UnknownEncodingError(BadFileError):
    """The body has a `Content-Encoding` that the server cannot undo."""


class Sections:
    """Reads a body that is not compressed."""

    def __init__(self, body: Buffer) -> None:
        self._rest = memoryview(body)

    def read(self, nbytes: int) -> Buffer:
        """Returns the next bytes. They are fewer only at the body's end."""
        section, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        return section


class CompressedSections(Sections):
    """Inflates a body as it is read."""

    def __init__(self, body: Buffer, scratch: Scratch) -> None:
        super().__init__(body)
        self._scratch = scratch
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    def read(self, nbytes: int) -> Buffer:
        return self._scratch.join(self.pieces(nbytes))

    def pieces(self, nbytes: int) -> Iterator[Buffer]:
        """Yields the next bytes, a little at a time."""
        while nbytes:
            if self._inflater.eof:  # a gzip file may have several members
                source = self._inflater.unused_data or super().read(_STEP_BYTES)
                if not len(source):
                    return
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            else:
                source = self._inflater.unconsumed_tail or super().read(_STEP_BYTES)
            try:
                piece = self._inflater.decompress(source, min(nbytes, _STEP_BYTES))
            except zlib.error as error:
                raise BadFileError(f"the body is not what its Content-Encoding says ({error})") from None
            if not (piece or len(source) or self._inflater.eof):
                raise BadFileError("the compressed body is cut short")
            nbytes -= len(piece)
            yield piece


def is_compressed(content_encoding: str) -> bool:
    encoding = content_encoding.strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise UnknownEncodingError(
            f"the Content-Encoding {encoding[:60]!r} is not supported; use gzip, deflate or none", status=415
        )
    return encoding not in ("", "identity")

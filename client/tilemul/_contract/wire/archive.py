"""A backup as it travels: a tar archive of a data folder, with the witness first and the database last.

So any beginning of it is a folder that refuses to open. If the server cannot go on, it ends with the member
`FAILURE`, which says why.
"""

import re
import tarfile
import time
from collections.abc import Iterable, Iterator

from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import Buffer

MEDIA_TYPE = "application/x-tar"
WITNESS, DATABASE, FAILURE = "tilemul.witness", "tilemul.sqlite", "tilemul.failure"
BLOCK_BYTES = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK_BYTES)
_NAME = re.compile(r"tilemul\.(witness|sqlite|failure)|(matrices|jobs)/\w[\w.-]*", re.ASCII)


def member(name: str, nbytes: int, pieces: Iterable[Buffer]) -> Iterator[Buffer]:
    """Yields one file of the archive."""
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.mtime = nbytes, 0o600, int(time.time())
    yield info.tobuf(tarfile.GNU_FORMAT)
    yield from pieces
    if padding := -nbytes % BLOCK_BYTES:
        yield bytes(padding)


def name_and_size(header: bytes) -> tuple[str, int]:
    """Reads a member's header. Only the names of a data folder's files pass."""
    try:
        info = tarfile.TarInfo.frombuf(header, "ascii", "replace")
    except tarfile.HeaderError:
        raise BadFileError(f"the reply is not a backup; it has {header[:60]!r}") from None
    if not (info.isreg() and info.size >= 0 and _NAME.fullmatch(info.name)):
        raise BadFileError(f"the reply is not a backup; it holds {info.name!r}")
    return info.name, info.size

"""What every reader is given: what is wanted from a file, and the limits on reading it."""

import contextlib
import functools
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

from pyarrow import ArrowException

from tilemul._contract.errors import BadFileError, Error, InvalidRequestError, TooLargeError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.json_arrays import MAX_NESTING
from tilemul._contract.raw import CHUNK_BYTES, Buffer, check_size
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._machine.cores import usable_memory_bytes

_DAMAGE = (ArrowException, BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError, OverflowError)
_SORTING_BYTES_PER_ENTRY = 48
_memory_bytes = functools.cache(usable_memory_bytes)


@dataclass(frozen=True)
class Reading:
    """One reading of a file: what is wanted from it, what that may cost, and where its copies go."""

    options: FileOptions
    max_bytes: int = sys.maxsize
    max_json_bytes: int = sys.maxsize
    max_nesting: int = MAX_NESTING
    scratch: Scratch = MEMORY
    check_wanted: Callable[[], None] = lambda: None  # called between blocks; raises if the caller has gone
    for_collection: bool = False  # then ids and metadata are wanted too, perhaps from these columns
    id_column: str | None = None  # "" asks for none
    metadata_columns: tuple[str, ...] = ()
    may_lack_vectors: bool = False  # as in a collection that is searched by keyword
    wrappers: int = 0  # the archives around the file
    notes: list[str] = field(default_factory=list)  # what the reader skipped or assumed

    @property
    def named(self) -> list[str]:
        """The columns that are named for ids or metadata."""
        return [name for name in (self.id_column, *self.metadata_columns) if name]

    def collect(self, pieces: Iterable[Buffer], what: str) -> Buffer:
        """The pieces end to end, in scratch. Stops at the limit."""

        def admitted(total: int = 0) -> Iterator[Buffer]:
            for piece in pieces:
                self.check_wanted()
                self.admit(total := total + len(piece), what)
                yield piece

        return self.scratch.join(admitted())

    def admit(self, nbytes: int, what: str) -> None:
        """Refuse a size that a file only claims, before the memory is taken."""
        check_size(nbytes, self.max_bytes, what)

    def admit_in_memory(self, nbytes: int, what: str) -> None:
        """Refuse work that cannot use the disk, and that would starve the rest of the server."""
        if nbytes > (limit := _memory_bytes() // 2):
            raise TooLargeError(
                f"{what} would take about {nbytes:,} bytes of memory, and the server can spare {limit:,}; "
                "send .npy or safetensors, which are read in place"
            )

    def admit_sparse(self, entries: int) -> None:
        self.admit_in_memory(entries * _SORTING_BYTES_PER_ENTRY, f"sorting {entries:,} sparse entries")

    def expect_no_name(self) -> None:
        """Refuses the option `tensor`, for a format that holds one matrix without a name."""
        if self.options.tensor is not None:
            raise InvalidRequestError("the file holds one matrix without a name, so leave `tensor` out")


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns the errors of a library that unpacks a file into ours."""
    try:
        yield
    except (*_DAMAGE, NotImplementedError, TypeError) as error:
        ours = BadFileError(f"{what} is truncated or damaged: {str(error)[:200]!r}")
        raise error if isinstance(error, Error) else ours from None


def chunks(open_file: Callable[[], Any], what: str) -> Iterator[bytes]:
    """The content of a compressed file, piece by piece."""
    with blaming(what), open_file() as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")

"""What every reader is given: which matrix of a file is wanted, and the limits on reading it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.raw import Buffer, check_size
from tilemul_workers._files.scratch import Scratch
from tilemul_workers._machine.cores import usable_memory_bytes

_SORTING_BYTES_PER_ENTRY = 48


@dataclass(frozen=True)
class Reading:
    """One reading of a file: which matrix is wanted, what it may cost, and where its copies go."""

    options: FileOptions
    max_bytes: int
    max_json_bytes: int
    max_nesting: int
    scratch: Scratch
    check_wanted: Callable[[], None]  # raises if the caller has given up; readers call it between blocks

    @property
    def tensor(self) -> str | None:
        return self.options.tensor

    def collect(self, pieces: Iterable[Buffer], what: str) -> Buffer:
        """The pieces end to end, in scratch. Stops at the limit."""

        def admitted() -> Iterator[Buffer]:
            total = 0
            for piece in pieces:
                self.check_wanted()
                total += len(piece)
                if total > self.max_bytes:
                    raise TooLargeError(f"{what} takes more than the limit of {self.max_bytes:,} bytes")
                yield piece

        return self.scratch.join(admitted())

    def admit(self, nbytes: int, what: str) -> None:
        """Refuse a size that a file only claims, before the memory is taken."""
        check_size(nbytes, self.max_bytes, what)

    def admit_in_memory(self, nbytes: int, what: str) -> None:
        """Refuse work that cannot use the disk, and that would starve the rest of the server."""
        if nbytes > _memory_limit_bytes():
            raise TooLargeError(
                f"{what} would take about {nbytes:,} bytes of memory, and the server can spare "
                f"{_memory_limit_bytes():,}; send .npy or safetensors, which are read in place"
            )

    def admit_sparse(self, entries: int) -> None:
        self.admit_in_memory(entries * _SORTING_BYTES_PER_ENTRY, f"sorting {entries:,} sparse entries")

    def pick(self, names: Sequence[str]) -> str:
        """The wanted one among a file's names."""
        return self.options.pick(names)

    def expect_no_name(self) -> None:
        """Refuses the option `tensor`, for a format that holds one matrix without a name."""
        if self.tensor is not None:
            raise InvalidRequestError("the file holds one matrix without a name, so leave `tensor` out")


@functools.cache
def _memory_limit_bytes() -> int:
    return usable_memory_bytes() // 2

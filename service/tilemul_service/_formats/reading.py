"""What every reader is given, and what it gives back."""

import difflib
import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tilemul._csr import Csr
from tilemul._dtypes import Array, DType
from tilemul._errors import InvalidRequestError, TooLargeError
from tilemul._wire.raw import Allocate, Shape

_IN_MEMORY_BYTES = 32 << 20
_MOST_NAMES_LISTED = 200


@dataclass(frozen=True, eq=False)
class Reading:
    """A matrix as its file gave it.

    Numbers from JSON or CSV are not `typed`. They wait as float64, or as Python objects where float64 would
    lose digits, until `convert` or `typed_operands` gives them a type.
    """

    data: Array | Csr
    typed: bool = True
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed


@dataclass(frozen=True)
class Request:
    """Which matrix of a file is wanted, and what reading it may cost."""

    tensor: str | None
    max_bytes: int
    allocate: Allocate

    def admit(self, nbytes: int, what: str) -> None:
        """Refuse a size that a file only claims, before the memory is taken."""
        if nbytes > self.max_bytes:
            raise TooLargeError(f"{what} would take {nbytes:,} bytes; the limit is {self.max_bytes:,}")

    def pick(self, names: Sequence[str]) -> str:
        """The wanted one among a file's names."""
        if self.tensor is None and len(names) == 1:
            return names[0]
        if self.tensor is not None and self.tensor in names:
            return self.tensor
        if not names:
            raise InvalidRequestError("the file holds no arrays")
        listed = ", ".join(repr(name[:200]) for name in names[:_MOST_NAMES_LISTED])
        if len(names) > _MOST_NAMES_LISTED:
            listed += f" and {len(names) - _MOST_NAMES_LISTED:,} more"
        if self.tensor is None:
            raise InvalidRequestError(f"the file holds {len(names)} arrays; pick one with `tensor`: {listed}")
        close = difflib.get_close_matches(self.tensor[:200], [name[:200] for name in names[:2000]], n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InvalidRequestError(f"the file has no tensor {self.tensor[:200]!r}{hint}; it holds {listed}")

    def expect_no_name(self) -> None:
        """For formats that hold one matrix without a name."""
        if self.tensor is not None:
            raise InvalidRequestError("the file holds one matrix without a name, so leave `tensor` out")


def allocator(scratch_dir: Path | None) -> Allocate:
    """Makes empty arrays. Large ones lie in nameless files under `scratch_dir`, which go when they do."""

    def allocate(shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if scratch_dir is None or nbytes <= _IN_MEMORY_BYTES:
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile(dir=scratch_dir) as file:
            # Writing to a mapped hole on a full disk kills the process; reserving the space raises instead.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                file.truncate(nbytes)
            return np.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype).reshape(shape)

    return allocate

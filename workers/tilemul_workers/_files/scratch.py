"""Room for data that may not fit in memory: mapped files without a name, which go when their arrays do."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.wire.raw import Allocate, Buffer, Shape

_IN_MEMORY_BYTES = 32 << 20


def allocator(folder: Path | None) -> Allocate:
    """Makes empty arrays: large ones in `folder`, unless that is None."""

    def allocate(shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if folder is None or nbytes <= _IN_MEMORY_BYTES:
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile(dir=folder) as file:
            # Writing to a mapped hole on a full disk kills the process; reserving the space raises instead.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                file.truncate(nbytes)
            return np.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype).reshape(shape)

    return allocate


def spool(pieces: Iterator[Buffer], folder: Path | None) -> Buffer:
    """The pieces end to end: in `folder` once they are large, unless that is None."""
    start = bytearray()
    for piece in pieces:
        start += piece
        if folder is not None and len(start) > _IN_MEMORY_BYTES:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(start)
                file.writelines(pieces)
                file.flush()
                return mmap.mmap(file.fileno(), 0)
    return start

"""Arrays as plain bytes, and back: what every binary format is made of.

Neither direction copies data that already lies as it should, and neither takes memory in proportion to
an array, except from an `Allocate` that the caller chose.
"""

import math
import mmap
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import BadFileError, TooLargeError

Buffer: TypeAlias = bytes | bytearray | memoryview | mmap.mmap
Shape: TypeAlias = tuple[int, ...]
Allocate: TypeAlias = Callable[[Shape, DType], Array]
Block: TypeAlias = tuple[int | slice | EllipsisType, ...]

CHUNK_BYTES = 4 << 20
MAX_DIMENSIONS = 32  # NumPy's limit for broadcasting
_NBYTES = operator.attrgetter("nbytes")


@dataclass(frozen=True, eq=False)
class Body:
    """A file as a header and the arrays behind it. Iterate, as often as needed, for its bytes."""

    media_type: str
    header: bytes
    arrays: tuple[Array, ...] = ()

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(map(_NBYTES, self.arrays))

    def __iter__(self) -> Iterator[memoryview]:
        yield memoryview(self.header)
        for array in self.arrays:
            yield from chunks(array)

    def __bytes__(self) -> bytes:
        return b"".join(self)


def blocks(shape: Shape, most: int) -> Iterator[Block]:
    """Indices that cut an array into views of at most `most` elements, in row-major order."""
    if math.prod(shape) <= most:
        yield (...,)
    elif step := most // math.prod(shape[1:]):
        for start in range(0, shape[0], step):
            yield (slice(start, start + step),)
    else:
        for index in range(shape[0]):
            for inner in blocks(shape[1:], most):
                yield (index, *inner)


def chunks(array: Array) -> Iterator[memoryview]:
    """The little-endian, row-major bytes of an array of any strides and byte order."""
    if not array.size:
        return
    if array.nbytes <= CHUNK_BYTES and array.dtype.isnative and array.dtype.kind != "b":
        yield array.ravel().view(np.uint8).data
        return
    for block in blocks(array.shape, CHUNK_BYTES // array.itemsize):
        part = array[block]
        if not part.dtype.isnative:
            part = part.astype(part.dtype.newbyteorder("="))
        if has_stray_bits(part):
            part = np.asarray(part.view(np.uint8) != 0)
        yield part.ravel().view(np.uint8).data


def checked_shape(shape: object, what: str) -> Shape:
    """A shape that a file claims, if NumPy can make an array of it in every type."""
    if not isinstance(shape, (list, tuple)) or set(map(type, shape)) - {int} or min(shape, default=0) < 0:
        raise BadFileError(f"{what}: a shape is a list of whole numbers, none negative")
    if len(shape) > MAX_DIMENSIONS:
        raise BadFileError(f"{what} has {len(shape)} dimensions; the most is {MAX_DIMENSIONS}")
    if math.prod(filter(None, shape)) >= 2**60:
        raise BadFileError(f"{what} claims the shape {str(tuple(shape))[:80]}, which no array can have")
    return tuple(shape)


def check_size(nbytes: int, max_bytes: int, what: str) -> None:
    """Refuse an array that would be over a limit, before it is made."""
    if nbytes > max_bytes:
        raise TooLargeError(f"{what} would take {nbytes:,} bytes; the limit is {max_bytes:,}")


def view(buffer: Buffer, offset: int, shape: Shape, dtype: DType, allocate: Allocate = np.empty) -> Array:
    """The row-major array at `offset`. It is copied only if it is unaligned or in the other byte order."""
    array = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
    if has_stray_bits(array):
        array = array.view(np.uint8)
    elif dtype.isnative and array.flags.aligned:
        return array
    copy = allocate(shape, dtype if dtype.isnative else np.dtype(dtype.name))
    np.copyto(copy, array, casting="unsafe")
    return copy


def has_stray_bits(array: Array) -> bool:
    """NumPy takes any non-zero byte for True, but a kernel would multiply by the byte."""
    return array.dtype.kind == "b" and bool(array.view(np.uint8).max(initial=0) > 1)

"""Dead serials as the database keeps them: a deflated bitmap for each block of serials that has any.

So a delete of any size writes about a bit for each row of its collection, which a full disk can still take.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._store.schema import DeadRow

BLOCK = 8192  # serials


def marks_of(row: DeadRow | None) -> Array:
    """A bool for each serial of the row's block."""
    if row is None:
        return np.zeros(BLOCK, bool)
    return np.unpackbits(np.frombuffer(zlib.decompress(row.bits), np.uint8)).view(bool)


def row_of(collection: int, block: int, marks: Array) -> DeadRow:
    deflate = zlib.compressobj(1, wbits=10, memLevel=3)  # its usual tables take longer to set up than this
    return DeadRow(collection, block, deflate.compress(np.packbits(marks).data) + deflate.flush())


def by_block(serials: Array) -> Iterator[tuple[int, Array]]:
    """Groups serials by block. Yields each block's number, and their places in it."""
    blocks, places = np.divmod(np.sort(serials), BLOCK)
    cuts = [0, *((blocks[1:] != blocks[:-1]).nonzero()[0] + 1).tolist(), len(blocks)] if len(blocks) else []
    for start, stop in itertools.pairwise(cuts):
        yield int(blocks[start]), places[start:stop]


def rows_of(collection: int, serials: Array) -> Iterator[DeadRow]:
    """The rows in which just these serials are dead."""
    for block, places in by_block(serials):
        marks = marks_of(None)
        marks[places] = True
        yield row_of(collection, block, marks)


def serials_of(rows: Iterable[DeadRow]) -> Array:
    """The dead serials of one collection, rising."""
    runs = [np.flatnonzero(marks_of(row)) + row.block * BLOCK for row in sorted(rows)]
    return np.concatenate([np.empty(0, np.int64), *runs])

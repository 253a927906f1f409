"""One side as a kernel wants it: its role, its packed type, and how to cut any part of it out."""

import functools
import mmap
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.sparse import transposed
from tilemul_workers._engine.forms import CsrRows, Form
from tilemul_workers._product.product import Side


@dataclass(frozen=True, eq=False)
class Source:
    side: Side
    form: Form
    dtype: str
    content_id: str | None  # None unless its shards are to be cached
    reason: str  # why they are, or are not
    flips_sign_bit: bool = False  # turns int8 into uint8 or back, by moving every value 128
    shift: Array | None = None  # a zero point to subtract while converting
    line_starts: Array | None = None

    @property
    def key(self) -> Hashable:
        """All that shapes its packed bytes, beside a shard's own layout."""
        shift = None if self.shift is None else blake3(self.shift.tobytes()).digest()
        return self.content_id, self.side.item, self.side.flipped, self.flips_sign_bit, shift

    @functools.cached_property
    def _csr(self) -> Csr:
        assert isinstance(self.side.matrix, Csr)
        return transposed(self.side.matrix) if self.side.flipped else self.side.matrix

    def release_pages(self) -> None:
        """Stops counting a stored file against this process once it is cached. The mapping stays valid."""
        matrix = self.side.matrix
        owner: object = matrix.data if isinstance(matrix, Csr) else matrix
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if self.side.stored_id and isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)

    def dense_lines(self, lines: slice, depth: slice) -> Array:
        return self.converted(self.side.dense[lines, depth], lines)

    def converted(self, values: Array, lines: slice = slice(None)) -> Array:
        """These lines' values in the type that the kernel reads."""
        dtype = DTYPES[self.dtype]
        if self.shift is not None:
            values = values.astype(np.int64) - (
                self.shift if self.shift.size == 1 else self.shift[lines, None]
            )
        if self.flips_sign_bit:
            flipped: Array = values.astype(np.uint8, copy=False) ^ np.uint8(0x80)
            return flipped.view(dtype)
        return values.astype(dtype, copy=False)

    def lines(self, lines: slice, depth: slice) -> Array | CsrRows:
        if self.form != "csr":
            return self.dense_lines(lines, depth)
        return CsrRows(self._csr.data, self._csr.indices, self._csr.indptr[lines.start : lines.stop + 1])

"""Sparse operands, in compressed rows."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.sparse import transposed
from tilemul_workers._engine.forms import CsrRows, ShardLayout
from tilemul_workers._operands import norms
from tilemul_workers._operands.norms import Norms, Summing
from tilemul_workers._operands.operand import Operand
from tilemul_workers._operands.side import Conversion, Side

_MAX_EMPTY_LINES = 1 << 26


class TermCounts(NamedTuple):
    """How many of a sparse side's lines hold each index of depth."""

    counts: Array
    terms: Array | None = None  # if the depth is huge: the indices that are counted, and one past them all

    def of(self, terms: Array) -> Array:
        if self.terms is None:
            return self.counts.take(terms)
        places = np.searchsorted(self.terms, terms)
        return np.where(self.terms[places] == terms, self.counts[places], 0)


class SparseSide(Side[Csr]):
    """A `Csr`, whose lines are its rows or its columns."""

    is_sparse = can_cut_lines = True
    _as_read: Csr | None = None

    @property
    def entries(self) -> int:
        return len(self.matrix.data)

    @property
    def terms(self) -> float:
        return len(self.matrix.data) / (self.lines or 1)

    def key(self) -> Hashable:
        return Side.key(self), len(self.matrix.data).bit_length()

    def cut(self, lines: slice, depth: slice) -> "SparseSide":
        data, indices, indptr = self.read(Conversion(self.matrix.dtype.name), lines, depth)
        entries = slice(indptr[0], indptr[-1])
        block = Csr(data[entries], indices[entries], indptr - indptr[0], (len(indptr) - 1, self.depth))
        return SparseSide(self.name, Operand(block), block, False, "never")

    def is_huge_but_empty(self) -> str | None:
        if self.transposed and self.lines > max(_MAX_EMPTY_LINES, 4 * self.entries):
            return f"has {self.lines:,} columns for {self.entries:,} entries; drop empty ones"
        return None

    def _by_lines(self, conversion: Conversion) -> Csr:
        if self._as_read is None:
            matrix = self.matrix
            if (shifts := self.shifts(conversion)) is not None:
                matrix = replace(matrix, data=norms.shifted(matrix.data, shifts[self._line_of_entries()]))
            self._as_read = transposed(matrix) if self.transposed else matrix
        return self._as_read

    def read(self, conversion: Conversion, lines: slice, depth: slice) -> CsrRows:
        """A sparse sum is one chain, so the depth is always whole. Packing converts the values."""
        matrix = self._by_lines(conversion)
        return CsrRows(matrix.data, matrix.indices, matrix.indptr[lines.start : lines.stop + 1])

    def read_all(self, conversion: Conversion) -> CsrRows:
        matrix = self._by_lines(conversion)
        parts = conversion.apply(matrix.data), matrix.indices, matrix.indptr
        return CsrRows(
            *(part if part.flags.c_contiguous and part.flags.aligned else part.copy() for part in parts)
        )

    def layout_like(self, layout: ShardLayout) -> ShardLayout:
        return super().layout_like(layout)._replace(nonzeros=self.entries)

    def values(self) -> Array:
        return self.matrix.data

    def line_starts(self) -> Array:
        return self.remembered("columns", self._column_starts) if self.transposed else self.matrix.indptr

    def _column_starts(self) -> Array:
        starts = np.bincount(self.matrix.indices + 1, minlength=self.lines + 1)
        return starts.cumsum(out=starts)

    def longest_line(self) -> int:
        return self.remembered("longest", lambda: int(np.diff(self.line_starts()).max(initial=0)))

    def _line_of_entries(self) -> Array:
        if self.transposed:
            return self.matrix.indices
        return np.arange(self.lines, dtype=np.int32).repeat(np.diff(self.matrix.indptr))

    def _norms(self, summing: Summing) -> Norms:
        return norms.of_entries(self.matrix.data, self._line_of_entries(), self.lines, summing)

    def term_counts(self) -> TermCounts:
        return self.remembered("terms", self._term_counts)

    def _term_counts(self) -> TermCounts:
        matrix = self.matrix
        if self.transposed:
            return TermCounts(np.diff(matrix.indptr))
        if self.depth <= 4 * self.entries:
            return TermCounts(np.bincount(matrix.indices, minlength=self.depth))
        terms, counts = np.unique(matrix.indices, return_counts=True)
        return TermCounts(np.append(counts, 0), np.append(terms, np.int32(self.depth)))

    def size_range(self) -> tuple[float, float]:
        """Bounds on its absolute values, zeros aside. NaN if it holds one."""
        return self.remembered("sizes", self._size_range)

    def _size_range(self) -> tuple[float, float]:
        values = self.matrix.data
        sizes = np.abs(values if values.dtype in (np.float32, np.float64) else values.astype(np.float64))
        return float(sizes[sizes != 0].min(initial=1)), float(sizes.max(initial=1))

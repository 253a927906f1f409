"""Sources: matrices that are read a block at a time, by whoever runs the tile."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import ConflictError, Error
from tilemul_workers._machine.threads import Task, in_threads
from tilemul_workers._operands.dense import DenseSide
from tilemul_workers._operands.operand import Operand
from tilemul_workers._operands.side import Side

_WHOLE_READERS = 8

SLAB_BYTES = 2 << 20
"""Small chunks are read about this much at a time."""


class Reader(ABC):
    """Reads rectangles of one matrix. That of a location is small when pickled, and works on any node."""

    name: str  # as messages show it
    shape: tuple[int, int]
    dtype: DType  # in native byte order
    chunks: tuple[int, int]  # reading any of such a rectangle costs as much as reading all of it
    version = ""  # what `current_version` gave before anything was read
    is_sequential = False  # one thread must do its reads, in order

    @abstractmethod
    def read_into(self, out: Array, rows: slice, columns: slice) -> None: ...

    @abstractmethod
    def current_version(self) -> str:
        """Text that changes whenever the values do, as far as that can be told."""

    def check_unchanged(self) -> None:
        if self.current_version() != self.version:
            raise ConflictError(f"{self.name} changed while it was read; try again once it is at rest")

    @property
    def chunk_bytes(self) -> int:
        return min(self.chunks[0], self.shape[0]) * min(self.chunks[1], self.shape[1]) * self.dtype.itemsize


def changed_since_job_began(readers: Iterable[Reader]) -> ConflictError:
    names = " or ".join(reader.name for reader in readers)
    return ConflictError(f"{names} changed after the job began; submit it again")


def runs(lines: range, step: int) -> list[range]:
    """The range, cut at each multiple of `step`."""
    edges = [lines.start, *range(lines.start // step * step + step, lines.stop, step), lines.stop]
    return [range(*pair) for pair in itertools.pairwise(edges)] if lines else []


def _spanned(lines: range, chunk: int, length: int) -> int:
    """How many lines the chunks have that these lines touch."""
    return min(-(-lines.stop // chunk) * chunk, length) - lines.start // chunk * chunk if lines else 0


@dataclass(frozen=True)
class Source:
    """A rectangle of a reader's matrix: only coordinates, until it is read."""

    reader: Reader
    rows: range
    columns: range
    ndim = 2

    @classmethod
    def of(cls, reader: Reader) -> "Source":
        return cls(reader, range(reader.shape[0]), range(reader.shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def dtype(self) -> DType:
        return self.reader.dtype

    @property
    def nbytes(self) -> int:
        return len(self.rows) * len(self.columns) * self.dtype.itemsize

    @property
    def read_bytes(self) -> int:
        """The decoded size of the chunks that it touches."""
        height, width = map(_spanned, (self.rows, self.columns), self.reader.chunks, self.reader.shape)
        return height * width * self.dtype.itemsize

    def reads(self, block: Array, slab_bytes: int = SLAB_BYTES) -> list[Task]:
        """Tasks that fill a block with its values. Each decodes a slab of whole chunks."""
        reader = self.reader
        (height, width), count = reader.chunks, max(1, slab_bytes // max(reader.chunk_bytes, 1))
        across = min(count, -(-_spanned(self.columns, width, reader.shape[1]) // width) or 1)
        top, left = self.rows.start, self.columns.start

        def read_slab(rows: range, columns: range) -> None:
            own = block[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
            reader.read_into(own, slice(rows.start, rows.stop), slice(columns.start, columns.stop))
            if own.dtype.kind == "b":  # a kernel would multiply by any byte that stands for True
                own[...] = own.view(np.uint8) != 0

        slabs = itertools.product(
            runs(self.rows, height * (count // across)), runs(self.columns, width * across)
        )
        return [functools.partial(read_slab, *slab) for slab in slabs]

    def read_whole(self, out: Array | None = None, check: Callable[[], None] = lambda: None) -> Array:
        """Its values, all from one version."""
        values = np.empty(self.shape, self.dtype) if out is None else out

        def run(read: Task) -> None:
            check()
            read()

        try:
            in_threads(1 if self.reader.is_sequential else _WHOLE_READERS, run, self.reads(values))
        except Error:
            self.reader.check_unchanged()
            raise
        self.reader.check_unchanged()
        return values


class SourceSide(Side[Source]):
    """A side that kernels never read. It is cut, and each part becomes a dense side once it is loaded."""

    __slots__ = ()
    can_cut_lines = can_cut_depth = True

    @property
    def chunks(self) -> tuple[int, int]:
        """A chunk's lines and depth."""
        rows, columns = self.matrix.reader.chunks
        return (columns, rows) if self.transposed else (rows, columns)

    def window(self, lines: slice, depth: slice) -> Source:
        rows, columns = (depth, lines) if self.transposed else (lines, depth)
        return replace(self.matrix, rows=self.matrix.rows[rows], columns=self.matrix.columns[columns])

    def cut(self, lines: slice, depth: slice) -> "SourceSide":
        window: Any = self.window(lines, depth)
        return SourceSide(
            self.name, Operand(window), window, self.transposed, "never", self.zero_point_of(lines)
        )

    def has_lines_of(self, other: Side[Any]) -> bool:
        is_alike = isinstance(other, SourceSide) and self.transposed == other.transposed
        return is_alike and self.matrix == other.matrix

    def loaded(self, values: Array) -> DenseSide:
        return DenseSide(self.name, Operand(values), values, self.transposed, "never", self.zero_point)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError("a source is loaded before it is planned")

    read = values = _norms = _refuse

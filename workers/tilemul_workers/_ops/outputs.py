"""The output seam: what is kept of a product's scores.

A kind of output says which arrays it gives, what keeping them costs, and how the parts from several tiles
join. Its `select` is the specification, which the native collectors in `_engine/collectors.py` match.
"""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.raw import Allocate

Arrays: TypeAlias = dict[str, Array]
Result: TypeAlias = dict[str, Array | Csr]
Extent: TypeAlias = tuple[int, int, int, int]
"""A rectangle of the product: row start, row stop, column start and column stop."""

_MIRRORED_EDGE = 128


class ArrayType(NamedTuple):
    """One array of a result, before it exists."""

    shape: tuple[int, ...]
    dtype: DType
    sparse: bool = False

    @property
    def nbytes(self) -> int:
        """For a sparse one, the least that it can take."""
        return 8 * (self.shape[0] + 1) if self.sparse else math.prod(self.shape) * self.dtype.itemsize


class ResultSpace(NamedTuple):
    """Where a joiner puts a result."""

    out: Arrays  # the dense outputs, as matrices
    first: ArrayType  # the first output's type
    allocate: Allocate = np.empty  # for what has no size beforehand
    max_bytes: int = sys.maxsize
    picked: Array | None = None  # if the product has only some of the result's columns: those
    expected_entries: int = 0  # of a sparse result, generously, if that can be told


class Joiner(ABC):
    """Gathers one product's tiles, in whatever order they come. `scores` are all that the tiles cover."""

    def __init__(self, kind: Any, scores: ArrayType, space: ResultSpace) -> None:
        self._kind, self._scores, self._space = kind, scores, space

    def target(self, extent: Extent) -> Array | None:
        """Where this tile may be written directly, if anywhere."""
        return None

    @abstractmethod
    def add(self, extent: Extent, arrays: Arrays) -> None: ...

    def expect(self, entries: int) -> None:  # noqa: B027 - only a sparse result has no size beforehand
        """Raises if the result cannot hold so many entries beside those that it has."""

    def finish(self) -> Result:
        """Called after the last tile. Gives the outputs that had no room beforehand."""
        return {}


class OutputKind(ABC):
    sparse: bool
    """Its result is a sparse matrix."""

    mirrored: bool = False
    """Its scores are symmetric, and those below the diagonal are copied from above it."""

    selects: ClassVar[bool]
    """It compares scores along rows. So they stay unrounded until then, and a row is best left uncut."""

    @abstractmethod
    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        """What it gives for scores of this shape and type."""

    @abstractmethod
    def select(self, scores: Array, allowed: Array | None = None) -> Arrays:
        """What it keeps of a tile's scores, among those allowed. Indices count from the tile's own edge."""

    @abstractmethod
    def joiner(self, scores: ArrayType, space: ResultSpace) -> Joiner: ...

    def kept(self, columns: int) -> int:
        """How many scores it keeps of a row, as far as that can be told beforehand."""
        return columns

    def held(self, columns: int) -> int:
        """How many scores of a row are in memory while a tile runs."""
        return self.kept(columns)

    def seconds(self, rows: int, columns: int) -> float:
        """One core's time to select from so many scores."""
        return 0

    def whole(self, arrays: Arrays, shape: tuple[int, ...], dtype: DType) -> Arrays:
        """A dense result in the shape and type asked for, from a tile that covers all its scores."""
        raise NotImplementedError

    def part(self, result: Result, lines: slice, axis: int) -> Result:
        """One request's rows or columns of a batch's result."""
        where = (slice(None), lines) if axis else lines
        return {
            name: _csr_rows(whole, lines) if isinstance(whole, Csr) else np.ascontiguousarray(whole[where])
            for name, whole in result.items()
        }


def _csr_rows(matrix: Csr, rows: slice) -> Csr:
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries, shape = slice(indptr[0], indptr[-1]), (len(indptr) - 1, matrix.shape[1])
    return Csr(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], shape)


@dataclass(frozen=True)
class Dense(OutputKind):
    """Every score."""

    mirrored: bool = False
    selects = False
    sparse = False

    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        return {"result": ArrayType(shape, dtype)}

    def select(self, scores: Array, allowed: Array | None = None) -> Arrays:
        return {"result": scores}

    def joiner(self, scores: ArrayType, space: ResultSpace) -> Joiner:
        return _DenseJoiner(self, scores, space)

    def whole(self, arrays: Arrays, shape: tuple[int, ...], dtype: DType) -> Arrays:
        if self.mirrored:
            _mirror(arrays["result"])
        return arrays if arrays["result"].shape == shape else {"result": arrays["result"].reshape(shape)}


def _mirror(scores: Array) -> None:
    """Copies the upper triangle to the lower one, in squares that stay in the cache."""
    below = np.tri(_MIRRORED_EDGE, k=-1, dtype=bool)
    for top in range(0, len(scores), _MIRRORED_EDGE):
        rows = slice(top, top + _MIRRORED_EDGE)
        for left in range(0, top, _MIRRORED_EDGE):
            scores[rows, left : left + _MIRRORED_EDGE] = scores[left : left + _MIRRORED_EDGE, rows].T
        square = scores[rows, rows]
        np.copyto(square, square.T.copy(), where=below[: len(square), : len(square)])


class _DenseJoiner(Joiner):
    def target(self, extent: Extent) -> Array:
        top, bottom, left, right = extent
        return self._space.out["result"][top:bottom, left:right]

    def add(self, extent: Extent, arrays: Arrays) -> None:
        self.target(extent)[...] = arrays["result"]  # NumPy skips this for a tile that was written there

    def finish(self) -> Result:
        if self._kind.mirrored:
            _mirror(self._space.out["result"])
        return {}


DENSE = Dense()

"""The output seam: what is kept of a product's scores.

A kind of output says which arrays it gives, what keeping them costs, and how the parts from several tiles
join. Its `select` is the specification, which the native collectors in `_engine/binding.py` match.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul_workers._product.epilogue import round_once
from tilemul_workers._product.ranking import best_positions, in_order, ranks

Arrays: TypeAlias = dict[str, Array]
Extent: TypeAlias = tuple[int, int, int, int]
"""A rectangle of the product: row start, row stop, column start and column stop."""

# Measured on a Zen 3. A heap's time includes its final sort.
_HEAP_LEVEL_SECONDS, _SORTING_SECONDS_A_SCORE = 40e-9, 20e-9


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class Joiner(ABC):
    """Gathers one product's tiles into `out`, in whatever order they come."""

    def __init__(self, out: Arrays) -> None:
        self._out = out

    def target(self, extent: Extent) -> Array | None:
        """Where this tile may be written directly, if anywhere."""
        return None

    @abstractmethod
    def add(self, extent: Extent, arrays: Arrays) -> None: ...

    def finish(self) -> None:  # noqa: B027 - most have nothing left to do
        """Called after the last tile."""


class OutputKind(ABC):
    selects: ClassVar[bool]
    """It compares scores along rows. So they stay unrounded until then, and a row is best left uncut."""

    @abstractmethod
    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        """What it gives for scores of this shape and type."""

    @abstractmethod
    def select(self, scores: Array) -> Arrays:
        """What it keeps of a tile's scores. Indices count from the tile's own edge."""

    @abstractmethod
    def joiner(self, out: Arrays, columns: int, score_dtype: DType) -> Joiner:
        """For a product with so many columns, whose tiles give scores of that type."""

    def kept(self, columns: int) -> int:
        """The most scores that it keeps of a row."""
        return columns

    def held(self, columns: int) -> int:
        """How many scores of a row are in memory while a tile runs."""
        return columns

    def seconds(self, rows: int, columns: int) -> float:
        """One core's time to select from so many scores."""
        return 0

    def finished(self, arrays: Arrays, dtype: DType) -> Arrays:
        """The result in the type asked for, from a tile that covers whole rows."""
        return arrays

    def part(self, arrays: Arrays, lines: slice, axis: int) -> Arrays:
        """One request's rows or columns of a merged result."""
        where = (slice(None), lines) if axis else lines
        return {name: np.ascontiguousarray(array[where]) for name, array in arrays.items()}


@dataclass(frozen=True)
class Dense(OutputKind):
    """Every score."""

    selects = False

    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        return {"result": ArrayType(shape, dtype)}

    def select(self, scores: Array) -> Arrays:
        return {"result": scores}

    def joiner(self, out: Arrays, columns: int, score_dtype: DType) -> Joiner:
        return _DenseJoiner(out)


class _DenseJoiner(Joiner):
    def target(self, extent: Extent) -> Array:
        top, bottom, left, right = extent
        return self._out["result"][top:bottom, left:right]

    def add(self, extent: Extent, arrays: Arrays) -> None:
        self.target(extent)[...] = arrays["result"]  # NumPy skips this for a tile that was written there


@dataclass(frozen=True)
class TopK(OutputKind):
    """Each row's k best scores in order, and their columns."""

    k: int
    largest: bool = True
    selects = True

    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        shape = (*shape[:-1], self.kept(shape[-1]))
        return {"values": ArrayType(shape, dtype), "indices": ArrayType(shape, DTYPES["int64"])}

    def select(self, scores: Array) -> Arrays:
        if 2 * self.k > scores.shape[1]:
            return self.best(scores, np.broadcast_to(np.arange(scores.shape[1]), scores.shape))
        indices = best_positions(ranks(scores, largest=self.largest), self.k)
        return self.best(np.take_along_axis(scores, indices, 1), indices)

    def best(self, values: Array, indices: Array) -> Arrays:
        """The k best of each row's candidates, sorted."""
        order = in_order(ranks(values, largest=self.largest), indices)[:, : self.k]
        where = np.arange(len(values))[:, None], order
        return {"values": values[where], "indices": indices[where]}

    def joiner(self, out: Arrays, columns: int, score_dtype: DType) -> Joiner:
        return _TopKJoiner(out, self, columns, score_dtype)

    def kept(self, columns: int) -> int:
        return min(self.k, columns)

    def uses_heap(self, columns: int) -> bool:
        """When k is a large share of the row, it is quicker to keep all its scores and sort them."""
        return self.k <= 64 or columns >= 256 * self.k

    def held(self, columns: int) -> int:
        return self.kept(columns) if self.uses_heap(columns) else columns

    def seconds(self, rows: int, columns: int) -> float:
        if not self.uses_heap(columns):
            return rows * columns * _SORTING_SECONDS_A_SCORE
        k = self.kept(columns)  # of n scores in random order, about k (1 + ln(n / k)) enter the heap
        return k and rows * k * (1 + math.log(columns / k)) * math.log2(k + 1) * _HEAP_LEVEL_SECONDS

    def finished(self, arrays: Arrays, dtype: DType) -> Arrays:
        if arrays["values"].dtype == dtype:
            return arrays
        with np.errstate(over="ignore"):
            return arrays | {"values": round_once(arrays["values"], dtype)}


class _TopKJoiner(Joiner):
    """Keeps each row's best so far. A row starts with blanks, which every candidate beats."""

    def __init__(self, out: Arrays, kind: TopK, columns: int, score_dtype: DType) -> None:
        super().__init__(out)
        self._kind, self._columns = kind, columns
        values = out["values"]
        self._values = values if values.dtype == score_dtype else np.empty(values.shape, score_dtype)
        self._begun = np.zeros(len(values), bool)

    def add(self, extent: Extent, arrays: Arrays) -> None:
        top, bottom, left, right = extent
        values, indices = self._values[top:bottom], self._out["indices"][top:bottom]
        if right - left < self._columns:
            fresh, limits = (
                ~self._begun[top:bottom],
                None if is_float(values.dtype) else np.iinfo(values.dtype),
            )
            values[fresh] = np.nan if limits is None else limits.min if self._kind.largest else limits.max
            indices[fresh], self._begun[top:bottom] = np.iinfo(np.int64).max, True
            arrays = self._kind.best(
                np.hstack([values, arrays["values"]]), np.hstack([indices, arrays["indices"] + left])
            )
        values[...], indices[...] = arrays["values"], arrays["indices"]

    def finish(self) -> None:
        values = self._out["values"]
        values[...] = self._kind.finished({"values": self._values}, values.dtype)["values"]


DENSE = Dense()

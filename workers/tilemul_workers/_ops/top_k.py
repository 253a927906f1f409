"""The kind of output that keeps each row's k best scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul_workers._ops.epilogue import round_once
from tilemul_workers._ops.outputs import (
    Arrays,
    ArrayType,
    Extent,
    Joiner,
    OutputKind,
    Result,
    ResultSpace,
)
from tilemul_workers._ops.ranking import best_positions, in_order, passing, ranks
from tilemul_workers._ops.threshold import SparseJoiner, compressed, sparse_arrays

BLANK = np.iinfo(np.int64).max
"""The index of an empty place in a row. With the worst value beside it, every candidate beats it."""

_KEEPING_SECONDS, _SORTING_SECONDS = 8e-9, 20e-9  # for one candidate, on a Zen 4
_FINISHED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class TopK(OutputKind):
    """A tile gives `values` and `indices`, best first. A row with too few candidates ends in blanks."""

    k: int
    largest: bool = True
    threshold: float | None = None  # a value of the scores' type
    sparse: bool = False  # the result is a sparse matrix
    selects = True

    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        if self.sparse:
            return sparse_arrays(shape, dtype)
        shape = (*shape[:-1], self.kept(shape[-1]))
        return {"values": ArrayType(shape, dtype), "indices": ArrayType(shape, DTYPES["int64"])}

    def select(self, scores: Array, allowed: Array | None = None) -> Arrays:
        indices = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
        kept = passing(scores, allowed, self.threshold, largest=self.largest)
        if kept is not None:
            return self.best(scores.copy(), np.where(kept, indices, BLANK))
        if 2 * self.k <= scores.shape[1]:
            indices = best_positions(ranks(scores, largest=self.largest), self.k)
            scores = np.take_along_axis(scores, indices, 1)
        return self._sorted(scores, indices)

    def best(self, values: Array, indices: Array) -> Arrays:
        """The k best of each row's candidates, sorted. It overwrites the values of blanks."""
        blanks = indices == BLANK
        if blanks.any():
            limits = None if is_float(values.dtype) else np.iinfo(values.dtype)
            values[blanks] = np.nan if limits is None else limits.min if self.largest else limits.max
        return self._sorted(values, indices)

    def _sorted(self, values: Array, indices: Array) -> Arrays:
        order = in_order(ranks(values, largest=self.largest), indices)[:, : self.k]
        where = np.arange(len(values))[:, None], order
        return {"values": values[where], "indices": indices[where]}

    def side_by_side(self, parts: Sequence[tuple[int, Arrays]]) -> Arrays:
        indices = [np.where(x["indices"] == BLANK, BLANK, x["indices"] + left) for left, x in parts]
        return self.best(np.hstack([x["values"] for _, x in parts]), np.hstack(indices))

    def joiner(self, scores: ArrayType, space: ResultSpace) -> Joiner:
        return _TopKJoiner(self, scores, space)

    def kept(self, columns: int) -> int:
        return min(self.k, columns)

    def held(self, columns: int) -> int:
        return min(2 * self.k, columns)

    def seconds(self, rows: int, columns: int) -> float:
        k = self.kept(columns)  # of n scores in random order, about k (1 + log2(n / k)) beat a cutoff
        return k and rows * k * (_SORTING_SECONDS + math.log2(columns / k) * _KEEPING_SECONDS)

    def whole(self, arrays: Arrays, shape: tuple[int, ...], dtype: DType) -> Arrays:
        values, indices = arrays["values"], arrays["indices"]
        if BLANK in indices[:, -1].tolist():
            blanks = indices == BLANK
            values[blanks], indices[blanks] = np.nan if is_float(values.dtype) else 0, -1
        if values.dtype != dtype:
            with np.errstate(over="ignore"):
                values = round_once(values, dtype)
        shape = (*shape[:-1], values.shape[1])
        return {"values": values.reshape(shape), "indices": indices.reshape(shape)}


class _TopKJoiner(Joiner):
    """Keeps each row's best so far, with the scores unrounded."""

    def __init__(self, kind: TopK, scores: ArrayType, space: ResultSpace) -> None:
        out, shape = space.out, (scores.shape[0], kind.kept(space.first.shape[-1]))
        super().__init__(replace(kind, k=shape[1]), scores, space)
        is_final = "values" in out and out["values"].dtype == scores.dtype
        self._values = out["values"] if is_final else space.allocate(shape, scores.dtype)
        self._indices = out["indices"] if "indices" in out else space.allocate(shape, DTYPES["int64"])
        self._begun = np.zeros(shape[0], bool)

    def add(self, extent: Extent, arrays: Arrays) -> None:
        top, bottom, left, right = extent
        values, indices, found = self._values[top:bottom], self._indices[top:bottom], arrays["indices"]
        if right - left < self._scores.shape[1] or found.shape != indices.shape:
            indices[~self._begun[top:bottom]] = BLANK
            arrays = self._kind.side_by_side([(0, {"values": values, "indices": indices}), (left, arrays)])
        values[...], indices[...], self._begun[top:bottom] = arrays["values"], arrays["indices"], True

    def finish(self) -> Result:
        space, (height, k) = self._space, self._indices.shape
        self._indices[~self._begun] = BLANK
        sparse, step = SparseJoiner(False, self._scores, space), max(1, _FINISHED_AT_ONCE // max(k, 1))
        for top in range(0, height if k else 0, step):
            values, indices = self._values[top : top + step], self._indices[top : top + step]
            if self._kind.sparse:
                rows, places = np.nonzero(indices != BLANK)
                entries = compressed(
                    rows, indices[rows, places], values[rows, places], len(values), in_order=False
                )
                sparse.add((top, top + len(values), 0, self._scores.shape[1]), entries)
                continue
            final = self._kind.whole({"values": values, "indices": indices}, values.shape, space.first.dtype)
            space.out["values"][top : top + step] = final["values"]
            if space.picked is not None:
                indices[...] = np.append(space.picked, -1)[indices]
        return sparse.finish() if self._kind.sparse else {}

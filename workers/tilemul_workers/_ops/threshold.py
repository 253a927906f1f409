"""The sparse kind of output: every score that is good enough, however many those are."""

import contextlib
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul._contract.errors import TooLargeError
from tilemul_workers._machine.heap import can_allocate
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
from tilemul_workers._ops.ranking import passing

_WAITING_BYTES = 48 << 20  # then the parts move to the result's own space, which a server keeps on disk


@dataclass(frozen=True)
class Threshold(OutputKind):
    """A tile gives compressed rows with sorted indices: `indptr`, `indices` and `data`."""

    threshold: float | None  # a value of the scores' type. None keeps every candidate
    largest: bool = True
    mirrored: bool = False  # the scores are symmetric, and tiles give only those from the diagonal up
    selects = True
    sparse = True

    def arrays(self, shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
        return sparse_arrays(shape, dtype)

    def select(self, scores: Array, allowed: Array | None = None) -> Arrays:
        kept = passing(scores, allowed, self.threshold, largest=self.largest)
        rows, columns = np.nonzero(np.ones(scores.shape, bool) if kept is None else kept)
        return compressed(rows, columns, scores[rows, columns], len(scores))

    def joiner(self, scores: ArrayType, space: ResultSpace) -> Joiner:
        return SparseJoiner(self.mirrored, scores, space)

    def kept(self, columns: int) -> int:
        return 1  # a tile that finds more than it has room for is cut up


def sparse_arrays(shape: tuple[int, ...], dtype: DType) -> dict[str, ArrayType]:
    """A vector of scores gives a matrix of one row."""
    return {"result": ArrayType((1, *shape)[-2:], dtype, sparse=True)}


def compressed(rows: Array, columns: Array, values: Array, height: int, *, in_order: bool = True) -> Arrays:
    """A tile's sparse output, from entries with their coordinates."""
    if not in_order:
        order = (rows.astype(np.int64) << 32 | columns).argsort()
        columns, values = columns[order], values[order]
    indptr = np.append(0, np.bincount(rows, minlength=height).cumsum())
    return {"indptr": indptr, "indices": columns.astype(np.int32, copy=False), "data": values}


class _Part(NamedTuple):
    """One tile's entries. It lists only the rows that have any, so an empty tile costs nothing."""

    place: tuple[int, int]  # within a row, parts follow each other in this order
    rows: Array
    counts: Array
    indices: Array
    data: Array


class SparseJoiner(Joiner):
    """Keeps each tile's entries until the last has come, and then deals them out to their rows.

    Where memory can be set aside for them all, they go there as they come, and stay if that was in order.
    """

    def __init__(self, mirrored: bool, scores: ArrayType, space: ResultSpace) -> None:
        super().__init__(None, scores, space)
        self._mirrored, self._entries = mirrored, 0
        self._entry_bytes = 4 + space.first.dtype.itemsize
        self._waiting: list[_Part] = []
        self._put_away: list[_Part] = []
        self._waiting_bytes = 0
        self._indices = self._data = np.empty(0)
        if space.allocate is np.empty:  # pages that are never written cost nothing
            with contextlib.suppress(MemoryError):
                self._indices, self._data = [
                    np.empty(space.expected_entries, x) for x in (np.int32, space.first.dtype)
                ]

    def add(self, extent: Extent, arrays: Arrays) -> None:
        top, bottom, left, right = extent
        if self._mirrored:
            rows = np.repeat(np.arange(bottom - top), np.diff(arrays["indptr"]))
            above = arrays["indices"] + left > rows + top
            below = arrays["indices"][above], rows[above], arrays["data"][above]
            self._keep((0, top), left, top, compressed(*below, right - left, in_order=False))
        self._keep((1, left), top, left, arrays)

    def expect(self, entries: int) -> None:
        self._check_room(max(entries, 2 * entries - self._scores.shape[0]) if self._mirrored else entries)

    def _check_room(self, coming: int = 0) -> None:
        """In memory, the result is made while its parts are still there."""
        space, entries = self._space, self._entries + coming
        nbytes, coming_bytes = entries * self._entry_bytes, coming * self._entry_bytes
        is_in_memory = space.allocate is np.empty and entries > len(self._data)
        if space.first.nbytes + nbytes > space.max_bytes:
            limit = f"passed the limit of {space.max_bytes:,} bytes"
        elif is_in_memory and nbytes > _WAITING_BYTES and not can_allocate(nbytes, coming_bytes):
            limit = "needs more memory than this process may have"
        else:
            return
        raise TooLargeError(
            f"the sparse result {limit}, with {entries:,} entries so far; "
            "use a stricter threshold, keep only each row's top_k, or multiply fewer rows"
        )

    def _keep(self, place: tuple[int, int], top: int, left: int, arrays: Arrays) -> None:
        space, indices = self._space, arrays["indices"]
        if not len(indices):
            return
        self._entries += len(indices)
        self._check_room()
        indices = indices + left if left else indices
        indices = indices if space.picked is None else space.picked[indices].astype(np.int32)
        counts = np.diff(arrays["indptr"])
        rows = np.flatnonzero(counts)
        with np.errstate(over="ignore"):
            data = round_once(arrays["data"], space.first.dtype)
        if self._entries <= len(self._data):
            own = slice(self._entries - len(indices), self._entries)
            self._indices[own], self._data[own] = indices, data
            indices, data = self._indices[own], self._data[own]
        self._waiting.append(_Part(place, rows + top, counts[rows], indices, data))
        self._waiting_bytes += len(indices) * self._entry_bytes
        if self._waiting_bytes > _WAITING_BYTES and space.allocate is not np.empty:
            self._make_room()

    def _make_room(self) -> None:
        """Moves the waiting parts into one piece of the result's space."""
        room, used = self._space.allocate((self._waiting_bytes,), DTYPES["uint8"]), 0
        for part in self._waiting:
            moved = []
            for array in (part.indices, part.data):
                moved.append(np.ndarray(array.shape, array.dtype, room, used))
                moved[-1][...], used = array, used + array.nbytes
            self._put_away.append(part._replace(indices=moved[0], data=moved[1]))
        self._waiting, self._waiting_bytes = [], 0

    def finish(self) -> Result:
        (height, width), dtype, _ = self._space.first
        is_in_place = 0 < self._entries <= len(self._data) and all(
            one.rows[-1] < other.rows[0] for one, other in pairwise(self._waiting)
        )
        parts = sorted([*self._put_away, *self._waiting], key=lambda part: part.place, reverse=True)
        self._put_away = self._waiting = []
        indptr = np.zeros(height + 1, np.int64)
        for part in parts:
            indptr[part.rows + 1] += part.counts
        np.cumsum(indptr, out=indptr)
        if is_in_place:
            used = slice(self._entries)
            return {"result": Csr(self._data[used], self._indices[used], indptr, (height, width))}
        if len(parts) == 1:
            return {"result": Csr(parts[0].data, parts[0].indices, indptr, (height, width))}
        data, indices = (self._space.allocate((self._entries,), each) for each in (dtype, DTYPES["int32"]))
        filled = indptr[:-1].copy()
        while parts:  # each is freed as soon as it is copied
            part = parts.pop()
            starts, count = filled[part.rows], len(part.data)
            shifts = starts - (part.counts.cumsum() - part.counts)
            is_one_run = shifts[0] == shifts[-1]
            where = (
                slice(starts[0], starts[0] + count)
                if is_one_run
                else np.repeat(shifts, part.counts) + np.arange(count)
            )
            data[where], indices[where] = part.data, part.indices
            filled[part.rows] += part.counts
        return {"result": Csr(data, indices, indptr, (height, width))}

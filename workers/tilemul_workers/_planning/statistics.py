"""What planning must know of an operand's data. Each takes a pass over it, so stored ones are remembered."""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._operands.operand import Segments
from tilemul_workers._planning.norms import centre, inverse_norms
from tilemul_workers._planning.searches import SearchHistory
from tilemul_workers._product.product import Side

_Fact = TypeVar("_Fact")
_REMEMBERED_BYTES = 256 << 20


def _weight(fact: object) -> int:
    """The bytes that it counts for. The floor keeps their number to some hundreds."""
    return max(getattr(fact, "nbytes", 0), 1 << 20)


def _range(side: Side) -> tuple[int, int]:
    matrix = side.plain
    values = matrix.data if isinstance(matrix, Csr) else matrix
    return int(values.min(initial=0)), int(values.max(initial=0))


def _column_starts(side: Side) -> Array:
    matrix = side.matrix
    assert isinstance(matrix, Csr)
    starts = np.bincount(matrix.indices + 1, minlength=matrix.shape[1] + 1)
    return starts.cumsum(out=starts)


class TermCounts(NamedTuple):
    """How many of a sparse side's lines hold each index of depth."""

    counts: Array
    terms: Array | None = None  # if the depth is huge: the indices that are counted, and one past them all

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes * (1 if self.terms is None else 2)

    def of(self, terms: Array) -> Array:
        if self.terms is None:
            return self.counts.take(terms)
        places = np.searchsorted(self.terms, terms)
        return np.where(self.terms[places] == terms, self.counts[places], 0)


def _term_counts(side: Side) -> TermCounts:
    matrix = side.matrix
    assert isinstance(matrix, Csr)
    if side.transposed:
        return TermCounts(np.diff(matrix.indptr))
    if side.depth <= 4 * len(matrix.indices):
        return TermCounts(np.bincount(matrix.indices, minlength=side.depth))
    terms, counts = np.unique(matrix.indices, return_counts=True)
    return TermCounts(np.append(counts, 0), np.append(terms, np.int32(side.depth)))


def _size_range(side: Side) -> tuple[float, float]:
    assert isinstance(side.matrix, Csr)
    values = side.matrix.data
    sizes = np.abs(values if values.dtype in (np.float32, np.float64) else values.astype(np.float64))
    return float(sizes[sizes != 0].min(initial=1)), float(sizes.max(initial=1))


class Statistics:
    """Finds them, and remembers the most recently used by content."""

    def __init__(self) -> None:
        self.searches, self._lock = SearchHistory(), threading.Lock()
        self._known: OrderedDict[tuple[Hashable, ...], Any] = OrderedDict()

    def _recall(self, side: Side, what: str, find: Callable[[Side], _Fact]) -> _Fact:
        if side.stored_id is None:
            return find(side)
        key = side.stored_id, side.item, side.transposed, what
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return cast(_Fact, self._known[key])
        fact = find(side)
        with self._lock:
            self._known[key] = fact
            while len(self._known) > 1 and sum(map(_weight, self._known.values())) > _REMEMBERED_BYTES:
                self._known.popitem(last=False)
        return fact

    def value_range(self, side: Side) -> tuple[int, int]:
        """Bounds on an integer operand's values, with zero among them. An 8-bit type's own bounds will do."""
        if side.matrix.dtype.itemsize == 1:
            return {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}[side.matrix.dtype.kind]
        segments = dataclasses.replace(side, picked=None).segments
        lows, highs = zip(*(self._recall(each, "range", _range) for each in segments), strict=True)
        return min(lows), max(highs)

    def line_starts(self, side: Side) -> Array:
        """The `indptr` of a sparse side's lines."""
        assert isinstance(side.matrix, Csr)
        return self._recall(side, "columns", _column_starts) if side.transposed else side.matrix.indptr

    def longest_line(self, side: Side) -> int:
        """The most values that a line holds."""
        if not side.is_sparse:
            return side.depth
        return self._recall(side, "longest", lambda _: int(np.diff(self.line_starts(side)).max(initial=0)))

    def term_counts(self, side: Side) -> TermCounts:
        return self._recall(side, "terms", _term_counts)

    def size_range(self, side: Side) -> tuple[float, float]:
        """Bounds on the absolute values of a sparse side, zeros aside. NaN if it holds one."""
        return self._recall(side, "sizes", _size_range)

    def inverse_norms(self, side: Side, dtype: str) -> Array:
        if side.picked is not None and side.stored_id is not None:
            return self.inverse_norms(dataclasses.replace(side, picked=None), dtype)[side.picked]
        find = functools.partial(inverse_norms, dtype=dtype)
        joined = side.matrix.joined_norms if isinstance(side.matrix, Segments) else {}
        if dtype not in joined:
            parts = [self._recall(segment, f"norms {dtype}", find) for segment in side.segments]
            joined[dtype] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined[dtype]

    def bytes_without_norms(self, side: Side, dtype: str) -> int:
        """How much of the side `inverse_norms` would have to read."""
        if isinstance(side.matrix, Segments) and dtype in side.matrix.joined_norms:
            return 0
        return sum(
            each.matrix.nbytes
            for each in (side if side.picked is None else dataclasses.replace(side, picked=None)).segments
            if (each.stored_id, each.item, each.transposed, f"norms {dtype}") not in self._known
        )

    def forget(self, content_id: str) -> None:
        self.searches.forget(content_id)
        with self._lock:
            for key in [key for key in self._known if key[0] == content_id]:
                del self._known[key]

    def centre(self, side: Side) -> Array:
        """The one that it was given, or that of its first segment, so that the side can grow."""
        if isinstance(side.matrix, Segments) and side.matrix.centre is not None:
            return side.matrix.centre
        first = side.segments[0]
        return centre(first) if side.picked is not None else self._recall(first, "centre", centre)

"""What planning must know of an operand's data. Each takes a pass over it, so stored ones are remembered."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._product.product import Side

_Fact = TypeVar("_Fact")
_REMEMBERED_BYTES = 256 << 20


def _weight(fact: object) -> int:
    """The bytes that it counts for. The floor keeps their number to some hundreds."""
    return max(getattr(fact, "nbytes", 0), 1 << 20)


def _range(matrix: Array | Csr) -> tuple[int, int]:
    values = matrix.data if isinstance(matrix, Csr) else matrix
    return int(values.min(initial=0)), int(values.max(initial=0))


def _column_starts(matrix: Csr) -> Array:
    starts = np.bincount(matrix.indices + 1, minlength=matrix.shape[1] + 1)
    return starts.cumsum(out=starts)


class Statistics:
    """Finds them, and remembers the most recently used by content."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: OrderedDict[Hashable, Any] = OrderedDict()

    def _recall(self, side: Side, what: str, find: Callable[[Any], _Fact]) -> _Fact:
        if side.stored_id is None:
            return find(side.matrix)
        key = side.stored_id, side.item, what
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return cast(_Fact, self._known[key])
        fact = find(side.matrix)
        with self._lock:
            self._known[key] = fact
            while len(self._known) > 1 and sum(map(_weight, self._known.values())) > _REMEMBERED_BYTES:
                self._known.popitem(last=False)
        return fact

    def value_range(self, side: Side) -> tuple[int, int]:
        """Bounds on an integer operand's values, with zero among them. An 8-bit type's own bounds will do."""
        if side.matrix.dtype.itemsize == 1:
            return {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}[side.matrix.dtype.kind]
        lows, highs = zip(*(self._recall(each, "range", _range) for each in side.segments), strict=True)
        return min(lows), max(highs)

    def line_starts(self, side: Side) -> Array:
        """The `indptr` of a sparse side's lines."""
        assert isinstance(side.matrix, Csr)
        return self._recall(side, "columns", _column_starts) if side.transposed else side.matrix.indptr

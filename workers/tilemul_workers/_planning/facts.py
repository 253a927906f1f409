"""What planning must know of an operand's data. Each takes a pass over it, so stored ones are remembered."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from tilemul._contract.content_id import content_id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._product.product import Side

_Fact = TypeVar("_Fact")
_REMEMBERED_BYTES = 256 << 20


def _weight(fact: object) -> int:
    """At least so much that only some hundreds are kept."""
    return max(getattr(fact, "nbytes", 0), 1 << 20)


def _column_starts(matrix: Csr) -> Array:
    starts = np.bincount(matrix.indices + 1, minlength=matrix.shape[1] + 1)
    return starts.cumsum(out=starts)


class Facts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: OrderedDict[Hashable, Any] = OrderedDict()

    def _recall(self, side: Side, what: str, find: Callable[[], _Fact]) -> _Fact:
        if side.stored_id is None:
            return find()
        key = side.stored_id, side.item, what
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return cast(_Fact, self._known[key])
        fact = find()
        with self._lock:
            self._known[key] = fact
            while len(self._known) > 1 and sum(map(_weight, self._known.values())) > _REMEMBERED_BYTES:
                self._known.popitem(last=False)
        return fact

    def value_range(self, side: Side) -> tuple[int, int]:
        """Bounds on an integer operand's values, with zero among them. An 8-bit type's own bounds will do."""
        values = side.matrix.data if isinstance(side.matrix, Csr) else side.matrix
        if values.itemsize == 1:
            return {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}[values.dtype.kind]
        return self._recall(side, "range", lambda: (int(values.min(initial=0)), int(values.max(initial=0))))

    def line_starts(self, side: Side) -> Array | None:
        """For a sparse side, the `indptr` of its lines."""
        matrix = side.matrix
        if not isinstance(matrix, Csr):
            return None
        if not side.flipped:
            return matrix.indptr
        return self._recall(side, "columns", lambda: _column_starts(matrix))


def identify(side: Side) -> str:
    return side.stored_id or content_id(side.matrix)

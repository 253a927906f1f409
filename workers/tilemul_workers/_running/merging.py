"""Small products against one stored matrix share a pass over it.

Their inline sides become one taller side. No sum depends on which other lines are there, so no bit changes.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tilemul_workers._ops.mask import stacked
from tilemul_workers._ops.outputs import Result
from tilemul_workers._product.product import Product
from tilemul_workers._running.keys import inline_side
from tilemul_workers._running.run import Run

SMALL_OPERATIONS = 2e10
_MAX_LINES = 96  # past this, the pass over the stored matrix is already a small share of the time


class MergeQueue:
    """Small runs that wait, oldest first. No step costs more as the queue grows. Its user holds a lock."""

    def __init__(self) -> None:
        self._keys: OrderedDict[Run, Hashable | None] = OrderedDict()
        self._alike: dict[Hashable, OrderedDict[Run, None]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def runs(self) -> list[Run]:
        return list(self._keys)

    def add(self, run: Run, key: Hashable | None) -> None:
        self._keys[run] = key
        if key is not None:
            self._alike.setdefault(key, OrderedDict())[run] = None

    def take(self) -> tuple[list[Run], Hashable | None]:
        """The oldest run and those that can merge with it, and their merge key."""
        oldest, key = self._keys.popitem(last=False)
        taken = [oldest]
        if key is None:
            return taken, key
        alike = self._alike[key]
        del alike[oldest]
        lines, operations = (
            (inline_side(oldest.product).lines, oldest.product.operations) if alike else (0, 0)
        )
        while alike:
            run = next(iter(alike))
            lines += inline_side(run.product).lines
            operations += run.product.operations
            if lines > _MAX_LINES or operations > SMALL_OPERATIONS:
                return taken, key
            del alike[run], self._keys[run]
            taken.append(run)
        del self._alike[key]
        return taken, key


def merge(products: Sequence[Product]) -> Product:
    """One product with the inline lines of all these, which have the same merge key."""
    first, sides = products[0], [inline_side(product) for product in products]
    lines, zero_point = np.concatenate([side.dense for side in sides]), None
    if any(side.zero_point is not None for side in sides):
        zero_point = np.concatenate(
            [np.broadcast_to(0 if side.zero_point is None else side.zero_point, side.lines) for side in sides]
        )
    tall = dataclasses.replace(sides[0], matrix=lines, transposed=False, zero_point=zero_point)
    a, b = (tall, first.b) if sides[0] is first.a else (first.a, tall)
    mask = stacked([product.mask for product in products], [side.lines for side in sides], b.lines)
    merged = first.with_sides(a, b, mask=mask)
    if zero_point is None:
        return merged
    # Its options make its replay key.
    options = first.options.model_copy(update={f"{tall.name}_zero_point": zero_point})
    return dataclasses.replace(merged, options=options)


def split(products: Sequence[Product], merged: Result) -> list[Result]:
    """Each product's own result."""
    first = products[0]
    axis = int(inline_side(first) is not first.a)
    edges = accumulate((inline_side(product).lines for product in products), initial=0)
    return [
        product.shaped(first.output_kind.part(merged, slice(*own), axis))
        for product, own in zip(products, pairwise(edges), strict=True)
    ]

"""Small products against one stored matrix as one product, which takes a single pass over it.

Their unstored sides become one taller side. No sum depends on which other lines are there, so no bit changes.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tilemul_workers._operands.dense import DenseSide
from tilemul_workers._operands.operand import Operand
from tilemul_workers._operands.side import Side
from tilemul_workers._ops.mask import stacked
from tilemul_workers._ops.outputs import Result
from tilemul_workers._planning.cache_policy import is_settled
from tilemul_workers._product.product import Product


def unstored_side(product: Product) -> Side[Any]:
    """The side that came with the request, beside a stored one."""
    return product.b if product.a.is_reused else product.a


def batch_key(product: Product) -> Hashable | None:
    """Equal for products that differ only in their unstored lines, and those lines' masks and zero points."""
    unstored, epilogue, kind = unstored_side(product), product.epilogue, product.output_kind
    stored, axis = (product.b, 0) if unstored is product.a else (product.a, 1)
    if (
        not (stored.is_reused and is_settled(stored))
        or unstored.is_reused
        or not isinstance(unstored, DenseSide)
    ):
        return None
    if (
        product.batch
        or (kind.selects and axis)
        or any(x.shape[axis] != 1 for x in epilogue.channels().values())
    ):
        return None
    zero_point = None if stored.zero_point is None else stored.zero_point.tobytes()
    return product.signature, stored.name, stored.key(), axis, zero_point, kind, epilogue.key()


def combine(products: Sequence[Product]) -> Product:
    """One product with the unstored lines of all these, which have the same key."""
    first, sides = products[0], [unstored_side(product) for product in products]
    lines, zero_point = np.concatenate([x.matrix.T if x.transposed else x.matrix for x in sides]), None
    if any(side.zero_point is not None for side in sides):
        zero_point = np.concatenate(
            [np.broadcast_to(0 if side.zero_point is None else side.zero_point, side.lines) for side in sides]
        )
    tall = DenseSide(sides[0].name, Operand(lines), lines, False, "never", zero_point)
    a, b = (tall, first.b) if sides[0] is first.a else (first.a, tall)
    mask = stacked([product.mask for product in products], [side.lines for side in sides], b.lines)
    return first.with_sides(a, b, (a.lines, b.lines), first.epilogue, mask)


def split(products: Sequence[Product], combined: Result) -> list[Result]:
    """Each product's own result."""
    first = products[0]
    axis = int(unstored_side(first) is not first.a)
    edges = accumulate((unstored_side(product).lines for product in products), initial=0)
    return [
        product.shaped(first.output_kind.part(combined, slice(*own), axis))
        for product, own in zip(products, pairwise(edges), strict=True)
    ]

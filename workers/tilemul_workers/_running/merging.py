"""Small products against one stored matrix share a pass over it.

Their inline sides become one taller side. No sum depends on which other lines are there, so no bit changes.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._product.product import Product, Side

MAX_LINES = 96
"""Past this, the pass over the stored matrix is already a small share of the time."""


def inline_side(product: Product) -> Side:
    return product.b if product.a.stored_id else product.a


def merge_key(product: Product) -> Hashable | None:
    """Products with equal keys can merge. None: this one runs alone."""
    inline, epilogue, options = inline_side(product), product.epilogue, product.options
    stored, axis = (product.b, 0) if inline is product.a else (product.a, 1)
    channels = epilogue.channels()
    if (
        stored.stored_id is None
        or stored.policy not in ("auto", "always")
        or inline.stored_id is not None
        or inline.is_reused
        or inline.is_sparse
        or (product.top_k and axis)
        or (inline.zero_point is not None and inline.zero_point.size != 1)
        or any(values.shape[axis] != 1 for values in channels.values())
    ):
        return None
    zero_points = [
        None if side.zero_point is None else side.zero_point.tobytes() for side in (inline, stored)
    ]
    return (
        (stored.stored_id, stored.flipped, axis, inline.matrix.dtype, *zero_points),
        (product.top_k, options.mode, options.kernel, options.traversal),
        # By their spelling, since the two zeros are equal but clamp to different bits.
        (epilogue.out_dtype, epilogue.out_zero_point, repr(epilogue.low), repr(epilogue.high)),
        tuple((name, values.tobytes()) for name, values in channels.items()),
    )


def merge(products: Sequence[Product]) -> Product:
    first = products[0]
    lines = np.concatenate([inline_side(product).dense for product in products])
    tall = dataclasses.replace(inline_side(first), matrix=lines, flipped=False)
    return (
        first.with_sides(tall, first.b) if inline_side(first) is first.a else first.with_sides(first.a, tall)
    )


def split(products: Sequence[Product], merged: dict[str, Array]) -> list[dict[str, Array]]:
    by_rows = inline_side(products[0]) is products[0].a
    edges = accumulate((inline_side(product).lines for product in products), initial=0)
    return [
        {
            name: np.ascontiguousarray(array[start:stop] if by_rows else array[:, start:stop]).reshape(
                product.outputs[name].shape
            )
            for name, array in merged.items()
        }
        for product, (start, stop) in zip(products, pairwise(edges), strict=True)
    ]

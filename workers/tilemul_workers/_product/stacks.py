"""Breaks a product of stacks into steps that can be planned.

Against one matrix, a stack is just more rows. Otherwise a step takes many items, which C loops over. Large
stored items go one to a step, so that each has its own shards in the cache.
"""

import math
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._engine import layouts
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._operands.dense import DenseSide
from tilemul_workers._operands.operand import Operand
from tilemul_workers._operands.side import Side
from tilemul_workers._product.product import Product

_STEP_BYTES = 16 << 20
_STEP_OPERATIONS = 2e9
_CACHED_ITEM_BYTES = 256 << 10  # a smaller item is packed in less time than a step of its own takes


def items_in_a_step(product: Product) -> int:
    """How many of a stack's items one step takes."""
    a, b, items = product.a, product.b, product.items
    if _is_more_rows(product) or not (a.lines and b.lines and items):
        return items or 1
    b_bytes = b.lines * b.depth * b.matrix.dtype.itemsize
    if (
        not (isinstance(a, DenseSide) and isinstance(b, DenseSide))
        or a.depth > GROUP_DEPTH
        or (b.is_reused and b_bytes > _CACHED_ITEM_BYTES)
    ):
        return 1
    item_bytes = a.lines * (a.depth * a.matrix.dtype.itemsize + b.lines * product.epilogue.out_dtype.itemsize)
    operations = 2 * a.lines * b.lines * a.depth
    return int(min(_STEP_BYTES / (item_bytes + b_bytes), _STEP_OPERATIONS / (operations or 1))) or 1


def step(product: Product, items: range) -> Product:
    """The product of as many items as `items_in_a_step` allows. Its sides have 2 or 3 dimensions."""
    a, b, batch, epilogue, mask = product.a, product.b, product.batch, product.epilogue, product.mask
    count, is_whole = len(items), len(items) == product.items
    shape = product.shape if is_whole else (count * a.lines, b.lines)
    if not (count and a.lines and b.lines):
        return product.with_sides(_without_lines(a), _without_lines(b), (0, 0), epilogue, None)
    if _is_more_rows(product):
        if product.options.channel_axis == 0:
            epilogue = epilogue.part(np.tile(np.arange(a.lines), count), slice(None))
        return product.with_sides(_as_rows(a), _item(b, batch, 0), shape, epilogue, mask)
    if count == 1:
        return product.with_sides(_item(a, batch, items[0]), _item(b, batch, items[0]), shape, epilogue, mask)
    return product.with_sides(
        _items(a, batch, items), _items(b, batch, items), shape, epilogue, mask, (count,)
    )


def _is_more_rows(product: Product) -> bool:
    return math.prod(product.b.batch) == 1 and isinstance(product.a, DenseSide)


def _lines(side: Side[Any]) -> Array:
    assert isinstance(side, DenseSide)
    return side.dense


def _as_rows(side: Side[Any]) -> DenseSide:
    """A side whose lines are those of all its items in turn."""
    times, zero = math.prod(side.batch), side.zero_point
    zero = zero if zero is None or zero.size == 1 else np.tile(zero, times)
    rows = _lines(side)
    if rows.size and not rows.flags.c_contiguous and rows.mT.flags.c_contiguous:  # NumPy transposes slowly
        rows = layouts.pack(rows.mT.reshape(-1, side.lines), (side.depth, side.lines), transpose_inner=True)
    rows = rows.reshape(times * side.lines, side.depth)
    # No item has this place, so its shards stay apart from the items', and from the other transposition's.
    place = -1, side.transposed
    return DenseSide(side.name, side.operand, rows, False, side.policy, zero, place)


def _item(side: Side[Any], batch: tuple[int, ...], number: int) -> Side[Any]:
    if side.matrix.ndim == 2:
        return side
    own_batch = side.batch
    index = np.unravel_index(number, batch)[-len(own_batch) :]
    own = tuple(int(at) % size for at, size in zip(index, own_batch, strict=True))
    return DenseSide(
        side.name, side.operand, side.matrix[own], side.transposed, side.policy, side.zero_point, own
    )


def _items(side: Side[Any], batch: tuple[int, ...], items: range) -> DenseSide:
    """Some items of a side, broadcast to the batch, along one axis. They are not cached."""
    stack = _lines(side)
    if stack.shape[:-2] != batch:
        stack = np.broadcast_to(stack, (*batch, side.lines, side.depth))
    if len(batch) == 1:
        stack = stack[items.start : items.stop]
    elif stack.flags.c_contiguous or stack.mT.flags.c_contiguous:
        stack = stack.reshape(math.prod(batch), side.lines, side.depth)[items.start : items.stop]
    else:
        stack = stack[np.unravel_index(np.arange(items.start, items.stop), batch)]
    return DenseSide(side.name, Operand(stack), stack, False, "never", side.zero_point)


def _without_lines(side: Side[Any]) -> Side[Any]:
    empty: Any = np.empty((0, 0), side.matrix.dtype)
    if side.is_sparse:
        empty = Csr(empty.ravel(), np.empty(0, np.int32), np.zeros(1, np.int64), (0, 0))
    return (type(side) if side.is_sparse else DenseSide)(side.name, Operand(empty), empty, False, "never")

"""Breaks a product of stacks into products of plain matrices.

Against one matrix, a stack is just more rows. Otherwise large items run one by one, with their own shards in
the cache, and small ones are laid side by side, many to a tile.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilemul._dtypes import Array
from tilemul_service._compute.product import Product, Side
from tilemul_workers._epilogue import Epilogue
from tilemul_workers._schemes import GROUP_DEPTH
from tilemul_workers._types import round_up

_TILE_BYTES = 4 << 20
_TILE_OPERATIONS = 2e9
_PANEL_LINES = 16


class Step(NamedTuple):
    rows: slice  # of the result, seen as one tall matrix
    make: Callable[[], Product]  # late, since it may copy


def _repeated(epilogue: Epilogue, rows: int, times: int) -> Epilogue:
    return epilogue.part(np.tile(np.arange(rows), times), slice(None)) if epilogue.channels() else epilogue


def _tall(side: Side, lines: Array, times: int) -> Side:
    """A side whose lines are those of several items in turn."""
    zero = side.zero_point
    zero = zero if zero is None or zero.size == 1 else np.tile(zero, times)
    matrix = lines.reshape(times * side.lines, side.depth)
    # The marker keeps its shards apart from those of the same stack taken with the other transposition.
    return dataclasses.replace(side, matrix=matrix, flipped=False, zero_point=zero, item=(-1, side.flipped))


def _item(side: Side, index: tuple[int, ...]) -> Side:
    if not side.batch:
        return side
    own = tuple(int(at) % size for at, size in zip(index[-len(side.batch) :], side.batch, strict=True))
    assert isinstance(side.matrix, np.ndarray)
    return dataclasses.replace(side, matrix=side.matrix[own], item=own)


def _gather(side: Side, batch: tuple[int, ...], items: range) -> Array:
    stack = np.broadcast_to(side.dense, (*batch, side.lines, side.depth))
    gathered: Array = stack[np.unravel_index(np.arange(items.start, items.stop), batch)]
    return gathered


def _side_by_side(product: Product, items: range) -> Product:
    a, b = (dataclasses.replace(side, stored_id=None, policy="never") for side in (product.a, product.b))
    padded = np.zeros((len(items), round_up(b.lines, _PANEL_LINES), b.depth), b.matrix.dtype)
    padded[:, : b.lines] = _gather(b, product.batch, items)
    tall = _tall(a, _gather(a, product.batch, items), len(items))
    plain = product.with_sides(tall, b, _repeated(product.epilogue, a.lines, len(items)))
    wide = dataclasses.replace(b, matrix=padded.reshape(len(items) * padded.shape[1], b.depth), flipped=False)
    return dataclasses.replace(plain, b=wide, items=len(items), item_columns=b.lines)


def _items_in_a_tile(product: Product) -> int:
    a, b = product.a, product.b
    if a.is_sparse or b.is_sparse or a.depth > GROUP_DEPTH:
        return 1
    columns = round_up(b.lines, _PANEL_LINES)
    item_bytes = 8 * ((a.lines + columns) * a.depth + a.lines * columns)
    return max(
        1, int(min(_TILE_BYTES / item_bytes, _TILE_OPERATIONS / (2 * a.lines * columns * max(a.depth, 1))))
    )


def steps(product: Product) -> list[Step]:
    a, b, count = product.a, product.b, math.prod(product.batch)
    if not product.batch:
        return [Step(slice(None), lambda: product)]
    origin = (0,) * len(product.batch)
    if not product.result_bytes:
        empty = [
            dataclasses.replace(side, matrix=np.empty((0, side.depth), side.matrix.dtype), flipped=False)
            for side in (a, b)
        ]
        return [Step(slice(0), lambda: product.with_sides(empty[0], empty[1]))]
    if math.prod(b.batch) == 1 and not a.is_sparse:
        epilogue = _repeated(product.epilogue, a.lines, count)
        return [
            Step(
                slice(None), lambda: product.with_sides(_tall(a, a.dense, count), _item(b, origin), epilogue)
            )
        ]

    def step(items: range) -> Step:
        def make() -> Product:
            if len(items) > 1:
                return _side_by_side(product, items)
            index = tuple(map(int, np.unravel_index(items.start, product.batch)))
            return product.with_sides(_item(a, index), _item(b, index))

        return Step(slice(items.start * a.lines, items.stop * a.lines), make)

    each = _items_in_a_tile(product)
    return [step(range(start, min(start + each, count))) for start in range(0, count, each)]

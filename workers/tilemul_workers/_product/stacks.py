"""Breaks a product of stacks into products of plain matrices.

Against one matrix, a stack is just more rows. Otherwise large items run one by one, with their own shards in
the cache, and small ones are laid side by side, many to a tile.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._product.product import Product, Side

_TILE_BYTES = 4 << 20
_TILE_OPERATIONS = 2e9
_PANEL_LINES = 16


class Step(NamedTuple):
    """A product of two plain matrices that gives some rows of a stack's result."""

    rows: slice  # of the result, seen as one tall matrix
    product: Product


def _repeated(epilogue: Epilogue, rows: int, times: int) -> Epilogue:
    return epilogue.part(np.tile(np.arange(rows), times), slice(None)) if epilogue.channels() else epilogue


def _tall(side: Side, lines: Array, times: int) -> Side:
    """A side whose lines are those of several items in turn."""
    zero = side.zero_point
    zero = zero if zero is None or zero.size == 1 else np.tile(zero, times)
    matrix = lines.reshape(times * side.lines, side.depth)
    # The marker keeps its shards apart from those of the same stack taken with the other transposition.
    return dataclasses.replace(
        side, matrix=matrix, transposed=False, zero_point=zero, item=(-1, side.transposed)
    )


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
    plain = product.with_sides(tall, b, epilogue=_repeated(product.epilogue, a.lines, len(items)))
    wide = dataclasses.replace(
        b, matrix=padded.reshape(len(items) * padded.shape[1], b.depth), transposed=False
    )
    return dataclasses.replace(plain, b=wide, items=len(items), item_columns=b.lines)


def _items_in_a_tile(product: Product) -> int:
    a, b = product.a, product.b
    if a.is_sparse or b.is_sparse or a.depth > GROUP_DEPTH or product.options.metric == "cosine":
        return 1
    columns = round_up(b.lines, _PANEL_LINES)
    item_bytes = 8 * ((a.lines + columns) * a.depth + a.lines * columns)
    return max(
        1, int(min(_TILE_BYTES / item_bytes, _TILE_OPERATIONS / (2 * a.lines * columns * max(a.depth, 1))))
    )


def _without_lines(side: Side) -> Side:
    return dataclasses.replace(
        side, matrix=np.empty((0, 0), side.matrix.dtype), zero_point=None, stored_id=None, picked=None
    )


class Steps:
    """A product's steps. A stack may have millions, and each may copy, so they are made on demand."""

    def __init__(self, product: Product) -> None:
        self._product, self._items = product, math.prod(product.batch)
        self._is_tall = math.prod(product.b.batch) == 1 and not product.a.is_sparse
        is_whole = not product.batch or not product.result_bytes or self._is_tall
        self._each = max(self._items, 1) if is_whole else _items_in_a_tile(product)
        self.count = max(1, ceil_div(self._items, self._each))

    def step(self, number: int) -> Step:
        product, a, b = self._product, self._product.a, self._product.b
        items = range(number * self._each, min((number + 1) * self._each, self._items))
        rows = slice(items.start * a.lines, items.stop * a.lines)
        if not product.result_bytes:
            return Step(rows, product.with_sides(_without_lines(a), _without_lines(b), mask=None))
        if not product.batch:
            return Step(rows, product)
        index = tuple(map(int, np.unravel_index(items.start, product.batch)))
        if self._is_tall:
            epilogue = _repeated(product.epilogue, a.lines, len(items))
            return Step(
                rows, product.with_sides(_tall(a, a.dense, len(items)), _item(b, index), epilogue=epilogue)
            )
        if len(items) > 1:
            return Step(rows, _side_by_side(product, items))
        return Step(rows, product.with_sides(_item(a, index), _item(b, index)))

"""A tile in plain NumPy: the specification of the kernels, and what serves where none were compiled.

Its integers are exact too. Its float sums follow the order of NumPy's BLAS, so their bits may differ.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.quantized import Quantized, grouped, sum_rounded_once
from tilemul_workers._engine.forms import CsrRows, unpack_shard
from tilemul_workers._engine.groups import BYTE_GROUP
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.distances import distances
from tilemul_workers._ops.epilogue import Epilogue, finish
from tilemul_workers._ops.outputs import Arrays

# float64 holds a group's 8-bit sums exactly, and BLAS is far faster than NumPy's integer loop.
_COMPUTES_IN = {"float32": np.float32, "float64": np.float64, "int32": np.float64, "int128": object}


def sums_dtype(sums: str, epilogue: Epilogue) -> type:
    """The type to sum in. A cosine takes float64, so that the order hardly matters."""
    return np.float64 if sums == "float32" and epilogue.row_norm is not None else _COMPUTES_IN[sums]


def finish_in_any_order(sums: Array, epilogue: Epilogue, depth: int) -> Array:
    """As `finish`. The lines' cosines with themselves become the least that any order could make them."""
    if epilogue.row_norm is None or epilogue.integer_sums:
        return finish(sums, epilogue)
    dtype = epilogue.row_norm.dtype
    least = np.full((1, 1), 1 - 3 * float(np.finfo(dtype).eps) - depth * 2.0**-52, dtype)
    return finish(sums.astype(dtype), replace(epilogue, row_self=least, column_self=least))


def _without(lines: Array, zero: Array | None, dtype: type) -> Array:
    return lines.astype(dtype, copy=False) if zero is None else lines.astype(dtype) - zero.astype(dtype)


def _sparse_sums(narrow: CsrRows, wide: Array) -> Array:
    sums = np.zeros((len(narrow.indptr) - 1, len(wide)), wide.dtype)
    entries = slice(narrow.indptr[0], narrow.indptr[-1])
    rows = np.repeat(np.arange(len(sums)), np.diff(narrow.indptr))
    data = narrow.data[entries].astype(wide.dtype)
    for column, line in zip(sums.T, wide, strict=True):
        np.add.at(column, rows, data * line[narrow.indices[entries]])
    return sums


def _quantized_rows(rows: Array, size: int) -> tuple[Array, Array]:
    """Each group's integers, as (rows, groups, values), and its scale."""
    values = grouped(rows, size)
    scales = np.abs(values).max(axis=2, keepdims=True) / np.float32(127)
    scales[np.isinf(scales)] = np.nan
    return np.where(scales > 0, np.rint(values / scales).clip(-127, 127), 0), scales


def _group_sums(rows: Array, weights: Quantized) -> Array:
    """The sums of quantized activations. Each group's is exact, and is added by a fused multiply-add."""
    size = min(weights.group_size or BYTE_GROUP, BYTE_GROUP)
    integers, scales = _quantized_rows(rows, size)
    values, totals = grouped(weights.values, size), np.zeros((len(rows), len(weights)), np.float32)
    for number in range(integers.shape[1]):
        own, group = integers[:, number], number * size // (weights.group_size or weights.inputs)
        zero = 0 if weights.zero_points is None else weights.zero_points[:, [group]]
        terms = [(own @ (values[:, number] - zero).T, weights.scales)]
        if weights.offsets is not None:
            terms.append((own.sum(axis=1, keepdims=True), weights.offsets))
        for exact, factors in terms:
            scale = scales[:, number] * factors[:, group]
            totals = sum_rounded_once(exact.astype(np.float64) * scale, totals)
    return totals


def _sums(tile: Tile, buffers: Sequence[Array]) -> Array:
    """The sums or distances of narrow lines by wide lines. A stack has a first axis for its items."""
    dtype, epilogue = sums_dtype(SCHEMES[tile.scheme].sums, tile.epilogue), tile.epilogue
    shards = [unpack_shard(*shard) for shard in zip(tile.wide, buffers[1:], strict=True)]
    if SCHEMES[tile.scheme].kind == "groups":
        parts = [_group_sums(tile.narrow_lines(buffers[0]), weights) for weights in shards]
        return np.concatenate(parts, axis=1)[:, tile.columns.start : tile.columns.stop]
    lines = np.concatenate([np.asarray(shard) for shard in shards])
    column_zero = None if epilogue.column_zero is None else epilogue.column_zero.T
    wide = _without(lines[..., tile.columns.start : tile.columns.stop, :], column_zero, dtype)
    narrow = tile.narrow_lines(buffers[0])
    if isinstance(narrow, CsrRows):
        return _sparse_sums(narrow, wide)
    narrow = _without(narrow, epilogue.row_zero, dtype)
    if not SCHEMES[tile.scheme].differences:
        dots: Array = np.matmul(narrow, wide.mT)
        return dots if epilogue.prior is None else epilogue.prior + dots
    sums = np.stack(
        [np.square(narrow[..., [row], :] - wide).sum(axis=-1) for row in range(len(tile.rows))], -2
    )
    if not epilogue.takes_root:
        return sums
    return distances(sums, lambda *at: narrow[at[:-1]] - wide[(*at[:-2], at[-1])])


class ReferenceJob:
    """A tile bound on the NumPy device, which has nothing to prepare."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: object) -> None:
        pass

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        with np.errstate(all="ignore"):
            scores = finish_in_any_order(_sums(tile, buffers), tile.epilogue, tile.depth)
        scores = np.ascontiguousarray(scores.T if tile.transposed else scores).reshape(tile.result_shape)
        if out is not None:
            out[...] = scores
        return tile.select(scores if out is None else out)

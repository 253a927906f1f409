"""A tile in plain NumPy: the specification of the kernels, and what serves where none were compiled.

Its integers are exact too. Its float sums follow the order of NumPy's BLAS, so their bits may differ.
"""

from collections.abc import Sequence

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import CsrRows, unpack_shard
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import finish
from tilemul_workers._ops.outputs import Arrays

# float64 holds a group's 8-bit sums exactly, and BLAS is far faster than NumPy's integer loop.
_COMPUTES_IN = {"float32": np.float32, "float64": np.float64, "int32": np.float64, "int128": object}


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


def _sums(tile: Tile, buffers: Sequence[Array]) -> Array:
    """Narrow lines by wide lines. A stack has a first axis for its items."""
    dtype, epilogue = _COMPUTES_IN[SCHEMES[tile.scheme].sums], tile.epilogue
    lines = np.concatenate([unpack_shard(*shard) for shard in zip(tile.wide, buffers[1:], strict=True)])
    column_zero = None if epilogue.column_zero is None else epilogue.column_zero.T
    wide = _without(lines[..., tile.columns.start : tile.columns.stop, :], column_zero, dtype)
    narrow = tile.narrow_lines(buffers[0])
    if isinstance(narrow, CsrRows):
        return _sparse_sums(narrow, wide)
    narrow = _without(narrow, epilogue.row_zero, dtype)
    if not SCHEMES[tile.scheme].differences:
        return np.matmul(narrow, wide.mT)  # type: ignore[no-any-return]
    return np.stack(
        [np.square(narrow[..., [row], :] - wide).sum(axis=-1) for row in range(len(tile.rows))], -2
    )


class ReferenceJob:
    """A tile bound on the NumPy device, which has nothing to prepare."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: object) -> None:
        pass

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        with np.errstate(all="ignore"):
            scores = finish(_sums(tile, buffers), tile.epilogue)
        scores = np.ascontiguousarray(scores.T if tile.transposed else scores).reshape(tile.result_shape)
        if out is not None:
            out[...] = scores
        return tile.select(scores if out is None else out)

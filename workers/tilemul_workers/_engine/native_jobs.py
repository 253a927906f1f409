"""The native jobs of dense and of sparse rows. Each reads the narrow side its own way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.binding import NativeJob, type_code
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.blocks import dense_blocks, row_major_lines, shares_depth, sparse_blocks
from tilemul_workers._engine.forms import copy_rows
from tilemul_workers._engine.native import address
from tilemul_workers._engine.tile import Tile

_MOST_ROWS_ACROSS_LINES = 16  # so few read whole row-major lines, in the order in which they lie
_MIN_ENTRIES_PER_RUN = 12  # a row's chain pauses once a run, which so many entries must pay for


def _spread(values: Array | None, count: int, dtype: str) -> Array:
    """One value a line, padded so that a strip of panels may read past the last."""
    spread = np.zeros(count + 16, dtype)
    if values is not None:
        spread[:count] = values.ravel()
    return spread


class RowsJob(NativeJob):
    """A job whose kernel reads dense rows against panels."""

    def _set_rows(self, rows: Array) -> Array:
        """Points the job at these rows, or at a copy that it can read. Gives whichever it took."""
        job, strides = self.struct, rows.strides
        if strides[-1] != rows.itemsize or not rows.flags.aligned:
            if strides[-1] and self._kernel.scheme.transposes_rows(rows.dtype) and not job.grouping.bits:
                job.depth_stride = strides[-1]
            else:
                rows = rows.copy() if rows.ndim > 2 else copy_rows(rows, np.empty(rows.shape, rows.dtype))
                strides = rows.strides
        job.narrow = address(rows)
        job.narrow_stride = strides[-2]
        job.narrow_type = type_code(rows.dtype)
        return rows


class DenseJob(RowsJob):
    """Dense rows against panels, quantized weights, an unpacked side, or a search's originals."""

    def _set_up(self, tile: Tile) -> None:
        blocks, self.struct.most_threads = dense_blocks(self._kernel, tile, self._pool.threads)
        self._set_blocks(blocks)
        self.struct.shares_depth = shares_depth(self._kernel, tile)
        if self._shards and "rows" in tile.wide[0].parts:
            self.struct.row_major_lines = row_major_lines(self._kernel, tile.depth)
        if grouping := tile.wide[0].grouping:
            self.struct.grouping = grouping.native()
        # That instruction moves the rows by 128, as a zero point.
        self._signed = self._kernel.instruction == "s8_quads" and not grouping

    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> object:
        rows, epilogue, wide = self._set_rows(tile.narrow_lines(buffers[0])), tile.epilogue, None
        if tile.diagonal is not None:
            self.struct.is_triangular, self.struct.diagonal = True, tile.diagonal
        if not self._shards:
            job, wide = self.struct, buffers[1] if buffers[1].flags.aligned else buffers[1].copy()
            *item_stride, line_stride, depth_stride = wide.strides
            job.unpacked = address(wide), line_stride, depth_stride, sum(item_stride)
            job.items, job.narrow_item_stride = tile.items, rows.strides[0]
            job.columns, job.depth = len(tile.columns), wide.shape[-1]
            is_row_major = (line_stride, depth_stride) == (job.depth * wide.itemsize, wide.itemsize)
            if is_row_major and len(tile.rows) <= _MOST_ROWS_ACROSS_LINES and wide.itemsize > 1:
                job.row_major_lines = row_major_lines(self._kernel, job.depth)
        if epilogue.row_zero is None and epilogue.column_zero is None and not self._signed:
            return rows, wide
        return rows, wide, self._set_zero_points(tile, rows)

    def _set_zero_points(self, tile: Tile, rows: Array) -> object:
        epilogue, native, height = tile.epilogue, self._steps, len(tile.rows)
        column_zero = _spread(epilogue.column_zero, len(tile.columns), self._kernel.scheme.sums)
        native.column_zero = address(column_zero)
        if self._kernel.scheme.sums != "int32":
            return column_zero
        row_zero, rest = (
            _spread(epilogue.row_zero, height, "int32")[:height],
            np.zeros(rows.shape[:-1], np.int32),
        )
        if epilogue.column_zero is not None:
            rows.sum(axis=-1, dtype=np.int32, out=rest)
        rest -= row_zero * rows.shape[-1]
        row_zero -= 128 * self._signed
        native.row_zero, native.row_rest = address(row_zero), address(rest)
        return column_zero, row_zero, rest


class SparseJob(NativeJob):
    """Compressed rows against their dense partner. Its blocks follow the rows' entries."""

    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> None:
        job, lines, shard = self.struct, tile.narrow_lines(buffers[0]), tile.wide[0]
        job.narrow, job.indices, job.indptr = map(address, lines)
        job.cut_rows = len(tile.rows)
        job.entries = int(lines.indptr[-1])
        run_depth = cache_sizes().private_bytes // 4 // (shard.panel_lines * lines.data.itemsize)
        per_row = int(lines.indptr[-1] - lines.indptr[0]) / (len(lines.indptr) - 1)
        if run_depth >= shard.depth or per_row * run_depth >= _MIN_ENTRIES_PER_RUN * shard.depth:
            job.sparse_run_depth = run_depth
        self._set_blocks(
            sparse_blocks(self._kernel, tile.wide, lines.indptr, tile.columns, self._pool.threads)
        )

"""The native jobs of dense and of sparse rows. Each reads the narrow side its own way."""

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.binding import NativeJob, type_code
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.blocks import dense_blocks, sparse_blocks, turned_lines
from tilemul_workers._engine.forms import CsrRows, copy_rows
from tilemul_workers._engine.native import address
from tilemul_workers._engine.schemes import PANELS
from tilemul_workers._ops.outputs import Arrays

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
        job, scheme = self.struct, self._kernel.scheme
        job.depth_stride = 0
        if rows.strides[1] != rows.itemsize or not rows.flags.aligned:
            # Threads can transpose their own blocks as they copy them, unless they must convert or pad too.
            if rows.strides[1] and rows.dtype == scheme.narrow and PANELS[scheme.wide].step_depth == 1:
                job.depth_stride = rows.strides[1]
            else:
                rows = copy_rows(rows, np.empty(rows.shape, rows.dtype))
        job.narrow, job.narrow_stride, job.narrow_type = (
            self.point(rows),
            rows.strides[0],
            type_code(rows.dtype),
        )
        return rows


class DenseJob(RowsJob):
    """Dense rows against packed panels, or against the originals that a search keeps."""

    def _set_up(self) -> None:
        tile, epilogue = self.tile, self.tile.epilogue
        self._set_blocks(dense_blocks(self._kernel, tile, self._pool.threads))
        if "rows" in tile.wide[0].parts:
            self.struct.turned_lines = turned_lines(self._kernel, tile.depth)
        self._signed = self._kernel.instruction == "s8_quads"  # it moves the rows by 128, as a zero point
        self._has_zero_points = (
            epilogue.row_zero is not None or epilogue.column_zero is not None or self._signed
        )
        if self._has_zero_points:
            zeros = _spread(epilogue.column_zero, len(tile.columns), self._kernel.scheme.sums)
            self.struct.epilogue.column_zero = self.point(zeros)
        self._is_plain = not (tile.output_kind.selects or self._has_zero_points or tile.narrow)
        self._result = tile.result_shape, epilogue.out_dtype
        self._settled: object = None  # the strides and type of rows for which only addresses are left to set

    def run(self, narrow: Array, out: Array | None = None) -> Arrays:
        job, form = self.struct, out is None and narrow.flags.aligned and (narrow.strides, narrow.dtype)
        if form == self._settled:
            out = np.empty(*self._result)
            job.narrow, job.out = address(narrow), address(out)
            self.multiply()
            return {"result": out}
        self._settled = None
        arrays = super().run(narrow, out)
        if form and self._is_plain and job.narrow == address(narrow):
            self._settled = form
        return arrays

    def _set_narrow(self, lines: Array) -> None:
        rows, epilogue, native = self._set_rows(lines), self.tile.epilogue, self.struct.epilogue
        if self._has_zero_points and self._kernel.scheme.sums == "int32":
            row_zero = _spread(epilogue.row_zero, len(rows), "int32")[: len(rows)]
            sums = 0 if epilogue.column_zero is None else rows.sum(axis=1, dtype=np.int32)
            native.row_zero = self.point(row_zero - 128 * self._signed)
            native.row_rest = self.point(sums - row_zero * rows.shape[1])


class SparseJob(NativeJob):
    """Compressed rows against their dense partner. Its blocks follow the rows' entries."""

    def _set_narrow(self, lines: CsrRows) -> None:
        job, tile, shard = self.struct, self.tile, self.tile.wide[0]
        job.narrow, job.indices, job.indptr = (self.point(part) for part in lines)
        job.entries = int(lines.indptr[-1])
        run_depth = cache_sizes().private_bytes // 4 // (shard.panel_lines * lines.data.itemsize)
        per_row = int(lines.indptr[-1] - lines.indptr[0]) / (len(lines.indptr) - 1)
        if run_depth >= shard.depth or per_row * run_depth >= _MIN_ENTRIES_PER_RUN * shard.depth:
            job.sparse_run_depth = run_depth
        self._set_blocks(
            sparse_blocks(self._kernel, tile.wide, lines.indptr, tile.columns, self._pool.threads)
        )

"""The kinds of native job: dense, sparse, and the 8-bit scan. Each reads the narrow side its own way."""

import dataclasses
from typing import Any, cast

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.binding import NativeJob, ScanGaveUp, type_code
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.blocks import dense_blocks, sparse_blocks
from tilemul_workers._engine.dispatch import Needs, choose
from tilemul_workers._engine.forms import CsrRows, copy_rows, pack_shard, panel_layout
from tilemul_workers._engine.native import FEATURES, address
from tilemul_workers._engine.quantize import quantize
from tilemul_workers._engine.schemes import PANELS
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._product.outputs import Arrays

_MIN_ENTRIES_PER_RUN = 12  # a row's chain pauses once a run, which so many entries must pay for
_SCAN_RESCORES_ONE_IN = 48  # past this share, the plain scan is faster


def _spread(values: Array | None, count: int, dtype: str) -> Array:
    """One value a line, padded so that a strip of panels may read past the last."""
    spread = np.zeros(count + 16, dtype)
    if values is not None:
        spread[:count] = values.ravel()
    return spread


class _RowsJob(NativeJob):
    """A job whose kernel reads dense rows against panels."""

    def _set_up(self) -> None:
        self._set_blocks(dense_blocks(self._kernel, self.tile, self._pool.threads))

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


class DenseJob(_RowsJob):
    """Dense rows against packed panels."""

    def _set_up(self) -> None:
        super()._set_up()
        tile, epilogue = self.tile, self.tile.epilogue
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


class ScanJob(_RowsJob):
    """Selects from 8-bit sums under a bound, and scores the survivors exactly (`_c/multiply/scan.c`)."""

    has_all_scores = False

    def run(self, narrow: Array, out: Array | None = None) -> Arrays:
        try:
            return super().run(narrow, out)
        except ScanGaveUp:
            return self._scan_plainly(narrow)

    def _set_narrow(self, lines: Array) -> None:
        job, tile, instruction = self.struct, self.tile, self._kernel.instruction
        queries, count = np.require(lines, requirements=("C", "A")), len(lines)
        centre = tile.wide[0].view(self._shards[0], "centre") if self._kernel.scheme.differences else None
        copies, bounds = quantize(queries, centre, windowed=instruction == "byte_windows")
        job.queries, job.query_bounds, job.query_count = self.point(queries), self.point(bounds), count
        job.query_type, job.corpus_type = (
            type_code(queries.dtype),
            type_code(tile.wide[0].parts["rows"].dtype),
        )
        columns = len(tile.columns)
        job.rescore_limit = count * (columns // _SCAN_RESCORES_ONE_IN + 64 * tile.output_kind.kept(columns))
        # One side is moved by 128 to make it unsigned, which adds 128 times the other side's sum.
        row_zero, row_rest = np.zeros((2, count), np.int32)
        if instruction == "byte_windows":
            row_rest += 128 * copies.sum(axis=1, dtype=np.int32)
        else:
            copies ^= -128
            row_zero += 0 if instruction == "s8_quads" else 128
        job.epilogue.row_zero, job.epilogue.row_rest = self.point(row_zero), self.point(row_rest)
        self._set_rows(copies)

    def _scan_plainly(self, narrow: Array) -> Arrays:
        """Packs the originals a shard at a time, and scores them all."""
        tile, (rows, columns), first, parts = self.tile, self.tile.result_shape, -self.tile.columns.start, []
        sums, stored = narrow.dtype.name if tile.narrow is None else tile.narrow.dtype, tile.wide[0].dtype
        needs = Needs(
            cast(Any, sums),
            sums,
            stored,
            family=self._kernel.target.family,
            differences=self._kernel.scheme.differences,
        )
        kernel = choose(needs, FEATURES)
        assert kernel is not None
        for layout, shard in zip(tile.wide, self._shards, strict=True):
            own = slice(max(first, 0), min(first + layout.lines, columns))
            lines = layout.view(shard, "rows")[own.start - first : own.stop - first]
            plain = panel_layout(kernel.scheme.wide, *lines.shape)
            part = dataclasses.replace(
                tile,
                scheme=kernel.scheme.name,
                wide=(plain,),
                columns=range(len(lines)),
                epilogue=tile.epilogue.part(slice(None), own),
                mask=tile.mask and tile.mask.part(slice(0, rows), own),
            )
            packed = pack_shard(plain, lines.astype(plain.dtype, copy=False))
            parts.append((own.start, DenseJob(kernel, part, [packed], self._pool).run(narrow)))
            first += layout.lines
        arrays = tile.output_kind.side_by_side(parts)
        if len(arrays.get("data", ())) > tile.room:
            raise TileTooFull
        return arrays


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

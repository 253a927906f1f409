"""The native job of a search that skips most float sums under a bound (`_c/multiply/scan.c`)."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul_workers._engine.binding import native_kernel
from tilemul_workers._engine.blocks import row_major_lines, scan_blocks
from tilemul_workers._engine.dispatch import Needs, choose
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.native import FEATURES, address, ffi
from tilemul_workers._engine.native_jobs import RowsJob
from tilemul_workers._engine.tile import PASSES, Tile
from tilemul_workers._ops.outputs import Arrays


@functools.cache
def _float_kernel(scan: Kernel, sums: DType, wide: str, *, differences: bool = False) -> Kernel:
    needs = Needs(cast(Any, sums.name), sums.name, wide, family=scan.target.family, differences=differences)
    kernel = choose(needs, FEATURES)
    assert kernel is not None
    assert kernel.scheme.wide == wide
    return kernel


class ScanJob(RowsJob):
    """The float product with the shards' originals, which their 8-bit copies cut short."""

    has_all_scores = False

    def _set_up(self, tile: Tile) -> None:
        kernel, job = self._kernel, self.struct
        job.scan = self._scan = scan = ffi.new("tm_scan *")
        blocks, scan.chunk_columns = scan_blocks(kernel, tile, self._pool.threads)
        self._set_blocks(blocks)
        scan.kernel, scan.columns = job.kernel, len(tile.columns)
        scan.windowed = kernel.instruction == "byte_windows"
        scan.row_zero = 0 if kernel.instruction in ("byte_windows", "s8_quads") else 128
        if kernel.scheme.differences:
            scan.centre = address(tile.wide[0].view(self._shards[0], "centre"))
        for layout, shard in zip(tile.wide, self._shards, strict=True):
            if layout.prefix and not scan.prefix_depth:  # all that have prefixes have the same axes
                scan.axes, scan.prefix_depth = address(layout.view(shard, "axes")), layout.prefix
                scan.axes_kernel = native_kernel(_float_kernel(kernel, DTYPES["float32"], "float16"))[0]

    def _collect(self, tile: Tile, out: Array | None) -> Arrays:
        return {**super()._collect(tile, out), PASSES: np.array(list(self._scan.scores))}

    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> object:
        lines, wide = tile.narrow_lines(buffers[0]), tile.wide[0]
        kernel = _float_kernel(
            self._kernel, lines.dtype, wide.dtype, differences=self._kernel.scheme.differences
        )
        self.struct.kernel, self.struct.row_major_lines = (
            native_kernel(kernel)[0],
            row_major_lines(kernel, wide.depth),
        )
        return self._set_rows(lines if lines.flags.c_contiguous and lines.flags.aligned else lines.copy())

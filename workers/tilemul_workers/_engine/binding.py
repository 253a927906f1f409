"""Describes a tile to the C code: fills a `tm_job`, and keeps alive all that it points to."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.blocks import dense_blocks, sparse_blocks
from tilemul_workers._engine.forms import CsrRows, ShardLayout, copy_rows
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.native import FEATURE_BITS, FEATURES, address, ffi, lib
from tilemul_workers._engine.quantize import quantize
from tilemul_workers._engine.schemes import PANELS
from tilemul_workers._engine.tile import Tile
from tilemul_workers._product.epilogue import Epilogue
from tilemul_workers._product.outputs import TopK, best
from tilemul_workers._types import Array, DType, is_integer

_INT64 = np.iinfo(np.int64)
_SHARD_PARTS = ("panels", "sums", "bounds", "rows")
_MIN_ENTRIES_PER_RUN = 12  # a row's chain pauses once a run, which so many entries must pay for
_SCAN_RESCORES_ONE_IN = 48  # past this share, the plain scan is faster


@functools.cache
def _type_code(dtype: DType) -> int:
    return int(getattr(lib, f"TM_{dtype.name.upper()}"))


@functools.cache
def _native_kernel(kernel: Kernel) -> tuple[Any, int]:
    """Its C table, and the instruction sets that the layout routines may use beside it."""
    family = kernel.target.family
    sets = {family, "avx2"} & FEATURES if family == "avx512" else {family}
    return lib.tm_find_kernel(kernel.name.encode()), sum(FEATURE_BITS[name] for name in sets)


@functools.lru_cache(maxsize=512)
def _shard_fields(layout: ShardLayout) -> tuple[int | None, ...]:
    """The offsets of the parts that a `tm_shard` points to."""
    return tuple(layout.parts[name].offset if name in layout.parts else None for name in _SHARD_PARTS)


def _native_shard(layout: ShardLayout, shard: Array) -> list[Any]:
    start = ffi.from_buffer(shard)
    parts = [
        ffi.NULL if offset is None else ffi.cast("void *", start + offset) for offset in _shard_fields(layout)
    ]
    return [*parts, layout.lines, layout.padded_lines]


def _spread(values: Array | None, count: int, dtype: str) -> Array:
    """One value a line, padded so that a strip of panels may read past the last."""
    spread = np.zeros(count + 16, dtype)
    if values is not None:
        spread[:count] = values.ravel()
    return spread


class NativeJob:
    """What follows from the tile and its wide side is filled in once. `read` begins each use."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], threads: int) -> None:
        self.struct = job = ffi.new("tm_job *")
        self._kernel, self._tile, self._threads = kernel, tile, threads
        self._borrowed: list[Array] = []
        job.kernel, job.features = _native_kernel(kernel)
        job.depth, job.panel_lines, job.transposed = tile.depth, tile.wide[0].panel_lines, tile.transposed
        job.shards = self._shards = ffi.new("tm_shard[]", list(map(_native_shard, tile.wide, shards)))
        self._set_epilogue(tile.epilogue)
        if kernel.scheme.kind != "sparse":
            self._set_blocks(dense_blocks(kernel, tile, threads))
        self._has_zero_points = kernel.scheme.kind == "dense" and (
            tile.epilogue.row_zero is not None
            or tile.epilogue.column_zero is not None
            or kernel.instruction == "s8_quads"
        )
        if self._has_zero_points:
            zeros = _spread(tile.epilogue.column_zero, len(tile.columns), kernel.scheme.sums)
            job.epilogue.column_zero = self._point(zeros)
        self.own_bytes = sum(array.nbytes for array in self._borrowed)
        self._kept, self._borrowed = [*shards, *self._borrowed], []

    def read(self, narrow: Array | CsrRows) -> None:
        if isinstance(narrow, CsrRows):
            self._set_sparse(narrow)
        else:
            self._set_dense(self._set_queries(narrow) if self._kernel.scheme.kind == "scan" else narrow)

    def needs_only(self, narrow: Array) -> bool:
        """Whether the last use read this array where it lies, and took nothing else from its values."""
        is_plain = (
            self._kernel.scheme.kind == "dense" and self._tile.top_k is None and not self._has_zero_points
        )
        return is_plain and self._tile.narrow is None and self.struct.narrow == address(narrow)

    def move_to(self, narrow: Array, out: Array) -> None:
        """Begins a use with arrays of the same form as the last. The caller keeps them alive."""
        self.struct.narrow, self.struct.out = address(narrow), address(out)

    def let_go(self) -> None:
        """Ends a use, so that its arrays may be freed."""
        self._borrowed.clear()

    def _point(self, array: Array) -> Any:
        self._borrowed.append(array)
        return address(array)

    def _set_blocks(self, blocks: Array) -> None:
        self.struct.blocks, self.struct.block_count = self._point(blocks), len(blocks)

    def _set_epilogue(self, epilogue: Epilogue) -> None:
        native = self.struct.epilogue
        native.out_type = _type_code(epilogue.out_dtype)
        native.integer_sums, native.fits_int32 = epilogue.integer_sums, epilogue.fits_int32
        for name in ("bias", "scale", "multiplier", "exponent"):
            if (values := getattr(epilogue, name)) is not None:
                pointer = self._point(np.require(values, requirements=("C", "A")))
                setattr(native, name, (pointer, values.shape[0] > 1, values.shape[1] > 1))
        low, high = epilogue.low, epilogue.high
        native.clamps = low is not None or high is not None
        if is_integer(epilogue.out_dtype):
            native.out_zero_point, native.unbounded = epilogue.out_zero_point, high is None
            native.int_low, native.int_high = (
                _INT64.min if low is None else low,
                _INT64.max if high is None else high,
            )
        elif native.clamps:
            native.low, native.high = -np.inf if low is None else low, np.inf if high is None else high

    def _set_row_zero_points(self, narrow: Array) -> None:
        epilogue, native, rows = self._tile.epilogue, self.struct.epilogue, len(narrow)
        row_zero = _spread(epilogue.row_zero, rows, "int32")[:rows]
        sums = 0 if epilogue.column_zero is None else narrow.sum(axis=1, dtype=np.int32)
        native.row_zero = self._point(row_zero - (128 if self._kernel.instruction == "s8_quads" else 0))
        native.row_rest = self._point(sums - row_zero * narrow.shape[1])

    def _set_dense(self, narrow: Array) -> None:
        job, scheme = self.struct, self._kernel.scheme
        job.depth_stride = 0
        if narrow.strides[1] != narrow.itemsize or not narrow.flags.aligned:
            # Threads can transpose their own blocks as they copy them, unless they must convert or pad too.
            if narrow.strides[1] and narrow.dtype == scheme.narrow and PANELS[scheme.wide].step_depth == 1:
                job.depth_stride = narrow.strides[1]
            else:
                narrow = copy_rows(narrow, np.empty(narrow.shape, narrow.dtype))
        job.narrow, job.narrow_stride = self._point(narrow), narrow.strides[0]
        job.narrow_type = _type_code(narrow.dtype)
        if self._has_zero_points and scheme.sums == "int32":
            self._set_row_zero_points(narrow)

    def _set_queries(self, queries: Array) -> Array:
        """Gives the 8-bit copies that the kernel multiplies."""
        job, tile, product = self.struct, self._tile, self._kernel.instruction
        assert tile.top_k is not None
        queries, count = np.require(queries, requirements=("C", "A")), len(queries)
        copies, bounds = quantize(queries, windowed=product == "byte_windows")
        job.queries, job.query_bounds, job.query_count = self._point(queries), self._point(bounds), count
        job.query_type = _type_code(queries.dtype)
        job.corpus_type = _type_code(tile.wide[0].parts["rows"].dtype)
        job.rescore_limit = count * (len(tile.columns) // _SCAN_RESCORES_ONE_IN + 64 * tile.top_k.k)
        # One side is moved by 128 to make it unsigned, which adds 128 times the other side's sum.
        row_zero, row_rest = np.zeros((2, count), np.int32)
        if product == "byte_windows":
            row_rest += 128 * copies.sum(axis=1, dtype=np.int32)
        else:
            copies ^= -128
            row_zero += 0 if product == "s8_quads" else 128
        job.epilogue.row_zero, job.epilogue.row_rest = self._point(row_zero), self._point(row_rest)
        return copies

    def _set_sparse(self, narrow: CsrRows) -> None:
        job, shard = self.struct, self._tile.wide[0]
        job.narrow, job.indices, job.indptr = (self._point(part) for part in narrow)
        job.entries = int(narrow.indptr[-1])
        run_depth = cache_sizes().private_bytes // 4 // (shard.panel_lines * narrow.data.itemsize)
        per_row = int(narrow.indptr[-1] - narrow.indptr[0]) / (len(narrow.indptr) - 1)
        if run_depth >= shard.depth or per_row * run_depth >= _MIN_ENTRIES_PER_RUN * shard.depth:
            job.sparse_run_depth = run_depth
        tile = self._tile
        self._set_blocks(sparse_blocks(self._kernel, tile.wide, narrow.indptr, tile.columns, self._threads))

    def write_to(self, out: Array) -> None:
        """`out` is contiguous along its rows."""
        job, stride = self.struct, out.strides[0]
        job.out, job.out_stride = self._point(out), stride
        # One column is one row, as memory goes.
        job.transposed = self._tile.transposed and (out.shape[1], stride) != (1, out.itemsize)

    def keep_best(self, top: TopK) -> Array:
        """Gives the heaps, for `best_of`."""
        lines, length = self._tile.result_shape
        heaps = np.empty((lines, min(top.k, length), 3), np.int64)
        heaps[...] = _INT64.min, _INT64.max, 0
        job = self.struct
        job.heaps, job.locks = self._point(heaps), self._point(np.zeros(lines, np.int32))
        job.k, job.largest = heaps.shape[1], top.largest
        return heaps

    def best_of(self, heaps: Array, top: TopK) -> dict[str, Array]:
        return best(heaps[:, :, 2:].view(self._tile.epilogue.out_dtype)[:, :, 0], heaps[:, :, 1], top)

"""Describes a tile to the C code: fills a `tm_job`, keeps alive what it points to, and collects scores."""

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, DType, is_float
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.native import FEATURE_BITS, FEATURES, address, ffi, lib
from tilemul_workers._engine.tile import Tile
from tilemul_workers._product.epilogue import Epilogue, SumOverflowError
from tilemul_workers._product.outputs import Arrays, Dense, TopK

_INT64 = np.iinfo(np.int64)
_SHARD_PARTS = ("panels", "sums", "bounds", "rows")


class ScanGaveUp(Exception):
    """The 8-bit bounds prune too little to pay."""


class Pool:
    """The native threads. They start with the first job, and take one job at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lock, self._native = threading.Lock(), None

    def multiply(self, job: Any) -> None:
        with self._lock:
            if self._native is None:
                pid = os.getpid()  # a forked child has none of the threads, so it must not wait for them
                native = lib.tm_pool_new(self.threads)
                self._native = ffi.gc(native, lambda pool: os.getpid() == pid and lib.tm_pool_free(pool))
            status = lib.tm_multiply(self._native, job)
        if status:
            raise {lib.TM_OVERFLOW: SumOverflowError, lib.TM_SCAN_GAVE_UP: ScanGaveUp}.get(
                status, MemoryError
            )


@functools.cache
def type_code(dtype: DType) -> int:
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


class NativeJob(ABC):
    """A tile bound on the CPU. What follows from the tile and its wide side is filled in once."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: Pool) -> None:
        self._kernel, self._tile, self._shards, self._pool = kernel, tile, shards, pool
        self._struct = job = ffi.new("tm_job *")
        self._borrowed: list[Array] = []
        job.kernel, job.features = _native_kernel(kernel)
        job.depth, job.panel_lines, job.transposed = tile.depth, tile.wide[0].panel_lines, tile.transposed
        job.shards = self._native_shards = ffi.new("tm_shard[]", list(map(_native_shard, tile.wide, shards)))
        self._set_epilogue(tile.epilogue)
        self._set_up()
        self.own_bytes = sum(array.nbytes for array in self._borrowed)
        self._kept, self._borrowed = self._borrowed, []

    def _set_up(self) -> None:  # noqa: B027 - not every kind has more to set
        """Fills in what else is the same for every use."""

    @abstractmethod
    def _set_narrow(self, lines: Any) -> None:
        """Begins a use with these lines of the narrow side."""

    def run(self, narrow: Array, out: Array | None = None) -> Arrays:
        kind = self._tile.output_kind
        try:
            self._set_narrow(self._tile.narrow_lines(narrow))
            return _COLLECTORS[type(kind)](self, kind, out)
        finally:
            self._borrowed.clear()

    def _point(self, array: Array) -> Any:
        """The array's address. It is kept alive until this use ends, or for good during set-up."""
        self._borrowed.append(array)
        return address(array)

    def _set_blocks(self, blocks: Array) -> None:
        self._struct.blocks, self._struct.block_count = self._point(blocks), len(blocks)

    def _set_epilogue(self, epilogue: Epilogue) -> None:
        native = self._struct.epilogue
        native.out_type = type_code(epilogue.out_dtype)
        native.integer_sums, native.fits_int32 = epilogue.integer_sums, epilogue.fits_int32
        for name in ("bias", "scale", "multiplier", "exponent"):
            if (values := getattr(epilogue, name)) is not None:
                pointer = self._point(np.require(values, requirements=("C", "A")))
                setattr(native, name, (pointer, values.shape[0] > 1, values.shape[1] > 1))
        low, high = epilogue.low, epilogue.high
        native.clamps = low is not None or high is not None
        if not is_float(epilogue.out_dtype):
            native.out_zero_point, native.unbounded = epilogue.out_zero_point, high is None
            native.int_low = _INT64.min if low is None else low
            native.int_high = _INT64.max if high is None else high
        elif native.clamps:
            native.low, native.high = -np.inf if low is None else low, np.inf if high is None else high

    def _collect_all(self, kind: Any, out: Array | None) -> Arrays:
        """Writes every score, and leaves any selecting to NumPy."""
        job, tile = self._struct, self._tile
        out = np.empty(tile.result_shape, tile.epilogue.out_dtype) if out is None else out
        job.out, job.out_stride = self._point(out), out.strides[0]
        # One column is one row, as memory goes.
        job.transposed = tile.transposed and (out.shape[1], out.strides[0]) != (1, out.itemsize)
        self._pool.multiply(job)
        return tile.output_kind.select(out)

    def _collect_best(self, kind: TopK, out: Array | None) -> Arrays:
        """Keeps each row's k best in a heap."""
        job, (rows, columns) = self._struct, self._tile.result_shape
        if not kind.uses_heap(columns) and not job.queries:  # the scan has no scores for the other columns
            return self._collect_all(kind, None)
        heaps = np.empty((rows, kind.kept(columns), 3), np.int64)  # of `tm_candidate`
        heaps[...] = _INT64.min, _INT64.max, 0
        job.heaps, job.locks = self._point(heaps), self._point(np.zeros(rows, np.int32))
        job.k, job.largest = heaps.shape[1], kind.largest
        self._pool.multiply(job)
        return kind.best(heaps[:, :, 2:].view(self._tile.epilogue.out_dtype)[:, :, 0], heaps[:, :, 1])


_COLLECTORS: dict[type, Callable[[NativeJob, Any, Array | None], Arrays]] = {
    Dense: NativeJob._collect_all,
    TopK: NativeJob._collect_best,
}

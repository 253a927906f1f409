"""Describes a tile to the C code: fills a `tm_job`, and keeps alive all that it points to."""

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, DType, is_float
from tilemul_workers._engine.collectors import COLLECTORS
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.native import FEATURE_BITS, FEATURES, address, ffi, lib
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue, SumOverflowError
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, OutputKind

_INT64 = np.iinfo(np.int64)
_SHARD_PARTS = ("panels", "sums", "bounds", "rows", "copies", "head_panels", "head_sums", "head_bounds")


def _free_pool(pool: Any, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has none of the threads, so it must not wait for them
        lib.tm_pool_free(pool)


class Pool:
    """The native threads. They start with the first job, and take one job at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lock, self._native = threading.Lock(), None

    def multiply(self, job: Any) -> None:
        with self._lock:
            if self._native is None:
                self._native = lib.tm_pool_new(self.threads)
                weakref.finalize(self, _free_pool, self._native, os.getpid()).atexit = False
            status = lib.tm_multiply(self._native, job)
        if status:
            raise SumOverflowError if status == lib.TM_OVERFLOW else MemoryError


@functools.cache
def type_code(dtype: DType) -> int:
    return int(getattr(lib, f"TM_{dtype.name.upper()}"))


@functools.cache
def native_kernel(kernel: Kernel) -> tuple[Any, int]:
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

    has_all_scores = True
    """If not, it computes only the scores that may be kept."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: Pool) -> None:
        self._kernel, self.tile, self._shards, self._pool = kernel, tile, shards, pool
        self.struct = job = ffi.new("tm_job *")
        self._borrowed: list[Array] = []
        job.kernel, job.features = native_kernel(kernel)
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
        try:
            if self.tile.mask is not None:
                self._set_mask(self.tile.mask)
            self._set_narrow(self.tile.narrow_lines(narrow))
            return self._collect(self.tile.output_kind, out)
        finally:
            self._borrowed.clear()

    def _collect(self, kind: OutputKind, out: Array | None) -> Arrays:
        return COLLECTORS[type(kind)](self, kind, out)

    def multiply(self) -> None:
        self._pool.multiply(self.struct)

    def point(self, array: Array) -> Any:
        """The array's address. It is kept alive until this use ends, or for good during set-up."""
        self._borrowed.append(array)
        return address(array)

    def _set_blocks(self, blocks: Array) -> None:
        self.struct.blocks, self.struct.block_count = self.point(blocks), len(blocks)

    def _set_epilogue(self, epilogue: Epilogue) -> None:
        native = self.struct.epilogue
        native.out_type = type_code(epilogue.out_dtype)
        native.integer_sums, native.fits_int32 = epilogue.integer_sums, epilogue.fits_int32
        for name in ("bias", "scale", "multiplier", "exponent", "row_norm", "column_norm"):
            if (values := getattr(epilogue, name)) is not None:
                pointer = self.point(np.require(values, requirements=("C", "A")))
                setattr(native, name, (pointer, values.shape[0] > 1, values.shape[1] > 1))
        native.takes_root = epilogue.takes_root
        low, high = epilogue.low, epilogue.high
        native.clamps = low is not None or high is not None
        if not is_float(epilogue.out_dtype):
            native.out_zero_point, native.unbounded = epilogue.out_zero_point, high is None
            native.int_low = _INT64.min if low is None else low
            native.int_high = _INT64.max if high is None else high
        elif native.clamps:
            native.low, native.high = -np.inf if low is None else low, np.inf if high is None else high

    def _set_mask(self, mask: Mask) -> None:
        native, rows = self.struct.mask, self.tile.result_shape[0]
        native.is_set, native.allow, native.exclude_indptr, native.exclude = True, *[ffi.NULL] * 3
        if any(allow is not None for allow in mask.allow):
            pointers = np.array(
                [0 if x is None else int(ffi.cast("uintptr_t", self.point(x))) for x in mask.allow]
            )
            native.allow = self.point(
                pointers.repeat(rows) if mask.allow_of_row is None else pointers[mask.allow_of_row]
            )
        if mask.exclude is not None:
            native.exclude_indptr, native.exclude = (
                self.point(mask.exclude.indptr),
                self.point(mask.exclude.indices),
            )
        native.start, native.skip = (
            ffi.NULL if x is None else self.point(x) for x in (mask.start, mask.skip)
        )

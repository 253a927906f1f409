"""Describes a tile to the C code: fills a `tm_job`, and keeps alive all that it points to."""

import functools
import os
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
from tilemul_workers._ops.outputs import Arrays

_INT64 = np.iinfo(np.int64)
_SHORT_SECONDS = 0.03  # a shorter job does not wait for another to leave the pool
_CHANNELS = ("bias", "scale", "multiplier", "exponent", "row_norm", "column_norm", "row_self", "column_self")
_SHARD_PARTS: tuple[str, ...]
_SHARD_PARTS = ("panels", "sums", "bounds", "rows", "copies", "prefix_panels", "prefix_sums", "prefix_bounds")
_SHARD_PARTS += ("scales", "zero_points", "offsets")


def _free_pool(pool: Any, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has none of the threads, so it must not wait for them
        lib.tm_pool_free(pool)


class Pool:
    """The native threads, which start with the first job."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.native = lib and ffi.gc(
            lib.tm_pool_new(threads), functools.partial(_free_pool, owner_pid=os.getpid())
        )
        self._borrowed = 0, threads

    def borrow(self, parallel: int, team: int) -> None:
        """Runs later jobs on at most `team` threads: OpenMP's, given the address of its `GOMP_parallel`."""
        if lib and self._borrowed != (parallel, team):
            lib.tm_pool_borrow(self.native, parallel, team)
            self._borrowed = parallel, team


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


def bind_mask(native: Any, mask: Mask, rows: int) -> object:
    """Fills a `tm_mask`, and gives the temporary array that it points to."""
    native.is_set, pointers = True, None
    if any(allow is not None for allow in mask.allow):
        pointers = np.array([0 if x is None else int(ffi.cast("uintptr_t", address(x))) for x in mask.allow])
        pointers = pointers.repeat(rows) if mask.allow_of_row is None else pointers[mask.allow_of_row]
        native.allow = address(pointers)
    if mask.exclude is not None:
        native.exclude_indptr, native.exclude = (
            address(mask.exclude.indptr),
            address(mask.exclude.indices),
        )
    native.start, native.skip = (ffi.NULL if x is None else address(x) for x in (mask.start, mask.skip))
    return pointers


class NativeJob(ABC):
    """A tile bound on the CPU. What follows from its kernel and its wide side is filled in once.

    Every run starts from that state. Whoever points the struct at an array keeps it alive until the run ends.
    """

    has_all_scores = True
    """If not, it computes only the scores that may be kept."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: Pool) -> None:
        self._kernel, self._pool = kernel, pool
        self.struct = job = ffi.new("tm_job *")
        self._steps = job.epilogue
        job.kernel, job.features = native_kernel(kernel)
        job.differences = kernel.scheme.differences
        job.depth, job.panel_lines, job.transposed = tile.depth, tile.wide[0].panel_lines, tile.transposed
        job.rows = job.cut_rows = len(tile.rows)
        job.columns = job.cut_columns = len(tile.columns)
        job.items, job.most_threads, job.may_run_alone = (
            1,
            pool.threads,
            tile.expected_seconds < _SHORT_SECONDS,
        )
        steps, epilogue = self._steps, tile.epilogue
        steps.out_type, steps.takes_root = type_code(epilogue.out_dtype), epilogue.takes_root
        steps.integer_sums, steps.fits_int32 = epilogue.integer_sums, epilogue.fits_int32
        steps.low, steps.high, steps.int_low, steps.int_high = -np.inf, np.inf, _INT64.min, _INT64.max
        steps.out_zero_point, steps.unbounded = epilogue.out_zero_point, True
        self._gives_floats = is_float(epilogue.out_dtype)
        self._shards = () if tile.wide[0].form == "unpacked" else shards
        job.shards = self._native_shards = ffi.new(
            "tm_shard[]", list(map(_native_shard, tile.wide, self._shards))
        )
        self._set_up(tile)
        self._bound = ffi.new("tm_job *", job[0])[0]  # a copy, which each run restores

    def _set_up(self, tile: Tile) -> None:  # noqa: B027 - not every kind has more to set
        """Fills in what else is the same for every run."""

    @abstractmethod
    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> object:
        """Points the job at this run's narrow lines, and gives the temporary arrays that it made."""

    def run(self, tile: Tile, buffers: Sequence[Any], out: Array | None = None) -> Arrays:
        job = self.struct
        job[0] = self._bound
        job.rows = len(tile.rows)
        _in_use = (
            self._set_epilogue(tile.epilogue),
            self._set_operands(tile, buffers),
            tile.mask and bind_mask(job.mask, tile.mask, tile.result_shape[0]),
        )
        return self._collect(tile, out)

    def _collect(self, tile: Tile, out: Array | None) -> Arrays:
        return COLLECTORS[type(tile.output_kind)](self, tile, tile.output_kind, out)

    def multiply(self) -> None:
        if status := lib.tm_multiply(self._pool.native, self.struct):
            raise SumOverflowError if status == lib.TM_OVERFLOW else MemoryError

    def _set_blocks(self, blocks: Array) -> None:
        self._blocks = blocks
        self.struct.blocks, self.struct.block_count = address(blocks), len(blocks)

    def _set_epilogue(self, epilogue: Epilogue) -> object:
        native, copies = self._steps, []
        for name in _CHANNELS:
            if (values := getattr(epilogue, name)) is not None:
                flags, shape = values.flags, values.shape
                if not (flags.c_contiguous and flags.aligned):
                    copies.append(values := values.copy())
                item_stride = values.strides[0] if len(shape) > 2 else 0
                setattr(native, name, (address(values), shape[-2] > 1, shape[-1] > 1, item_stride))
        if (prior := epilogue.prior) is not None:
            native.prior = address(prior)
            native.prior_row_stride, native.prior_column_stride = prior.strides
        if epilogue.low is not None:
            native.clamps = True
            setattr(native, "low" if self._gives_floats else "int_low", epilogue.low)
        if epilogue.high is not None:
            native.clamps, native.unbounded = True, False
            setattr(native, "high" if self._gives_floats else "int_high", epilogue.high)
        return copies

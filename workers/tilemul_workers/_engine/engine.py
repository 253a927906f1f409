"""Runs tiles on native threads, with the GIL released. It knows arrays, and nothing of Ray or HTTP."""

import dataclasses
import threading
from collections.abc import Sequence

import numpy as np

from tilemul_workers._engine.binding import NativeJob
from tilemul_workers._engine.dispatch import kernel_for
from tilemul_workers._engine.forms import pack_shard, panel_layout
from tilemul_workers._engine.native import FEATURES, ffi, lib
from tilemul_workers._engine.reference import run_reference
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._product.epilogue import SumOverflowError
from tilemul_workers._product.outputs import TopK, best
from tilemul_workers._types import Array


class Engine:
    def __init__(self, threads: int, features: frozenset[str] = FEATURES) -> None:
        self.threads = threads
        self._features = features
        self._lock = threading.Lock()
        self._pool = ffi.gc(lib.tm_pool_new(threads), lib.tm_pool_free) if lib else None

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> dict[str, Array]:
        """Computes a tile that is not empty. `out`, contiguous along its rows, saves a copy of the result."""
        return self.bind(tile, buffers[1:]).run(buffers[0], out)

    def bind(self, tile: Tile, shards: Sequence[Array]) -> "BoundTile":
        kernel = kernel_for(tile.scheme, tile.family, self._features)
        if kernel is None:
            raise RuntimeError(f"this machine has no {tile.family or 'usable'} kernel for {tile.scheme}")
        is_native = kernel.target.family != "numpy"
        return BoundTile(
            self, tile, shards, NativeJob(kernel, tile, shards, self.threads) if is_native else None
        )

    def multiply(self, job: NativeJob) -> bool:
        """False if a scan gave up."""
        with self._lock:
            status: int = lib.tm_multiply(self._pool, job.struct)
        if not status:
            return True
        if status == lib.TM_OVERFLOW:
            raise SumOverflowError
        if status == lib.TM_NO_MEMORY:
            raise MemoryError("no memory for the kernels' scratch")
        return False


class BoundTile:
    """A tile with its wide side, ready for one narrow buffer after another. One thread at a time."""

    def __init__(self, engine: Engine, tile: Tile, shards: Sequence[Array], job: NativeJob | None) -> None:
        self._engine, self._tile, self._shards, self._job = engine, tile, shards, job
        self.own_bytes = job.own_bytes if job else 0
        """What it keeps alive beside the shards."""
        self._result = tile.result_shape, tile.epilogue.out_dtype
        self._settled: object = None  # the form of narrow buffer for which only two addresses are left to set

    def run(self, narrow: Array, out: Array | None = None) -> dict[str, Array]:
        job, form = self._job, out is None and narrow.flags.aligned and (narrow.strides, narrow.dtype)
        if job is not None and form == self._settled:
            out = np.empty(*self._result)
            job.move_to(narrow, out)
            self._engine.multiply(job)
            return {"result": out}
        self._settled = None
        arrays = self._run_afresh(narrow, out)
        if form and job is not None and job.needs_only(narrow):
            self._settled = form
        return arrays

    def _run_afresh(self, narrow: Array, out: Array | None) -> dict[str, Array]:
        tile, job = self._tile, self._job
        if job is None:
            arrays = run_reference(tile, [narrow, *self._shards])
            if out is None:
                return arrays
            out[...] = arrays["result"]
            return {"result": out}
        try:
            job.read(tile.narrow_lines(narrow))
            if tile.top_k is None:
                out = np.empty(*self._result) if out is None else out
                job.write_to(out)
                self._engine.multiply(job)
                return {"result": out}
            heaps = job.keep_best(tile.top_k)
            if self._engine.multiply(job):
                return job.best_of(heaps, tile.top_k)
        finally:
            job.let_go()
        return self._scan_plainly(narrow, tile.top_k)

    def _scan_plainly(self, narrow: Array, top: TopK) -> dict[str, Array]:
        """Where the 8-bit bounds prune too little: packs the originals a shard at a time, and scores all."""
        tile = self._tile
        types = "dense", narrow.dtype.name if tile.narrow is None else tile.narrow.dtype, tile.wide[0].dtype
        scheme = next(name for name, each in SCHEMES.items() if (each.kind, each.narrow, each.wide) == types)
        found, first = [], -tile.columns.start
        for layout, shard in zip(tile.wide, self._shards, strict=True):
            start, stop = max(first, 0), min(first + layout.lines, len(tile.columns))
            plain = panel_layout(layout.dtype, stop - start, layout.depth)
            packed = pack_shard(plain, layout.view(shard, "rows")[start - first : stop - first])
            epilogue = tile.epilogue.part(slice(None), slice(start, stop))
            part = dataclasses.replace(
                tile, scheme=scheme, wide=(plain,), columns=range(stop - start), epilogue=epilogue
            )
            arrays = self._engine.run(part, [narrow, packed])
            found.append((arrays["values"], arrays["indices"] + start))
            first += layout.lines
        values, indices = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
        return best(values, indices, top)

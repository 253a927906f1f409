"""Runs tiles on native threads, with the GIL released. It knows arrays, and nothing of Ray or HTTP."""

import dataclasses
import threading
from collections.abc import Sequence

import numpy as np

from tilemul_workers._binding import NativeJob
from tilemul_workers._dispatch import kernel_for
from tilemul_workers._epilogue import SumOverflowError
from tilemul_workers._native import FEATURES, ffi, lib
from tilemul_workers._reference import run_reference
from tilemul_workers._schemes import SCHEMES
from tilemul_workers._shards import pack_shard, panel_layout
from tilemul_workers._tile import Tile
from tilemul_workers._top_k import TopK, best
from tilemul_workers._types import Array


class Engine:
    def __init__(self, threads: int, features: frozenset[str] = FEATURES) -> None:
        self.threads = threads
        self._features = features
        self._lock = threading.Lock()
        self._pool = ffi.gc(lib.tm_pool_new(threads), lib.tm_pool_free) if lib else None

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> dict[str, Array]:
        """Computes a tile that is not empty. `out`, contiguous along its rows, saves a copy of the result."""
        kernel = kernel_for(tile.scheme, tile.family, self._features)
        if kernel is None:
            raise RuntimeError(f"this machine has no {tile.family or 'usable'} kernel for {tile.scheme}")
        if kernel.target.family == "numpy":
            arrays = run_reference(tile, buffers)
            if out is None:
                return arrays
            out[...] = arrays["result"]
            return {"result": out}
        job = NativeJob(kernel, tile, buffers, self.threads)
        if tile.top_k is None:
            out = np.empty(tile.result_shape, tile.epilogue.out_dtype) if out is None else out
            job.write_to(out)
            self._multiply(job)
            return {"result": out}
        job.keep_best(tile.top_k)
        return job.best(tile.top_k) if self._multiply(job) else self._scan_plainly(tile, buffers, tile.top_k)

    def _multiply(self, job: NativeJob) -> bool:
        with self._lock:
            status = lib.tm_multiply(self._pool, job.struct)
        if status == lib.TM_OVERFLOW:
            raise SumOverflowError
        if status == lib.TM_NO_MEMORY:
            raise MemoryError("no memory for the kernels' scratch")
        return bool(status == lib.TM_DONE)

    def _scan_plainly(self, tile: Tile, buffers: Sequence[Array], top: TopK) -> dict[str, Array]:
        """Where the 8-bit bounds prune too little: packs the originals a shard at a time, and scores all."""
        types = (
            "dense",
            buffers[0].dtype.name if tile.narrow is None else tile.narrow.dtype,
            tile.wide[0].dtype,
        )
        scheme = next(name for name, each in SCHEMES.items() if (each.kind, each.narrow, each.wide) == types)
        found, first = [], -tile.columns.start
        for layout, shard in zip(tile.wide, buffers[1:], strict=True):
            start, stop = max(first, 0), min(first + layout.lines, len(tile.columns))
            plain = panel_layout(layout.dtype, stop - start, layout.depth)
            packed = pack_shard(plain, layout.view(shard, "rows")[start - first : stop - first])
            epilogue = tile.epilogue.part(slice(None), slice(start, stop))
            part = dataclasses.replace(
                tile, scheme=scheme, wide=(plain,), columns=range(stop - start), epilogue=epilogue
            )
            arrays = self.run(part, [buffers[0], packed])
            found.append((arrays["values"], arrays["indices"] + start))
            first += layout.lines
        values, indices = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
        return best(values, indices, top)

"""How a native job's scores reach each kind of output: written whole, cut to each row's best, or listed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, ffi
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._ops.outputs import Arrays, Dense, OutputKind
from tilemul_workers._ops.threshold import Threshold, compressed
from tilemul_workers._ops.top_k import TopK

if TYPE_CHECKING:
    from tilemul_workers._engine.binding import NativeJob

_ENTRY = np.dtype([("line", np.int32), ("index", np.int32), ("bits", np.uint64)])  # a `tm_entry`


def _collect_all(job: "NativeJob", tile: Tile, kind: OutputKind, out: Array | None) -> Arrays:
    native = job.struct
    if out is None:
        out = (np.empty if tile.diagonal is None else np.zeros)(tile.result_shape, tile.epilogue.out_dtype)
    native.out = address(out)
    native.out_stride = stride = out.strides[0]
    if tile.transposed and stride == out.itemsize and out.shape[1] == 1:
        native.transposed = False  # one column is one row, as memory goes
    job.multiply()
    return {"result": out}


def _select(job: "NativeJob", tile: Tile, kind: TopK | Threshold) -> None:
    """Runs the job with a cutoff for each row, which starts at the threshold."""
    native, rows = job.struct, tile.result_shape[0]
    native.best = _best = ffi.new("tm_best[]", rows)
    native.largest, native.result_lines = kind.largest, rows
    if kind.threshold is not None:
        threshold = np.array([kind.threshold], tile.epilogue.out_dtype)
        native.threshold = address(threshold)
    job.multiply()


def _collect_best(job: "NativeJob", tile: Tile, kind: TopK, out: Array | None) -> Arrays:
    native, (rows, columns) = job.struct, tile.result_shape
    native.k = k = kind.kept(columns)
    # More room saves cutting it down, but leaves the cutoff lower, so a job that skips scores has less.
    native.room = room = 1 + (kind.held(columns) if job.has_all_scores else min(k + k // 4, columns))
    ranks = np.empty((rows, room, 2), np.uint64)
    values, indices = np.empty((rows, k), tile.epilogue.out_dtype), np.empty((rows, k), np.int64)
    native.ranks, native.out, native.best_indices = address(ranks), address(values), address(indices)
    _select(job, tile, kind)
    return {"values": values, "indices": indices}


def _collect_passing(job: "NativeJob", tile: Tile, kind: Threshold, out: Array | None) -> Arrays:
    native, found, count = job.struct, np.empty(tile.room, _ENTRY), np.zeros(1, np.int64)
    native.found, native.found_count = address(found.view(np.int64)), address(count)
    native.found_room = len(found)
    _select(job, tile, kind)
    if count[0] > len(found):
        raise TileTooFull(int(count[0]))
    found = found[: count[0]]
    values = found["bits"][:, None].view(tile.epilogue.out_dtype)[:, 0]
    return compressed(found["line"], found["index"], values, tile.result_shape[0], in_order=False)


COLLECTORS: dict[type, Callable[["NativeJob", Tile, Any, Array | None], Arrays]] = {
    Dense: _collect_all,
    TopK: _collect_best,
    Threshold: _collect_passing,
}

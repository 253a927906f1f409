"""How a native job's scores reach each kind of output: written whole, kept in heaps, or listed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, lib
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._ops.outputs import Arrays, Dense, OutputKind
from tilemul_workers._ops.threshold import Threshold, compressed
from tilemul_workers._ops.top_k import TopK

if TYPE_CHECKING:
    from tilemul_workers._engine.binding import NativeJob

_MOST_INSERTED = 64  # C sorts by insertion, and NumPy is faster for longer rows
_ENTRY = np.dtype([("line", np.int32), ("index", np.int32), ("bits", np.uint64)])  # a `tm_entry`


def _collect_all(job: "NativeJob", tile: Tile, kind: OutputKind, out: Array | None) -> Arrays:
    """Writes every score, and leaves any selecting to NumPy."""
    native = job.struct
    if out is None:
        out = np.empty(tile.result_shape, tile.epilogue.out_dtype)
    native.out = address(out)
    native.out_stride = stride = out.strides[0]
    if tile.transposed and stride == out.itemsize and out.shape[1] == 1:
        native.transposed = False  # one column is one row, as memory goes
    job.multiply()
    return tile.select(out) if kind.selects else {"result": out}


def _fill_heaps(job: "NativeJob", tile: Tile, kind: TopK | Threshold, k: int) -> Array:
    """Runs the job, and gives each row's k `tm_candidate`s. Blank ones hold the threshold."""
    native, rows = job.struct, tile.result_shape[0]
    heaps, locks = np.empty((rows, k, 3), np.int64), np.zeros(rows, np.int32)
    native.heaps, native.locks = address(heaps), address(locks)
    native.k, native.largest, native.result_lines = k, kind.largest, rows
    if kind.threshold is not None:
        threshold = np.array([kind.threshold], tile.epilogue.out_dtype)
        native.threshold = address(threshold)
    job.multiply()
    return heaps


def _collect_best(job: "NativeJob", tile: Tile, kind: TopK, out: Array | None) -> Arrays:
    columns = tile.result_shape[1]
    if job.has_all_scores and not kind.uses_heap(columns):
        return _collect_all(job, tile, kind, None)
    heaps = _fill_heaps(job, tile, kind, kind.kept(columns))
    shape, dtype = heaps.shape[:2], tile.epilogue.out_dtype
    if shape[1] > _MOST_INSERTED:
        return kind.best(heaps[:, :, 2:].view(dtype)[:, :, 0], heaps[:, :, 1])
    values, indices = np.empty(shape, dtype), np.empty(shape, np.int64)
    blanks = lib.tm_order_best(job.struct, address(values), address(indices))
    return kind.best(values, indices) if blanks else {"values": values, "indices": indices}


def _collect_passing(job: "NativeJob", tile: Tile, kind: Threshold, out: Array | None) -> Arrays:
    native, found, count = job.struct, np.empty(tile.room, _ENTRY), np.zeros(1, np.int64)
    native.found, native.found_count = address(found.view(np.int64)), address(count)
    native.found_room = len(found)
    _fill_heaps(job, tile, kind, 1)
    if count[0] > len(found):
        raise TileTooFull
    found = found[: count[0]]
    values = found["bits"][:, None].view(tile.epilogue.out_dtype)[:, 0]
    return compressed(found["line"], found["index"], values, tile.result_shape[0], in_order=False)


COLLECTORS: dict[type, Callable[["NativeJob", Tile, Any, Array | None], Arrays]] = {
    Dense: _collect_all,
    TopK: _collect_best,
    Threshold: _collect_passing,
}

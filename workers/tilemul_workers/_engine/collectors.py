"""How a native job's scores reach each kind of output: written whole, kept in heaps, or listed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, lib
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._ops.outputs import Arrays, Dense, OutputKind
from tilemul_workers._ops.threshold import Threshold, compressed
from tilemul_workers._ops.top_k import TopK

if TYPE_CHECKING:
    from tilemul_workers._engine.binding import NativeJob

_MOST_INSERTED = 64  # C sorts by insertion, and NumPy is quicker for longer rows
_ENTRY = np.dtype([("line", np.int32), ("index", np.int32), ("bits", np.uint64)])  # a `tm_entry`


def _collect_all(job: "NativeJob", kind: OutputKind, out: Array | None) -> Arrays:
    """Writes every score, and leaves any selecting to NumPy."""
    native, tile = job.struct, job.tile
    out = np.empty(tile.result_shape, tile.epilogue.out_dtype) if out is None else out
    native.out, native.out_stride = job.point(out), out.strides[0]
    # One column is one row, as memory goes.
    native.transposed = tile.transposed and (out.shape[1], out.strides[0]) != (1, out.itemsize)
    job.multiply()
    return tile.select(out)


def _start_heaps(job: "NativeJob", kind: TopK | Threshold, k: int) -> Array:
    """Gives each row's k `tm_candidate`s. They start as blanks, which hold the threshold."""
    native, rows = job.struct, job.tile.result_shape[0]
    heaps = np.empty((rows, k, 3), np.int64)
    native.heaps, native.locks = job.point(heaps), job.point(np.zeros(rows, np.int32))
    native.k, native.largest, native.result_lines = k, kind.largest, rows
    if kind.threshold is not None:
        native.threshold = job.point(np.array([kind.threshold], job.tile.epilogue.out_dtype))
    return heaps


def _collect_best(job: "NativeJob", kind: TopK, out: Array | None) -> Arrays:
    columns = job.tile.result_shape[1]
    if job.has_all_scores and not kind.uses_heap(columns):
        return _collect_all(job, kind, None)
    heaps = _start_heaps(job, kind, kind.kept(columns))
    job.multiply()
    shape, dtype = heaps.shape[:2], job.tile.epilogue.out_dtype
    if shape[1] > _MOST_INSERTED:
        return kind.best(heaps[:, :, 2:].view(dtype)[:, :, 0], heaps[:, :, 1])
    values, indices = np.empty(shape, dtype), np.empty(shape, np.int64)
    blanks = lib.tm_order_best(job.struct, address(values), address(indices))
    return kind.best(values, indices) if blanks else {"values": values, "indices": indices}


def _collect_passing(job: "NativeJob", kind: Threshold, out: Array | None) -> Arrays:
    native, tile = job.struct, job.tile
    _start_heaps(job, kind, 1)
    found, count = np.empty(tile.room, _ENTRY), np.zeros(1, np.int64)
    native.found, native.found_count, native.found_room = (
        job.point(found.view(np.int64)),
        job.point(count),
        len(found),
    )
    job.multiply()
    if count[0] > len(found):
        raise TileTooFull
    found = found[: count[0]]
    values = found["bits"][:, None].view(tile.epilogue.out_dtype)[:, 0]
    return compressed(found["line"], found["index"], values, tile.result_shape[0], in_order=False)


COLLECTORS: dict[type, Callable[["NativeJob", Any, Array | None], Arrays]] = {
    Dense: _collect_all,
    TopK: _collect_best,
    Threshold: _collect_passing,
}

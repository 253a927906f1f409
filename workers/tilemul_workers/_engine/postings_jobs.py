"""The native jobs of sparse times sparse: compressed rows against posting lists (`_c/multiply/postings.c`).

Their tiles span whole shards of the wide side.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.sparse import transposed
from tilemul_workers._engine.binding import NativeJob
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.native import address, ffi, lib
from tilemul_workers._engine.postings import term_shift
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._ops.outputs import Arrays
from tilemul_workers._ops.threshold import Threshold

_SECONDS_A_THREAD = 50e-6  # less work does not pay for waking one


def _native_lists(layout: ShardLayout, shard: Array, first_column: int) -> dict[str, Any]:
    start = ffi.from_buffer(shard)
    fields = {name: ffi.cast("void *", start + part.offset) for name, part in layout.parts.items()}
    if "peaks" in fields:
        fields["signatures"] = list(map(address, layout.view(shard, "signatures")))
        fields["key_count"] = layout.parts["peaks"].shape[0]
    sizes = {"line_count": layout.lines, "posting_count": layout.nonzeros}
    return fields | sizes | {"first_column": first_column, "shift": term_shift(layout)}


def as_result(tile: Tile, rows: Arrays) -> Arrays:
    """A tile's sparse output, from one that has a row for each narrow line."""
    if not tile.transposed:
        return rows
    matrix = transposed(Csr(rows["data"], rows["indices"], rows["indptr"], tile.result_shape[::-1]))
    return {"indptr": matrix.indptr, "indices": matrix.indices, "data": matrix.data}


class PostingsJob(NativeJob):
    """Offers its candidates to each row's best, in any order. Both kernels can."""

    has_all_scores = False

    def _set_up(self, tile: Tile) -> None:
        job = self.struct
        firsts = np.cumsum([0, *(layout.lines for layout in tile.wide)]).tolist()
        assert tile.columns == range(firsts[-1])
        job.lists = self._lists = ffi.new(
            "tm_lists[]", list(map(_native_lists, tile.wide, self._shards, firsts))
        )
        job.list_count = len(tile.wide)
        job.most_threads = 1 + int(tile.expected_seconds * self._pool.threads / _SECONDS_A_THREAD)
        self.scored = np.zeros(1, np.int64)
        """How many pairs it has scored."""
        job.scored = address(self.scored)

    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> None:
        job = self.struct
        job.narrow, job.indices, job.indptr = map(address, tile.narrow_lines(buffers[0]))
        job.most_threads = min(job.most_threads, len(tile.rows))


class AccumulatingJob(PostingsJob):
    """The plain kernel finds a row's candidates in order, so it writes a sparse result's rows as they are."""

    def _collect(self, tile: Tile, out: Array | None) -> Arrays:
        if isinstance(tile.output_kind, Threshold):
            return as_result(tile, self._write_rows(tile, tile.output_kind))
        return super()._collect(tile, out)

    def _write_rows(self, tile: Tile, kind: Threshold) -> Arrays:
        job, room, height = self.struct, tile.room, len(tile.rows)
        job.result_lines, job.largest = height, kind.largest
        if kind.threshold is not None:
            threshold = np.array([kind.threshold], tile.epilogue.out_dtype)
            job.threshold = address(threshold)
        found = indices, data = np.empty(room, np.int32), np.empty(room, tile.epilogue.out_dtype)
        (starts, counts), total = np.empty((2, height), np.int64), np.zeros(1, np.int64)
        job.sparse_rows = address(starts), address(counts), address(indices), address(data)
        job.found_count, job.found_room = address(total), room
        self.multiply()
        if total[0] > room:
            raise TileTooFull(int(total[0]))
        indptr = np.append(0, counts.cumsum())
        # Threads write rows as they finish them. A copy also frees the room that a small result leaves.
        if 2 * total[0] < room or (starts != indptr[:-1]).any():
            indices, data = (np.empty(total[0], array.dtype) for array in found)
            lib.tm_order_rows(job, address(indices), address(data))
        return {"indptr": indptr, "indices": indices[: total[0]], "data": data[: total[0]]}

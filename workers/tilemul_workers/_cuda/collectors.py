"""How a GPU's scores reach each kind of output: fetched whole, or selected from where they lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul_workers._cuda.arguments import ENTRY, TYPE_CODES
from tilemul_workers._cuda.operands import Fields, mask_fields
from tilemul_workers._cuda.scores import Piece, Scores
from tilemul_workers._engine.gpu_shapes import THREADS
from tilemul_workers._engine.rounding import ceil_div
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._ops.outputs import Arrays
from tilemul_workers._ops.threshold import Threshold, compressed
from tilemul_workers._ops.top_k import BLANK, TopK

MOST_ROWS = 32768
"""In one launch, as a grid has under 2**16 rows of blocks."""

_BLOCKS_A_MULTIPROCESSOR = 4
_LEAST_SHARE = 4096  # of a row's scores, for a block of its own
_MOST_MERGED = 4096  # entries of one row's shares


def fetch_all(scores: Scores, out: Array | None) -> Arrays:
    """Computes and downloads all scores. Each piece travels while the next is computed."""
    tile, dtype = scores.tile, scores.tile.epilogue.out_dtype
    result = np.empty(tile.result_shape, dtype) if out is None else out

    def land(piece: Piece, arrived: Callable[[], list[Array]]) -> None:
        rows, columns = piece.rows, piece.columns
        fetched = arrived()[0].view(dtype).reshape(len(rows), piece.pitch)
        result[rows.start : rows.stop, columns.start : columns.stop] = fetched[:, : len(columns)]

    travelling: list[tuple[Piece, Callable[[], list[Array]]]] = []
    narrow, wide = scores.pieces(range(len(tile.rows)), max(tile.result_shape))
    for number, (run, rows) in enumerate((run, rows) for run in wide for rows in narrow):
        piece = scores.compute(rows, run, f"scores {number % 2}")
        travelling.append(
            (piece, scores.space.fetch((piece.address, len(piece.rows) * piece.pitch * dtype.itemsize)))
        )
        if number:
            land(*travelling.pop(0))
    land(*travelling.pop())
    return {"result": result}


def _values(entries: Array, dtype: DType) -> Array:
    return entries["bits"].astype(f"u{dtype.itemsize}").view(dtype)


class Selector(ABC):
    """Selects for a batch of rows at a time: `begin`, any number of `offer`s, and then `take`."""

    def __init__(self, scores: Scores, kind: TopK | Threshold) -> None:
        self._space, self._tile, self._dtype = scores.space, scores.tile, scores.tile.epilogue.out_dtype
        self.k = kind.kept(self._tile.result_shape[1]) if isinstance(kind, TopK) else 0
        self.most_rows = max(1, min(MOST_ROWS, self._space.piece_bytes // (ENTRY.itemsize * self.k + 1)))
        self._rows = range(0)
        self._fields: Fields = {
            "mask": mask_fields(self._space, self._tile.mask, *self._tile.result_shape),
            "k": self.k,
            "type": TYPE_CODES[self._dtype],
            "largest": kind.largest,
        }
        if kind.threshold is not None:
            bits = np.array([kind.threshold], self._dtype).view(f"u{self._dtype.itemsize}")
            self._fields |= {"threshold": int(bits[0]), "has_threshold": True}

    def blocks_a_row(self, scores: int) -> int:
        """The blocks to launch for each row: a thread for each score, or fewer threads that loop."""
        enough = ceil_div(_BLOCKS_A_MULTIPROCESSOR * self._space.multiprocessors, len(self._rows))
        return min(enough, ceil_div(scores, THREADS))

    def begin(self, rows: range, columns_at_once: int) -> Fields:
        """The `Selection` of these rows, without any scores. For candidates, `columns_at_once` is 0."""
        self._rows = rows
        own = {"first_row": rows.start, "rows": len(rows), "is_fresh": True}
        return self._fields | own | self._set_aside(columns_at_once)

    @abstractmethod
    def _set_aside(self, columns_at_once: int) -> Fields: ...

    @abstractmethod
    def offer(self, selection: Any) -> None: ...

    @abstractmethod
    def fetch(self, *also: tuple[int, int]) -> list[Array]:
        """Waits for the batch's selection, and gives the bytes that were `also` asked for."""

    @abstractmethod
    def take(self, wanted: Array | None = None) -> None:
        """Adds what was fetched to the output. Rows that are not `wanted` come again in another batch."""

    @abstractmethod
    def arrays(self) -> Arrays: ...


class _Best(Selector):
    def __init__(self, scores: Scores, kind: TopK) -> None:
        super().__init__(scores, kind)
        self._kind, shape = kind, (self._tile.result_shape[0], self.k)
        self._arrays = {"values": np.empty(shape, self._dtype), "indices": np.empty(shape, np.int64)}

    def _set_aside(self, columns_at_once: int) -> Fields:
        most = min(columns_at_once // _LEAST_SHARE, _MOST_MERGED // self.k)
        self._shares = max(1, min(most, self.blocks_a_row(columns_at_once)))
        nbytes = len(self._rows) * self._shares * self.k * ENTRY.itemsize
        self._kept = self._space.scratch("kept", nbytes), nbytes
        return {"kept": self._kept[0]}

    def offer(self, selection: Any) -> None:
        self._space.launch("keep_best", selection, self._shares, len(self._rows))

    def fetch(self, *also: tuple[int, int]) -> list[Array]:
        self._fetched, *others = self._space.fetch(self._kept, *also)()
        return others

    def take(self, wanted: Array | None = None) -> None:
        entries = self._fetched.view(ENTRY).reshape(len(self._rows), -1)
        arrays = {"values": _values(entries, self._dtype), "indices": entries["column"]}
        if self._shares > 1 or entries["column"][:, -1].min() < 0:
            arrays = self._kind.best(
                arrays["values"], np.where(entries["column"] < 0, np.int64(BLANK), entries["column"])
            )
        for name, whole in self._arrays.items():
            whole[self._rows.start : self._rows.stop] = arrays[name][:, : self.k]

    def arrays(self) -> Arrays:
        return self._arrays


class _Passing(Selector):
    def __init__(self, scores: Scores, kind: Threshold) -> None:
        super().__init__(scores, kind)
        self._room, self._taken = self._tile.room, [np.empty(0, ENTRY)]

    def _set_aside(self, columns_at_once: int) -> Fields:
        self._kept = self._space.scratch("kept", self._tile.room * ENTRY.itemsize)
        self._found = self._space.zeros("found", 8)
        return {"kept": self._kept, "found": self._found, "room": self._room}

    def offer(self, selection: Any) -> None:
        self._space.launch("list_passing", selection, self.blocks_a_row(selection.capacity), len(self._rows))

    def fetch(self, *also: tuple[int, int]) -> list[Array]:
        found, *others = self._space.fetch((self._found, 8), *also)()
        if (count := int(found.view(np.int64)[0])) > self._room:
            raise TileTooFull(count)
        self._fetched = self._space.fetch((self._kept, count * ENTRY.itemsize))()[0].view(ENTRY)
        return others

    def take(self, wanted: Array | None = None) -> None:
        entries = self._fetched
        self._taken.append(
            entries.copy() if wanted is None else entries[wanted[entries["row"] - self._rows.start]]
        )
        self._room -= len(self._taken[-1])

    def arrays(self) -> Arrays:
        entries, height = np.concatenate(self._taken), self._tile.result_shape[0]
        return compressed(
            entries["row"], entries["column"], _values(entries, self._dtype), height, in_order=False
        )


SELECTORS: dict[type, Callable[[Scores, Any], Selector]] = {TopK: _Best, Threshold: _Passing}

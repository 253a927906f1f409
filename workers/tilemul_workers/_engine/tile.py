"""One call's worth of work for an engine: a rectangle of the result, over at most one group of depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import CsrRows, ShardLayout, unpack_shard
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, Arrays, OutputKind

MOST_ENTRIES = 1 << 21
"""The room in a tile's sparse output, by default."""

PASSES = "passes"
"""A scan's output has this array too: how many scores it took by their prefixes, in 8 bits, and in full."""


class TileTooFull(Exception):
    """More of a tile's scores pass than it has room for. The caller cuts it up."""

    def __init__(self, entries: int) -> None:
        super().__init__(entries)
        self.entries = entries  # at least so many pass


@dataclass(slots=True, eq=False)
class Tile:
    """It travels with its buffers: first the narrow side, then the wide side's shards, which are neighbours.

    The engine trusts it, and gives what `output_kind.select` would for its scores.
    """

    scheme: str
    narrow: ShardLayout | None  # None: the buffer is just the tile's rows, unpacked
    wide: tuple[ShardLayout, ...]
    rows: range  # within the narrow buffer
    columns: range  # counted from the first shard's first line, and starting on a panel's edge
    epilogue: Epilogue
    transposed: bool = False  # the result is columns by rows
    output_kind: OutputKind = DENSE
    items: int = 1  # a stack: both buffers are then unpacked, with a first axis of this length
    family: str | None = None
    traversal: str = "auto"
    expected_seconds: float = 0.0
    mask: Mask | None = None  # of the result, so it does not turn with `transposed`
    most_entries: int = MOST_ENTRIES
    diagonal: int | None = None  # if set, a score whose row is past its column plus this may be any number

    @property
    def depth(self) -> int:
        return self.wide[0].depth

    @property
    def result_shape(self) -> tuple[int, int]:
        rows, columns = self.items * len(self.rows), len(self.columns)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def room(self) -> int:
        """How many entries its sparse output may have. One line of the narrow side always fits."""
        return min(max(self.most_entries, len(self.columns)), len(self.rows) * len(self.columns))

    def select(self, scores: Array) -> Arrays:
        """Its output, from all its scores."""
        return self.output_kind.select(scores, self.mask.allowed(*scores.shape) if self.mask else None)

    def narrow_lines(self, buffer: Any) -> Any:
        """Its own rows of the narrow buffer: an array, or `CsrRows`."""
        if self.narrow is None:
            return buffer
        lines: Array | CsrRows = unpack_shard(self.narrow, buffer)
        if isinstance(lines, CsrRows):
            return lines._replace(indptr=lines.indptr[self.rows.start : self.rows.stop + 1])
        return lines[self.rows.start : self.rows.stop]


class BoundTile(Protocol):
    """A tile's kernel and wide shards on a device. It keeps none of the tile's values."""

    def run(self, tile: Tile, buffers: Sequence[Any], out: Array | None = None) -> Arrays:
        """Runs the tile that was bound, or one that differs in its rows and values. One thread at a time.

        An unpacked wide side may differ too. `out`, contiguous along its rows, takes a dense result.
        """

"""One call's worth of work for an engine: a rectangle of the result, over at most one group of depth."""

from dataclasses import dataclass
from typing import Protocol

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import CsrRows, ShardLayout, unpack_shard
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, Arrays, OutputKind

PASSES = "passes"
"""A scan's output has this array too: how many scores it took by their heads, in 8 bits, and in full."""


class TileTooFull(Exception):
    """More of a tile's scores pass than it has room for. The caller cuts it up."""


@dataclass(frozen=True, eq=False)
class Tile:
    """It travels with its buffers: first the narrow side, then the wide side's shards, which are neighbours.

    The engine trusts it, and gives what `output_kind.select` would for its scores.
    """

    scheme: str
    narrow: ShardLayout | None  # None: the buffer is a plain 2-D array
    wide: tuple[ShardLayout, ...]
    rows: range  # within the narrow buffer
    columns: range  # counted from the first shard's first line, and starting on a panel's edge
    epilogue: Epilogue
    transposed: bool = False  # the result is columns by rows
    output_kind: OutputKind = DENSE
    items: int = 1  # a stack: item i pairs the i-th run of `rows` with the i-th run of whole panels
    family: str | None = None
    traversal: str = "auto"
    expected_seconds: float = 0.0
    mask: Mask | None = None  # of the result, so it does not turn with `transposed`
    most_entries: int = 1 << 21  # in a sparse output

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

    def with_mask(self, mask: Mask | None) -> "Tile":
        """As `dataclasses.replace`, in a tenth of its time."""
        twin = object.__new__(Tile)
        vars(twin).update(vars(self), mask=mask)
        return twin

    def select(self, scores: Array) -> Arrays:
        """Its output, from all its scores."""
        return self.output_kind.select(scores, self.mask.allowed(*scores.shape) if self.mask else None)

    def narrow_lines(self, buffer: Array) -> Array | CsrRows:
        """Its own rows of the narrow buffer."""
        start, stop = self.rows.start, self.rows.start + self.items * len(self.rows)
        lines: Array | CsrRows = buffer if self.narrow is None else unpack_shard(self.narrow, buffer)
        if isinstance(lines, CsrRows):
            return lines._replace(indptr=lines.indptr[start : stop + 1])
        return lines[start:stop]


class BoundTile(Protocol):
    """A tile with its wide side on a device, ready for one narrow buffer after another."""

    tile: Tile
    """Between uses, one with a mask may give way to the same tile with another mask."""

    own_bytes: int
    """What it keeps alive beside the shards."""

    def run(self, narrow: Array, out: Array | None = None) -> Arrays:
        """One thread at a time. `out`, contiguous along its rows, saves a copy of a dense result."""

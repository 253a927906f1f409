"""A plan: everything that was decided about a product of two plain matrices, in the engine's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilemul._contract.dtypes import DTYPES
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.dispatch import Needs
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, Extent, OutputKind
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.searches import Searches
from tilemul_workers._planning.sparse_pairs import RowWork

Placement = Literal["small", "long", "workers"]
"""The first two run in the scheduler's own process: among the small products, or on its one long turn."""


class TileBounds(NamedTuple):
    """Where a tile lies: among the lines of the two sides, and among their shards."""

    rows: range
    columns: range
    group: int
    narrow: int  # the index of its narrow shard
    wide: range  # and those of its wide ones
    core_seconds: float

    def quarters(self) -> "list[TileBounds]":
        """The same tile as up to four, each with some of its rows."""
        rows, each = self.rows, -(-len(self.rows) // 4)
        parts = [rows[start : start + each] for start in range(0, len(rows), each)]
        return [self._replace(rows=part, core_seconds=self.core_seconds / len(parts)) for part in parts]


@dataclass(frozen=True, eq=False)
class Plan:
    """`choose_kernel` fills in the first part, and `make_plan` the rest."""

    kernel: Kernel
    needs: Needs
    narrow: PackedSide
    wide: PackedSide
    transposed: bool  # `a` is the wide side
    epilogue: Epilogue  # narrow lines by wide lines, with the zero points that the kernel takes
    output_kind: OutputKind
    mask: Mask | None
    items: int
    item_columns: int
    block_traversal: str  # within a tile, as it was asked for
    row_work: RowWork | None = None  # for two sparse sides
    searches: Searches | None = None  # for a scan of cached shards: how earlier ones went

    placement: Placement = "workers"
    tiles: tuple[TileBounds, ...] = ()
    tile_nodes: tuple[str, ...] = ()
    traversal: str = "linear"
    nodes: Sequence[Node] = ()
    claims: dict[ShardKey, int] = field(default_factory=dict)  # the cached shards that it reads
    stream_bytes: int = 0  # the room on each node for shards that are not cached
    flight_bytes: int = 0  # that, and the room for results on their way
    tile_entries: int = Tile.most_entries
    gpu_refusal: str | None = None  # why the CPU has it, where there are GPUs

    @property
    def in_process(self) -> bool:
        return self.placement != "workers"

    @property
    def groups(self) -> int:
        """Into how many parts the depth is split."""
        return len(self.wide.sharding.groups)

    def extent(self, bounds: TileBounds) -> Extent:
        """A tile's place in the user's result."""
        rows, columns = bounds.rows, range(self.item_columns) if self.items > 1 else bounds.columns
        if self.transposed:
            rows, columns = columns, rows
        return rows.start, rows.stop, columns.start, columns.stop

    def mask_of(self, bounds: TileBounds) -> Mask | None:
        if self.mask is None:
            return None
        top, bottom, left, right = self.extent(bounds)
        return self.mask.part(slice(top, bottom), slice(left, right))

    def tile(self, bounds: TileBounds, narrow: ShardLayout | None, threads: int) -> Tile:
        """What an engine is to do. Without a layout, the narrow buffer holds just the tile's rows."""
        rows, columns, sums = bounds.rows, bounds.columns, self.needs.sums
        top = rows.start - self.narrow.sharding.edges[bounds.narrow] if narrow else 0
        left = columns.start - self.wide.sharding.edges[bounds.wide.start]
        epilogue = self.epilogue.part(slice(rows.start, rows.stop), slice(columns.start, columns.stop))
        whole = self.groups == 1
        return Tile(
            scheme=self.kernel.scheme.name,
            narrow=narrow,
            wide=self.wide.sharding.layouts[bounds.group][bounds.wide.start : bounds.wide.stop],
            rows=range(top, top + len(rows) // self.items),
            columns=range(left, left + (self.item_columns or len(columns))),
            epilogue=epilogue
            if whole
            else epilogue.sums_only(DTYPES["int64" if sums == "integer" else sums]),
            transposed=self.transposed,
            output_kind=self.output_kind if whole else DENSE,
            items=self.items,
            family=self.needs.family,
            traversal=self.block_traversal,
            expected_seconds=bounds.core_seconds / threads,
            mask=self.mask_of(bounds) if whole else None,
            most_entries=self.tile_entries,
        )

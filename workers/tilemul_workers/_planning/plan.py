"""A plan: everything that was decided about a product of two plain matrices, in the engine's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.dispatch import Needs
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.tile import MOST_ENTRIES, Tile
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._operands.side import Conversion, Side
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, Extent
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.search_stats import SearchStats
from tilemul_workers._planning.sparse_pairs import RowWork
from tilemul_workers._product.product import Product


class Reading(NamedTuple):
    """How a kernel reads a product: which side is wide, and how the values of each are converted."""

    transposed: bool  # `a` is the wide side
    narrow: Conversion
    wide: Conversion
    fits_int32: bool
    integer_sums: bool

    def is_triangular(self, product: Product) -> bool:
        """Whether the kernel may leave out what lies below the diagonal of a dense result."""
        kind = product.output_kind
        return kind.mirrored and not (kind.selects or self.transposed)

    def epilogue(self, product: Product) -> Epilogue:
        """The product's epilogue as narrow lines by wide lines, with its zero points and norms."""
        epilogue, signature = product.epilogue, product.signature
        if self.transposed:
            epilogue = epilogue.transposed()
        if not (signature.has_integers or signature.cosine):
            return epilogue
        narrow, wide = (product.b, product.a) if self.transposed else (product.a, product.b)
        epilogue = epilogue.copy()
        epilogue.fits_int32 = self.fits_int32
        epilogue.row_zero = _zero_left(narrow, self.narrow, (-1, 1))
        epilogue.column_zero = _zero_left(wide, self.wide, (1, -1))
        if signature.cosine:
            rows, columns = narrow.norms(signature.cosine), wide.norms(signature.cosine)
            epilogue.row_norm, epilogue.column_norm = rows.inverses[..., None], columns.inverses[..., None, :]
            epilogue.row_self, epilogue.column_self = rows.selves[..., None], columns.selves[..., None, :]
            epilogue.integer_sums = self.integer_sums
        return epilogue


def _zero_left(side: Side[Any], conversion: Conversion, shape: tuple[int, int]) -> Array | None:
    """The zero point of a side's converted values, unless it is 0."""
    if conversion.subtracts_zero_point or side.zero_point is None:
        return np.array([[conversion.moved]]) if conversion.moved else None
    zero: Array = side.zero_point + conversion.moved
    return zero.reshape(shape) if zero.any() else None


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
class ExecutionPlan:
    """`choose_kernel` fills in the first part, and `make_plan` the rest."""

    product: Product
    kernel: Kernel
    needs: Needs
    reading: Reading
    narrow: PackedSide
    wide: PackedSide
    row_work: RowWork | None = None  # for two sparse sides
    searches: SearchStats | None = None  # for a scan of cached shards: how earlier ones went

    inline: bool = False  # it runs in this process, and not on the backend
    seconds: float = 0  # how long it should take on one node, without packing
    streams: bool = False  # a side should be cached, but there is no room
    tiles: tuple[TileBounds, ...] = ()
    tile_nodes: tuple[str, ...] = ()
    traversal: str = "linear"
    nodes: Sequence[Node] = ()
    claims: dict[ShardKey, int] = field(default_factory=dict)  # the cached shards that it reads
    stream_bytes: int = 0  # the room on each node for shards that are not cached
    flight_bytes: int = 0  # that, and the room for results on their way
    tile_entries: int = MOST_ENTRIES
    gpu_refusal: str | None = None  # why the CPU has it, where there are GPUs

    @property
    def transposed(self) -> bool:
        return self.reading.transposed

    @cached_property
    def epilogue(self) -> Epilogue:
        return self.reading.epilogue(self.product)

    @property
    def groups(self) -> int:
        """Into how many parts the depth is split."""
        return len(self.wide.sharding.groups)

    def extent(self, bounds: TileBounds) -> Extent:
        """A tile's place in the user's result."""
        rows, columns = bounds.rows, bounds.columns
        if self.transposed:
            rows, columns = columns, rows
        return rows.start, rows.stop * self.product.items, columns.start, columns.stop

    def mask_of(self, bounds: TileBounds) -> Mask | None:
        if (mask := self.product.mask) is None:
            return None
        top, bottom, left, right = self.extent(bounds)
        return mask.part(slice(top, bottom), slice(left, right))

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
            rows=range(top, top + len(rows)),
            columns=range(left, left + len(columns)),
            epilogue=epilogue
            if whole
            else epilogue.sums_only(DTYPES["int64" if sums == "integer" else sums]),
            transposed=self.transposed,
            output_kind=self.product.output_kind if whole else DENSE,
            items=self.product.items,
            family=self.needs.family,
            traversal=self.product.options.traversal,
            expected_seconds=bounds.core_seconds / threads,
            mask=self.mask_of(bounds) if whole else None,
            most_entries=self.tile_entries,
            diagonal=columns.start - rows.start if self.reading.is_triangular(self.product) else None,
        )

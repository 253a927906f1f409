"""Small products come again and again with only new inline values, or a new mask. Those skip planning.

Planning and describing a tile to the engine take some hundred Python calls, each slow in caches that the
product before has just emptied. A replay keeps their outcome, and lasts only as long as its shards do.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul_workers._cache.packed_side import Conversion, PackedSide
from tilemul_workers._engine.forms import FORMS, pack_shard
from tilemul_workers._engine.tile import PASSES, BoundTile
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, ArrayType, OutputKind, Result
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.norms import write_inverse_norms
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.searches import Searches
from tilemul_workers._product.product import Product
from tilemul_workers._running.backend import Shard

Matrices = Mapping[str, Any]
"""A request's two operands, as "a" and "b". A replay reads only the inline ones."""

_Replay = TypeVar("_Replay")

_MOST_REPLAYS = 128
_MOST_REPLAY_BYTES = 1 << 19  # for vectors such as a bias, and panels of its own. Norms are kept anyway


def can_replay(plan: Plan, tile: BoundTile) -> bool:
    """Whether the plan is one tile that reads its narrow side where it lies, and keeps little alive."""
    wide, own_bytes = plan.wide, tile.own_bytes - np.asarray(plan.epilogue.column_norm).nbytes
    is_repacked = wide.ids == (None,) and wide.form == "panels" and len(wide.sharding.sizes) == 1
    return (
        len(plan.tiles) == 1
        and (wide.cached or is_repacked)
        and FORMS[plan.narrow.form].optional
        and own_bytes + (0 if wide.cached else wide.sharding.nbytes) <= _MOST_REPLAY_BYTES
    )


class Reader(NamedTuple):
    """How an inline operand becomes a side's lines."""

    name: str
    transposed: bool
    conversion: Conversion

    @classmethod
    def of(cls, side: PackedSide) -> Self:
        return cls(side.name, side.transposed, side.conversion)

    def lines(self, matrices: Matrices) -> Array:
        matrix: Array = matrices[self.name]
        return matrix[None] if matrix.ndim == 1 else matrix.T if self.transposed else matrix


class Writer(NamedTuple):
    """How the arrays of a product's only tile become its result."""

    kind: OutputKind
    dtype: DType
    outputs: dict[str, ArrayType]
    searches: Searches | None

    @classmethod
    def of(cls, product: Product, plan: Plan) -> Self:
        return cls(product.output_kind, product.dtype, product.outputs, plan.searches)

    @property
    def is_due(self) -> bool:
        """Whether the searched matrix should get heads now, which takes a plan."""
        return self.searches is not None and self.searches.is_due

    def result(self, arrays: Arrays) -> Result:
        if (passes := arrays.pop(PASSES, None)) is not None and self.searches is not None:
            self.searches.add(passes, len(arrays["values"]))
        arrays = self.kind.finished(arrays, self.dtype)
        return {name: arrays[name].reshape(output.shape) for name, output in self.outputs.items()}


class Replay:
    """A plan of one tile, bound to its shards. It keeps neither operand alive."""

    def __init__(self, product: Product, plan: Plan, tile: BoundTile, first_shard: Array) -> None:
        self._narrow, self._wide, self.writer = (
            Reader.of(plan.narrow),
            Reader.of(plan.wide),
            Writer.of(product, plan),
        )
        self._tile, self._panels = tile, None if plan.wide.cached else first_shard
        self.expected_seconds = tile.tile.expected_seconds
        self._row_norm = plan.epilogue.row_norm  # the tile reads these where they lie
        self.shard_keys, self.extent = tuple(plan.claims), plan.extent(plan.tiles[0])
        tile.tile = self._unmasked = tile.tile.with_mask(None)

    def run(self, matrices: Matrices, mask: Mask | None) -> Result:
        """The result for operands of the same shapes and types as before, and a mask if it had one."""
        lines = self._narrow.lines(matrices)
        if self._panels is not None:
            wide = self._wide.conversion.apply(self._wide.lines(matrices))
            pack_shard(self._unmasked.wide[0], wide, self._panels)
        if self._row_norm is not None:
            write_inverse_norms(lines, self._row_norm)
        if mask is not None:
            top, bottom, left, right = self.extent
            is_whole = mask.exclude is None and mask.start is None  # then the one tile is all of the product
            own = mask if is_whole else mask.part(slice(top, bottom), slice(left, right))
            self._tile.tile = self._unmasked.with_mask(own)
        try:
            return self.writer.result(self._tile.run(self._narrow.conversion.apply(lines)))
        finally:
            self._tile.tile = self._unmasked


class Replays(Generic[_Replay]):
    """The replays by key, for whichever thread runs small products. Others only make entries vanish."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[_Replay, Sequence[Node], list[weakref.ref[Shard]]]] = {}
        self._seen: set[int] = set()

    def find(self, key: Hashable, nodes: Sequence[Node]) -> _Replay | None:
        entry = self._known.get(key)
        return entry[0] if entry is not None and entry[1] is nodes else None

    def has_seen(self, key: Hashable) -> bool:
        """Whether it was asked this before. Many products never come again, and deserve no replay."""
        if len(self._seen) > 16 * _MOST_REPLAYS:
            self._seen.clear()
        count = len(self._seen)
        self._seen.add(hash(key))
        return len(self._seen) == count

    def keep(self, key: Hashable, replay: _Replay, nodes: Sequence[Node], shards: Sequence[Shard]) -> None:
        """Keeps it until any of its shards is freed, or the nodes change."""
        known = self._known
        for oldest in list(known)[: 1 - _MOST_REPLAYS]:
            known.pop(oldest, None)
        known[key] = replay, nodes, [weakref.ref(shard, lambda _: known.pop(key, None)) for shard in shards]

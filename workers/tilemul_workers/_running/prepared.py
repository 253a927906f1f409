"""Prepared products: what an inline product needs beside its values, and the cache that keeps them.

A prepared product serves every product with the same key. The key has only structure: the signature, each
cached operand, the rough size of the others, and the planner's `Facts`. Values come with each call.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilemul_workers._cache.directory import Entry, ShardCache
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import ForEach, Framed, ShardLayout, pack_loose
from tilemul_workers._engine.tile import PASSES, BoundTile, Tile
from tilemul_workers._machine.locks import Lock, RLock
from tilemul_workers._operands.side import Side
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._planning.cache_policy import is_settled
from tilemul_workers._planning.facts import facts_of
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._product.product import Product
from tilemul_workers._running.assembly import from_one_tile
from tilemul_workers._running.backend import Shard, view_of
from tilemul_workers._running.loader import ShardLoader

_CACHE_BYTES = 64 << 20
_OWN_BYTES, _BYTES_A_SHARD = 4096, 1024  # roughly, with the job and its table of blocks


def key_of(product: Product) -> Hashable:
    a, batch = product.a, product.batch
    return (
        product.signature,
        a.name,
        a.key(),
        product.b.key(),
        batch and batch[0].bit_length(),
        facts_of(product),
    )


def can_prepare(plan: ExecutionPlan) -> bool:
    """Whether a plan is one tile in this process."""
    is_whole = plan.wide.cached or len(plan.wide.sharding) == 1
    return plan.inline and len(plan.tiles) == 1 and is_whole and len(plan.narrow.sharding) == plan.groups == 1


def can_keep(plan: ExecutionPlan) -> bool:
    """Whether a plan is right for other values too, and was not forced by a lack of room in the cache."""
    sides = plan.narrow, plan.wide
    return (
        not plan.streams
        and (plan.wide.cached or plan.kernel.scheme.kind != "scan")
        and all(is_settled(each.side) and not (each.cached and each.subtracted is not None) for each in sides)
    )


class Prepared:
    """A plan's kernel, bound to its cached shards. It keeps no operand alive. Any thread may run it."""

    def __init__(
        self, plan: ExecutionPlan, loader: ShardLoader, engine: Engine, on_all_cores: ForEach
    ) -> None:
        [bounds], node, narrow, wide = plan.tiles, plan.nodes[0], plan.narrow, plan.wide
        self.searches, self._reading, self._centre = plan.searches, plan.reading, wide.centre
        self._engine, self._on_all_cores, self._lock = node.engine or engine, on_all_cores, Lock()
        self._scheme, self._family = plan.kernel.scheme.name, plan.needs.family
        self._traversal, self._seconds = (
            plan.product.options.traversal,
            bounds.core_seconds / self._engine.threads,
        )
        self._narrow_layout = narrow.sharding.layouts[0][0] if narrow.cached else None
        self._wide_layouts = wide.sharding.layouts[0]
        self._narrow = view_of(loader.shard(narrow, 0, 0, node.id)) if narrow.cached else None
        self._wide = (
            [view_of(loader.shard(wide, 0, at, node.id)) for at in bounds.wide] if wide.cached else None
        )
        self._most_entries = plan.tile_entries
        self._is_unpacked = wide.form == "unpacked"
        self._job: BoundTile | None = None  # a wide side that must be packed anew is bound anew, too
        if wide.cached or self._is_unpacked:
            self._job = self._engine.bind(
                plan.tile(bounds, self._narrow_layout, self._engine.threads), self._wide or ()
            )

    def run(self, product: Product, out: Arrays | None) -> Result:
        """The result of a product that has this one's key. `out` has room for each dense output."""
        reading, kind, mask = self._reading, product.output_kind, product.mask
        narrow, wide = (product.b, product.a) if reading.transposed else (product.a, product.b)
        rows = narrow.read_all(reading.narrow) if self._narrow is None else self._narrow
        layouts, shards = (self._wide_layouts, self._wide) if self._wide else self._uncached(wide)
        tile = Tile(
            self._scheme,
            self._narrow_layout,
            layouts,
            range(narrow.lines),
            range(wide.lines),
            reading.epilogue(product),
            reading.transposed,
            kind,
            product.batch[0] if product.batch else 1,
            self._family,
            self._traversal,
            self._seconds,
            mask and mask.whole(product.a.lines, product.b.lines),
            most_entries=self._most_entries,
        )
        if kind.mirrored and reading.is_triangular(product):
            tile.diagonal = 0
        target = None if out is None or kind.selects else product.as_matrices(out)["result"]
        buffers: list[Any] = [rows, *shards]
        with self._lock:
            arrays = (self._job or self._engine.bind(tile, shards)).run(tile, buffers, target)
        if kind.selects and (passes := arrays.pop(PASSES, None)) is not None and self.searches is not None:
            self.searches.add(passes, narrow.lines)
        return from_one_tile(product, arrays, out)

    def _uncached(self, wide: Side[Any]) -> tuple[tuple[ShardLayout, ...], list[Any]]:
        """The layout and buffer of a wide side that came with this call."""
        layout, lines = wide.layout_like(self._wide_layouts[0]), wide.read_all(self._reading.wide)
        if self._is_unpacked:
            return (layout,), [lines]
        framed = lines if self._centre is None else Framed(np.asarray(lines), self._centre)
        return (layout,), [pack_loose(layout, framed, self._on_all_cores)]


class PreparedCache:
    """The prepared products by key. Each leaves with any of its shards, and the oldest go when it is full."""

    def __init__(self, shards: ShardCache[Shard]) -> None:
        self._shards, self._lock, self._nbytes = shards, RLock(), 0
        self._kept: dict[Hashable, tuple[Prepared, Sequence[Entry[Shard]], object]] = {}
        shards.on_removal = self._discard_dependents

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, key: Hashable, nodes: object) -> Prepared | None:
        """The one that was kept for these nodes. A matrix that is due for prefixes needs a new plan."""
        if (kept := self._kept.get(key)) is None:
            return None
        prepared, entries, its_nodes = kept
        if its_nodes is not nodes or (prepared.searches is not None and prepared.searches.is_due):
            return None
        self._shards.count_hits(entries)
        return prepared

    def keep(self, key: Hashable, prepared: Prepared, entries: Sequence[Entry[Shard]], nodes: object) -> None:
        """The caller has pinned the entries."""
        with self._lock:
            self.discard(key)
            while self._nbytes > _CACHE_BYTES and self._kept:
                self.discard(next(iter(self._kept)))
            for entry in entries:
                entry.dependents.add(key)
            self._nbytes += _OWN_BYTES + _BYTES_A_SHARD * len(entries)
            self._kept[key] = prepared, entries, nodes

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if kept := self._kept.pop(key, None):
                self._nbytes -= _OWN_BYTES + _BYTES_A_SHARD * len(kept[1])
                for entry in kept[1]:
                    entry.dependents.discard(key)

    def _discard_dependents(self, entry: Entry[Shard]) -> None:
        with self._lock:
            for key in list(entry.dependents):
                self.discard(key)

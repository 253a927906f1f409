"""Finds a tile's buffers: in the cache, or packed now.

The scheduler's process packs, because it has the stored files and any node can read any shard. On Ray, a
cached shard costs one copy into the object store. Others stream through a small cache of the product's own.
"""

import time

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.directory import ShardCache, ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.forms import FORMS, ForEach, ShardLayout, aligned_bytes, pack_loose, pack_shard
from tilemul_workers._operands.mapping import check_mappings
from tilemul_workers._planning.cached_forms import SCAN_FORMS, is_shared
from tilemul_workers._planning.plan import ExecutionPlan, TileBounds
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.run import Run

_TRAVELS_WITH_CALL_BYTES = 1 << 20


class ShardLoader:
    """Serves one plan, whose claims are pinned in `cache`. `on_all_cores` shares out the packing."""

    def __init__(
        self, plan: ExecutionPlan, cache: ShardCache[Shard], backend: Backend, run: Run, on_all_cores: ForEach
    ) -> None:
        self._plan, self._cache, self._backend, self._run = plan, cache, backend, run
        self._on_all_cores = on_all_cores
        self._streamed: ShardCache[Shard] = ShardCache()
        self._found: dict[ShardKey, Shard] = {}
        self._loose: dict[ShardKey, Array] = {}
        self._filled: set[tuple[PackedSide, int]] = set()  # the segments that were packed into the cache
        self._scratch: Array | None = None  # memory that was touched before fills several times faster

    def close(self) -> None:
        for side, segment in self._filled:
            side.segments[segment].release_pages()
        wide = self._plan.wide
        if self._filled and wide.form in SCAN_FORMS and is_shared(wide):
            self._cache.drop(
                lambda key: wide.has_lines_of(key, "panels")
            )  # its originals serve in their place

    def _pack(self, side: PackedSide, group: int, index: int, into: Array | None = None) -> Array:
        self._run.check()
        start, layout = time.time(), side.sharding.layouts[group][index]
        lines, each = side.read(group, index), self._on_all_cores
        shard = (
            pack_loose(layout, lines, each)
            if self._stays_loose(side)
            else pack_shard(layout, lines, into, each)
        )
        check_mappings(side.mappings_of(index))
        self._run.record("pack", start)
        return shard

    def _hold(self, side: PackedSide, group: int, index: int, node_id: str) -> Shard:
        nbytes, segment = side.sharding.sizes[group, index], side.sharding.origins[index][0]
        if self._backend.copies_shards and (self._scratch is None or self._scratch.nbytes < nbytes):
            self._scratch = aligned_bytes(nbytes)
        packed = self._pack(side, group, index, self._scratch)
        if side.cached:
            self._filled.add((side, segment))
        start = time.time()
        shard = self._backend.hold(packed, node_id, self._run.check)
        shard.cached = side.cached
        self._run.record("pack", start)
        return shard

    def _stays_loose(self, side: PackedSide) -> bool:
        """Whether it reaches its tiles as plain arrays, which the backend need not hold."""
        if side.cached or self._plan.product.batch:
            return not side.cached
        shares_memory = FORMS[side.form].optional and not self._backend.copies_shards
        return self._plan.inline or shares_memory or side.sharding.nbytes < _TRAVELS_WITH_CALL_BYTES

    def shard(self, side: PackedSide, group: int, index: int, node_id: str) -> Shard | Array:
        key = side.key(group, index, node_id)
        if self._stays_loose(side):
            if key not in self._loose:
                self._loose[key] = self._pack(side, group, index)
            return self._loose[key]
        if key not in self._plan.claims:
            return self._streamed.get(key, lambda: self._hold(side, group, index, node_id))
        shard = self._found.get(key)
        if shard is None or shard.lost:
            shard = self._found[key] = self._cache.get(key, lambda: self._hold(side, group, index, node_id))
        return shard

    def reserve(self, tile: TileBounds, node_id: str) -> bool:
        """Makes room for the tile's streamed shards, until `release`. False: other tiles must end first."""
        plan = self._plan
        claims = {
            key: side.sharding.sizes[tile.group, index]
            for side, indices in ((plan.narrow, [tile.narrow]), (plan.wide, tile.wide))
            if not self._stays_loose(side)
            for index in indices
            if (key := side.key(tile.group, index, node_id)) not in plan.claims
        }
        room = max(plan.stream_bytes, sum(claims.values()))
        return self._streamed.pin(claims, {node_id: room}, tile)

    def release(self, tile: TileBounds) -> None:
        self._streamed.unpin(tile)

    def buffers(self, tile: TileBounds, node_id: str) -> tuple[ShardLayout | None, list[Shard | Array]]:
        """The narrow buffer's layout, and all the buffers."""
        narrow, wide = self._plan.narrow, self._plan.wide
        shards = [self.shard(wide, tile.group, index, node_id) for index in tile.wide]
        if FORMS[narrow.form].optional and self._stays_loose(narrow):
            rows = narrow.read(tile.group, tile.narrow, slice(tile.rows.start, tile.rows.stop))
            assert isinstance(rows, np.ndarray)
            return None, [rows, *shards]
        layout = narrow.sharding.layouts[tile.group][tile.narrow]
        return layout, [self.shard(narrow, tile.group, tile.narrow, node_id), *shards]

"""Finds a tile's buffers: in the cache, or packed now.

The service packs, because it has the stored files and the packed form suits every CPU. A cached shard costs
one copy into the object store. Other shards stream through a small cache of the product's own.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.directory import ShardCache, ShardKey
from tilemul_workers._engine.forms import ShardLayout, aligned_bytes, in_turn, pack_shard
from tilemul_workers._machine.cores import usable_cores
from tilemul_workers._planning.plan import PlannedSide, Schedule
from tilemul_workers._planning.tiling import PlannedTile
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.run import Run

_TRAVELS_WITH_CALL_BYTES = 1 << 20
_SHARED_BYTES = 2 << 20  # a smaller shard is packed before other threads could help
_packers = ThreadPoolExecutor(usable_cores(), "tilemul-pack")


def _on_all_cores(function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    list(_packers.map(function, parts))


class _Scratch:
    """Packing into memory that was touched before is several times faster than into fresh pages."""

    buffer: Array | None = None

    def of(self, nbytes: int) -> Array:
        if self.buffer is None or self.buffer.nbytes < nbytes:
            self.buffer = aligned_bytes(nbytes)
        return self.buffer


class Supply:
    def __init__(self, schedule: Schedule, cache: ShardCache[Shard], cluster: Backend, run: Run) -> None:
        self._schedule, self._cache, self._cluster, self._run = schedule, cache, cluster, run
        self._streamed: ShardCache[Shard] = ShardCache()
        self._found: dict[ShardKey, Shard] = {}
        self._loose: dict[ShardKey, Array] = {}
        self._scratch = _Scratch()
        self._filled: set[PlannedSide] = set()

    def close(self) -> None:
        for side in self._filled:
            side.source.release_pages()

    def _pack(self, side: PlannedSide, group: int, index: int, into: Array | None = None) -> Array:
        self._run.check()
        start, sharding = time.time(), side.sharding
        lines = side.source.lines(sharding.lines(index), sharding.groups[group])
        layout = sharding.layouts[group][index]
        shard = pack_shard(layout, lines, into, _on_all_cores if layout.nbytes > _SHARED_BYTES else in_turn)
        self._run.record("pack", start)
        return shard

    def _hold(self, side: PlannedSide, group: int, index: int, node_id: str) -> Shard:
        shard = self._pack(side, group, index, self._scratch.of(side.sharding.sizes[group, index]))
        if side.cached:
            self._filled.add(side)
        start = time.time()
        held = self._cluster.hold(shard, node_id, self._run.check)
        held.cached = side.cached
        self._run.record("pack", start)
        return held

    def _stays_loose(self, side: PlannedSide) -> bool:
        """It needs no place in the object store."""
        return not side.cached and (
            self._schedule.in_service or side.sharding.nbytes < _TRAVELS_WITH_CALL_BYTES
        )

    def _shard(self, side: PlannedSide, group: int, index: int, node_id: str) -> Shard | Array:
        key = side.key(group, index, node_id)
        if self._stays_loose(side):
            if key not in self._loose:
                self._loose[key] = self._pack(side, group, index)
            return self._loose[key]
        if key not in self._schedule.claims:
            return self._streamed.get(key, lambda: self._hold(side, group, index, node_id))
        held = self._found.get(key)
        if held is None or held.lost:
            held = self._found[key] = self._cache.get(key, lambda: self._hold(side, group, index, node_id))
        return held

    def reserve(self, tile: PlannedTile, node_id: str) -> list[ShardKey] | None:
        """Makes room for the tile's streamed shards, until `release`. None: other tiles must end first."""
        schedule = self._schedule
        claims = {
            key: side.sharding.sizes[tile.group, index]
            for side, indices in ((schedule.narrow, [tile.narrow]), (schedule.wide, tile.wide))
            if not self._stays_loose(side)
            for index in indices
            if (key := side.key(tile.group, index, node_id)) not in schedule.claims
        }
        room = max(schedule.stream_bytes, sum(claims.values()))
        return list(claims) if self._streamed.pin(claims, {node_id: room}) else None

    def release(self, keys: list[ShardKey]) -> None:
        self._streamed.unpin(keys)

    def buffers(self, tile: PlannedTile, node_id: str) -> tuple[ShardLayout | None, list[Shard | Array]]:
        """The narrow buffer's layout, and all the buffers."""
        narrow, wide = self._schedule.narrow, self._schedule.wide
        shards = [self._shard(wide, tile.group, index, node_id) for index in tile.wide]
        if narrow.source.form == "rows" and self._stays_loose(narrow):
            rows = slice(tile.rows.start, tile.rows.stop)
            return None, [narrow.source.dense_lines(rows, narrow.sharding.groups[tile.group]), *shards]
        layout = narrow.sharding.layouts[tile.group][tile.narrow]
        return layout, [self._shard(narrow, tile.group, tile.narrow, node_id), *shards]

"""Decides where and in what pieces a product runs: a pure function of its shapes, the cache and the nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilemul._contract.errors import TooLargeError
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._engine.schemes import GROUP_DEPTH, PANELS
from tilemul_workers._planning.cost import NETWORK_BYTES_PER_SECOND, PACK_BYTES_PER_SECOND, Cost
from tilemul_workers._planning.homes import Homes, cores, find_homes, share_out
from tilemul_workers._planning.lowering import Work
from tilemul_workers._planning.packed_side import Source
from tilemul_workers._planning.sharding import Sharding, shard
from tilemul_workers._planning.tiling import MAX_TILE_SECONDS, Limits, PlannedTile, cut
from tilemul_workers._running.backend import Node
from tilemul_workers._running.run import Extent

SERVICE_SECONDS = MAX_TILE_SECONDS
"""A product expected to end sooner may run in the service. It is no longer than a tile, and the same cores
would run it as workers, after a hop that adds a tenth or more."""

SMALL_SECONDS = 0.03
"""A product expected to end sooner needs no turn to run in the service, and others may wait behind it."""

TILES_PER_WORKER = 3
"""A product keeps this many tiles submitted for each worker: two in flight, and one ready to follow."""

_SHARD_BYTES = 32 << 20
_TILE_RESULT_BYTES = 16 << 20
_SERVICE_BYTES = 64 << 20
_HEAVY_SECONDS = 0.25
_MAX_CORE_SECONDS = 200_000  # a million tiles, whose plan alone would fill memory


class PlannedSide:
    """A source with its shards."""

    def __init__(self, source: Source, sharding: Sharding) -> None:
        self.source, self.sharding, self._key = source, sharding, source.key
        self._name = source.content_id or source.side.name
        self.cached = source.content_id is not None

    def key(self, group: int, index: int, node_id: str) -> ShardKey:
        detail = self._key, group, self.sharding.edges[index], self.sharding.layouts[group][index]
        return ShardKey(self._name, detail, node_id)


@dataclass(frozen=True, eq=False)
class Schedule:
    work: Work
    narrow: PlannedSide
    wide: PlannedSide
    in_service: bool
    tiles: tuple[PlannedTile, ...]
    tile_nodes: tuple[str, ...]
    traversal: str
    nodes: Sequence[Node]
    claims: dict[ShardKey, int]  # the cached shards that it reads
    stream_bytes: int  # the room on each node for shards that are not cached
    flight_bytes: int  # that, and the room for results on their way

    def extent(self, planned: PlannedTile) -> Extent:
        """Its place in the user's result."""
        rows, columns = planned.rows, planned.columns
        if self.work.product.items > 1:
            columns = range(self.work.product.item_columns)
        if self.work.transposed:
            rows, columns = columns, rows
        return rows.start, rows.stop, columns.start, columns.stop


def _claims(
    sides: Sequence[PlannedSide], tiles: Sequence[PlannedTile], nodes: Sequence[str]
) -> dict[ShardKey, int]:
    claims: dict[ShardKey, int] = {}
    for side, is_wide in zip(sides, (False, True), strict=True):
        if side.cached:
            needed = {
                (tile.group, index, node): None
                for tile, node in zip(tiles, nodes, strict=True)
                for index in (tile.wide if is_wide else [tile.narrow])
            }
            claims |= {side.key(*where): side.sharding.sizes[where[:2]] for where in needed}
    return claims


def _cold_bytes(side: PlannedSide, node: Node, is_ready: Callable[[ShardKey], bool]) -> int:
    if not side.cached:
        return 0 if side.source.form == "rows" else side.sharding.nbytes
    return sum(size for where, size in side.sharding.sizes.items() if not is_ready(side.key(*where, node.id)))


def _stays_in_service(
    work: Work,
    sides: Sequence[PlannedSide],
    seconds: float,
    nodes: Sequence[Node],
    is_ready: Callable[[ShardKey], bool],
    service_seconds: float,
) -> bool:
    first = nodes[0]
    # It is one call that cannot be interrupted, and a large result's fresh pages may take any time.
    if not first.is_local or seconds >= service_seconds or work.product.result_bytes > _SERVICE_BYTES:
        return False
    pack_seconds = sum(_cold_bytes(side, first, is_ready) for side in sides) / PACK_BYTES_PER_SECOND
    # With other nodes about, a large operand is given its homes on the way to the workers.
    cached_bytes = sum(side.sharding.nbytes for side in sides if side.cached)
    if len(nodes) > 1 and (pack_seconds >= SMALL_SECONDS or cached_bytes > first.cache_bytes):
        return False
    # Only time bounds the service's own memory: NumPy's temporaries, and shards that are packed but not kept.
    loose_bytes = sum(_cold_bytes(side, first, is_ready) for side in sides if not side.cached)
    if work.kernel.target.family == "numpy" or loose_bytes > _SERVICE_BYTES:
        service_seconds = min(service_seconds, SMALL_SECONDS)
    return seconds + pack_seconds < service_seconds


def _tile_nodes(
    tiles: Sequence[PlannedTile], homes: Homes, by_wide: bool, nodes: Sequence[Node], heavy: bool
) -> tuple[str, ...]:
    if heavy and len(homes) < 4 * len(nodes):  # too few shards to share the work out evenly: copy them
        owners = share_out([tile.core_seconds for tile in tiles], [cores(node) for node in nodes])
        return tuple(nodes[owner].id for owner in owners)
    return tuple(homes[tile.group, tile.wide.start if by_wide else tile.narrow] for tile in tiles)


def plan(
    work: Work, nodes: Sequence[Node], is_ready: Callable[[ShardKey], bool], service_seconds: float
) -> Schedule:
    """`nodes` are those that can run the work, with the service's own first if it is among them."""
    product, scheme, first = work.product, work.kernel.scheme, nodes[0]
    flight_bytes = min(node.flight_bytes for node in nodes)
    shard_bytes = min(_SHARD_BYTES, 1 << max(flight_bytes // 8, 1).bit_length() - 1)
    lines = work.narrow.side.lines, work.wide.side.lines
    terms = min(product.terms, GROUP_DEPTH) if work.splits_depth else product.terms
    in_numpy = work.kernel.target.family == "numpy"
    # The reference sorts whole rows for top-k, and keeps integers exact with Python's own.
    slow_results = in_numpy and (product.top_k is not None or product.sums == "integer")
    top_k, line_bytes = product.top_k.k if product.top_k else 0, terms * PANELS[scheme.wide].element_bytes
    cost = Cost(work.kernel, terms, line_bytes, slow_results, top_k, work.transposed)
    groups = max(1.0, product.terms / max(terms, 1))
    core_seconds = cost.core_seconds(lines[0], product.item_columns or lines[1]) * groups
    if core_seconds > _MAX_CORE_SECONDS:
        raise TooLargeError(
            f"the product would take about {core_seconds / 3600:,.0f} core hours; use fewer rows"
        )
    narrow, wide = sides = [
        PlannedSide(source, shard(source, work.splits_depth, shard_bytes if product.items == 1 else 1 << 40))
        for source in (work.narrow, work.wide)
    ]
    seconds = core_seconds / cores(first)
    in_service = _stays_in_service(work, sides, seconds, nodes, is_ready, service_seconds)

    by_wide = wide.sharding.nbytes >= narrow.sharding.nbytes
    larger = wide if by_wide else narrow
    heavy = seconds > _HEAVY_SECONDS + larger.sharding.nbytes / NETWORK_BYTES_PER_SECOND
    homes: Homes = {}
    if len(nodes) > 1 and not in_service:
        is_held = (lambda *where: is_ready(larger.key(*where))) if larger.cached else None
        homes = find_homes(larger.sharding, nodes, heavy=heavy, is_held=is_held)
    used = [node for node in nodes if heavy or node.id in homes.values()] or [first]
    workers = sum(node.workers for node in used)
    element_bytes = max(work.epilogue.out_dtype.itemsize, 8 * (groups > 1)) + 8 * bool(product.top_k)
    result_room = flight_bytes // 4 // (TILES_PER_WORKER * workers)
    limits = Limits(
        workers=0 if in_service or product.items > 1 else workers,
        threads=first.threads,
        # With other nodes about, a tile may have to move, and then its shards must stream.
        region_bytes=math.inf if in_service or (wide.cached and len(nodes) == 1) else flight_bytes // 5,
        wide_breaks=frozenset(
            index
            for (group, index), node in homes.items()
            if by_wide and homes.get((group, index - 1)) != node
        ),
        tile_elements=min(_TILE_RESULT_BYTES, result_room) // element_bytes,
        top_k=top_k if groups == 1 and not in_numpy else 0,
        traversal=product.options.traversal,
    )
    tiles, traversal = cut(narrow.sharding, wide.sharding, cost, limits)
    tile_nodes = _tile_nodes(tiles, homes, by_wide, nodes, heavy) if homes else (first.id,) * len(tiles)

    streamed = [side.sharding for side in sides if not side.cached or len(nodes) > 1]
    least_bytes = sum(max(sharding.sizes.values(), default=0) for sharding in streamed)
    if least_bytes > flight_bytes * 3 // 4 and not in_service:
        raise TooLargeError(
            f"one tile needs {least_bytes:,} bytes of operands at once, and the object store has room for "
            f"{flight_bytes * 3 // 4:,}; raise --object-store-bytes"
        )
    stream_bytes = max(least_bytes, min(sum(sharding.nbytes for sharding in streamed), flight_bytes // 2))
    results_bytes = min(
        int(product.result_bytes * groups), flight_bytes // 4, TILES_PER_WORKER * workers * _TILE_RESULT_BYTES
    )
    claims = _claims(sides, tiles, tile_nodes)
    return Schedule(
        work,
        narrow,
        wide,
        in_service,
        tiles,
        tile_nodes,
        traversal,
        nodes,
        claims,
        stream_bytes,
        stream_bytes + results_bytes,
    )

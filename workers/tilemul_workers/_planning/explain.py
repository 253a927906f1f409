"""A schedule as the user sees it."""

from collections.abc import Collection

from tilemul._contract.reports import Plan, SidePlan
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._engine.dispatch import rejections
from tilemul_workers._planning.plan import PlannedSide, Schedule
from tilemul_workers._product.product import Product

_LISTED_TILES = 1024


def _side(side: PlannedSide, ready: Collection[ShardKey]) -> SidePlan:
    source = side.source
    details = {key.detail for key in ready}
    return SidePlan(
        id=source.content_id or source.side.stored_id,
        layout=f"{source.dtype} {source.form}",
        cached=side.cached,
        reason=source.reason,
        shards=len(side.sharding.sizes),
        shards_ready=sum(side.key(*where, "").detail in details for where in side.sharding.sizes),
        packed_bytes=side.sharding.nbytes,
    )


def describe(product: Product, schedule: Schedule, steps: int, ready: Collection[ShardKey]) -> Plan:
    """For a stack in several steps, `schedule` is that of the first."""
    work, (shape, dtype) = schedule.work, next(iter(product.outputs.values()))
    sides = {side.source.side.name: _side(side, ready) for side in (schedule.narrow, schedule.wide)}
    features = frozenset[str]().union(*(node.features for node in schedule.nodes))
    return Plan(
        shape=shape,
        dtype=dtype.name,
        kernel=work.kernel.name,
        rejected=rejections(work.kernel, work.needs, features),
        placement="service" if schedule.in_service else "workers",
        tiles=len(schedule.tiles) * steps,
        traversal=schedule.traversal,
        depth_splits=len(schedule.wide.sharding.groups),
        tile_extents=[schedule.extent(tile) for tile in schedule.tiles if tile.group == 0][:_LISTED_TILES],
        memory_bytes=sum(schedule.claims.values()) + schedule.flight_bytes + product.result_bytes,
        a=sides["a"],
        b=sides["b"],
    )

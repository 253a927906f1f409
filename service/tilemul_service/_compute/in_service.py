"""Runs a product's tiles in the service's own process, on the shards in this node's store."""

import time

from tilemul._dtypes import Array
from tilemul_service._cluster.records import Held
from tilemul_service._compute.assembly import Assembly
from tilemul_service._compute.plan import Schedule
from tilemul_service._compute.run import Run
from tilemul_service._compute.supply import Supply
from tilemul_service._compute.tiling import PlannedTile
from tilemul_workers._engine import BoundTile, Engine


def _view(buffer: Held | Array) -> Array:
    view = buffer.view if isinstance(buffer, Held) else buffer
    assert view is not None  # the plan keeps a product in the service only with its shards on this node
    return view


def run_tile(
    engine: Engine, planned: PlannedTile, schedule: Schedule, supply: Supply, assembly: Assembly, run: Run
) -> tuple[BoundTile, list[Held]]:
    """Gives what a replay would need: the tile, and the shards that it is bound to."""
    run.check()
    layout, (narrow, *shards) = supply.buffers(planned, schedule.nodes[0].id)
    start, target = time.time(), assembly.target(planned)
    bound = engine.bind(assembly.tile(planned, layout, engine.threads), list(map(_view, shards)))
    arrays = bound.run(_view(narrow), target)
    if target is None:
        assembly.add(planned, arrays)
    run.record("tile", start, schedule.extent(planned))
    return bound, [shard for shard in shards if isinstance(shard, Held)]

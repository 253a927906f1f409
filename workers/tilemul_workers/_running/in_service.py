"""Runs a product's tiles in the service's own process, on the shards in this node's store."""

import time

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.engine import BoundTile, Engine
from tilemul_workers._planning.plan import Schedule
from tilemul_workers._planning.tiling import PlannedTile
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.backend import Shard
from tilemul_workers._running.loader import Supply
from tilemul_workers._running.run import Run


def _view(buffer: Shard | Array) -> Array:
    view = buffer.view if isinstance(buffer, Shard) else buffer
    assert view is not None  # the plan keeps a product in the service only with its shards on this node
    return view


def run_tile(
    engine: Engine, planned: PlannedTile, schedule: Schedule, supply: Supply, assembly: Assembly, run: Run
) -> tuple[BoundTile, list[Shard]]:
    """Gives what a replay would need: the tile, and the shards that it is bound to."""
    run.check()
    layout, (narrow, *shards) = supply.buffers(planned, schedule.nodes[0].id)
    start, target = time.time(), assembly.target(planned)
    bound = engine.bind(assembly.tile(planned, layout, engine.threads), list(map(_view, shards)))
    arrays = bound.run(_view(narrow), target)
    if target is None:
        assembly.add(planned, arrays)
    run.record("tile", start, schedule.extent(planned))
    return bound, [shard for shard in shards if isinstance(shard, Shard)]

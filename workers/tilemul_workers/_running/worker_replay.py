"""The replay of a small product that was asked to run on a worker: its one tile is sent again as it is."""

from collections.abc import Sequence
from concurrent.futures import Future

from tilemul_workers._engine.forms import FORMS
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.planner import SMALL_SECONDS
from tilemul_workers._product.product import Product
from tilemul_workers._running.backend import Backend, Shard, TileDone
from tilemul_workers._running.replay import Matrices, Reader, Writer

_MOST_MOVED_BYTES = 64 << 10  # each way. More would go through the store, which costs more than planning


def can_send_again(product: Product, plan: Plan) -> bool:
    """Whether the plan is one short tile, in which only the narrow buffer depends on the inline values."""
    return (
        product.options.placement == "workers"
        and len(plan.tiles) == 1
        and plan.tiles[0].core_seconds < SMALL_SECONDS
        and plan.wide.cached
        and not plan.narrow.cached
        and FORMS[plan.narrow.form].optional
        and max(plan.narrow.sharding.nbytes, product.result_bytes) <= _MOST_MOVED_BYTES
        and plan.mask is None
        and plan.epilogue.row_norm is None
    )


class WorkerReplay:
    """A plan of one tile. It keeps neither the operands nor the shards alive."""

    def __init__(self, product: Product, plan: Plan) -> None:
        [bounds], [self._node_id] = plan.tiles, plan.tile_nodes
        threads = next(node.threads for node in plan.nodes if node.id == self._node_id)
        self._tile = plan.tile(bounds, None, threads)
        self._narrow, self.writer = Reader.of(plan.narrow), Writer.of(product, plan)
        self.shard_keys = tuple(plan.wide.key(0, index, self._node_id) for index in bounds.wide)

    def send(self, backend: Backend, matrices: Matrices, shards: Sequence[Shard]) -> Future[TileDone]:
        lines = self._narrow.conversion.apply(self._narrow.lines(matrices))
        return backend.submit(self._tile, [lines, *shards], self._node_id, self, None)

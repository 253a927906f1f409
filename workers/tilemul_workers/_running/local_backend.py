"""The library's own backend: a node in plain memory, and one for each GPU. Workers are threads."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.kernel_table import GPU_FEATURES
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._planning.node import Node
from tilemul_workers._running.backend import Shard, TileDone, view_of

if TYPE_CHECKING:
    from tilemul_workers._cuda.engine import GpuEngine


class LocalBackend:
    """Its worker has all the threads. A long product's caller only feeds it, and can stop at any tile."""

    copies_shards = False

    def __init__(
        self, threads: int, cache_bytes: int, flight_bytes: int, gpus: Sequence["GpuEngine"] = ()
    ) -> None:
        self._gpus = {f"gpu-{index}": gpu for index, gpu in enumerate(gpus)}
        self._nodes = (
            Node("local", True, cache_bytes, flight_bytes, 1, threads, FEATURES),
            *(
                Node(id, True, gpu.cache_bytes, gpu.flight_bytes, 1, 1, GPU_FEATURES, gpu.card, gpu)
                for id, gpu in self._gpus.items()
            ),
        )
        self._engine = Engine(threads)
        self._workers = {node.id: ThreadPoolExecutor(1, "tilemul-worker") for node in self._nodes}

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def hold(self, array: Array, node_id: str, check: Callable[[], None]) -> Shard:
        gpu = self._gpus.get(node_id)
        return Shard(node_id, array.nbytes, gpu.hold(array) if gpu else array)

    hold_briefly = hold

    def submit(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_id: str, owner: object, target: Array | None
    ) -> Future[TileDone]:
        # Each product keeps only a few tiles submitted, so this queue gives them turns.
        return self._workers[node_id].submit(self._run, node_id, tile, list(map(view_of, buffers)), target)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.shutdown()
        for gpu in self._gpus.values():
            gpu.close()

    def _run(self, node_id: str, tile: Tile, buffers: Sequence[Array], target: Array | None) -> TileDone:
        start, gpu = time.time(), self._gpus.get(node_id)
        return TileDone(
            (gpu or self._engine).run(tile, buffers, target), node_id if gpu else "worker", start, time.time()
        )

"""The library's own backend: one node, whose shards are plain memory and whose one worker is a thread."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._running.backend import Node, Shard, TileDone, view_of


class LocalBackend:
    """Its worker has all the threads. A long product's caller only feeds it, and can stop at any tile."""

    copies_shards = False

    def __init__(self, threads: int, cache_bytes: int, flight_bytes: int) -> None:
        self._nodes = (Node("local", True, cache_bytes, flight_bytes, 1, threads, FEATURES),)
        self._engine, self._worker = Engine(threads), ThreadPoolExecutor(1, "tilemul-worker")

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def hold(self, array: Array, node_id: str, check: Callable[[], None]) -> Shard:
        return Shard(node_id, array.nbytes, array)

    def submit(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_id: str, owner: object, target: Array | None
    ) -> Future[TileDone]:
        # Each product keeps only a few tiles submitted, so this queue gives them turns.
        return self._worker.submit(self._run, tile, list(map(view_of, buffers)), target)

    def close(self) -> None:
        self._worker.shutdown()

    def _run(self, tile: Tile, buffers: Sequence[Array], target: Array | None) -> TileDone:
        start = time.time()
        return TileDone(self._engine.run(tile, buffers, target), "worker", start, time.time())

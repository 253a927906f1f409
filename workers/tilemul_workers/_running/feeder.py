"""Feeds one product's tiles to the workers, gathers what comes back, and retries what was lost."""

import queue
import time
from collections import Counter, deque
from concurrent.futures import Future
from typing import NamedTuple

from tilemul._contract.errors import UnavailableError
from tilemul_workers._engine.dispatch import runs_alike
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.plan import ExecutionPlan, TileBounds
from tilemul_workers._planning.planner import TILES_PER_WORKER
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.backend import Backend, ShardLost, TileDone, WorkerLost
from tilemul_workers._running.counters import Counters
from tilemul_workers._running.loader import ShardLoader
from tilemul_workers._running.local_backend import run_here
from tilemul_workers._running.losses import Losses
from tilemul_workers._running.run import POLL_SECONDS, Run, Span


class _Sent(NamedTuple):
    tile: TileBounds
    node_id: str


class Feeder:
    """Keeps each node's workers supplied with one plan's tiles."""

    def __init__(
        self,
        plan: ExecutionPlan,
        loader: ShardLoader,
        assembly: Assembly,
        backend: Backend,
        run: Run,
        counters: Counters,
        engine: Engine,
    ) -> None:
        """An inline plan's tiles run on the calling thread, on `engine` unless their node has its own."""
        self._engine = engine
        self._plan, self._loader, self._assembly = plan, loader, assembly
        self._backend, self._run = backend, run
        self._waiting: dict[str, deque[TileBounds]] = {}
        for tile, node_id in zip(plan.tiles, plan.tile_nodes, strict=True):
            self._waiting.setdefault(node_id, deque()).append(tile)
        self._sent: dict[Future[TileDone], _Sent] = {}
        self._answered: queue.SimpleQueue[Future[TileDone]] = queue.SimpleQueue()
        self._losses = Losses(counters)
        self._whole_of: dict[TileBounds, TileBounds] = {}  # for the parts of tiles that were too full
        self._counted: Counter[TileBounds] = Counter()  # the entries of those, until a part answers

    def feed(self, share: float) -> None:
        """Runs every tile. `share` is how much of the run's progress they make up."""
        scores = sum(len(tile.rows) * len(tile.columns) for tile in self._plan.tiles)
        try:
            while self._sent or any(self._waiting.values()):
                self._run.check()
                sent_one = self._send_one()
                try:
                    future = self._answered.get(block=not sent_one, timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                self._receive(future, share / scores)
        finally:
            for future in self._sent:
                future.cancel()

    def _live_nodes(self) -> dict[str, Node]:
        """Also moves the tiles of nodes that have gone to those that are left."""
        nodes = {
            node.id: node
            for node in self._backend.nodes()
            if runs_alike(self._plan.kernel, self._plan.needs.family, node.features)
        }
        if not nodes:
            raise UnavailableError("no worker is left that can run this product", retry_after=1)
        for gone in self._waiting.keys() - nodes.keys():
            orphans, heirs = self._waiting.pop(gone), list(nodes)
            for position, tile in enumerate(orphans):
                self._waiting.setdefault(heirs[position * len(heirs) // len(orphans)], deque()).append(tile)
        return nodes

    def _send_one(self) -> bool:
        """Sends a tile to the least busy node that has one waiting, and room for it."""
        if not any(self._waiting.values()):
            return False
        nodes, busy = self._live_nodes(), Counter(sent.node_id for sent in self._sent.values())
        for node_id in sorted(
            self._waiting, key=lambda node_id: busy[node_id] / max(nodes[node_id].workers, 1)
        ):
            tiles, node = self._waiting[node_id], nodes[node_id]
            has_room = busy[node_id] < TILES_PER_WORKER * max(node.workers, 1)
            if tiles and has_room and self._loader.reserve(tiles[0], node_id):
                self._send(_Sent(tiles.popleft(), node_id), node)
                return True
        return False

    def _send(self, sent: _Sent, node: Node) -> None:
        try:
            layout, buffers = self._loader.buffers(sent.tile, node.id)
        except (WorkerLost, ShardLost) as loss:
            self._loader.release(sent.tile)
            self._retry(sent, loss)
            return
        tile, target = self._plan.tile(sent.tile, layout, node.threads), self._assembly.target(sent.tile)
        if self._plan.inline:
            run_here(
                node.engine or self._engine, tile, buffers, target, "service", future := Future[TileDone]()
            )
        else:
            future = self._backend.submit(tile, buffers, node.id, self._run, target)
        self._sent[future] = sent
        future.add_done_callback(self._answered.put)

    def _receive(self, future: Future[TileDone], share_a_score: float) -> None:
        sent = self._sent.pop(future)
        self._loader.release(sent.tile)
        # Raising these would tie this frame, and through it the result, into a cycle with the future.
        failure = future.exception()
        if isinstance(failure, WorkerLost | ShardLost):
            self._retry(sent, failure)
            return
        del self._counted[self._whole_of.pop(sent.tile, sent.tile)]
        if isinstance(failure, TileTooFull):
            self._cut_up(sent, failure.entries)
            return
        done, start, extent = future.result(), time.time(), self._plan.extent(sent.tile)
        self._run.trace(Span("tile", done.worker, done.start, done.stop, extent))
        self._assembly.add(sent.tile, done.arrays)
        self._run.record("unpack", start, extent)
        self._run.advance(share_a_score * len(sent.tile.rows) * len(sent.tile.columns))

    def _cut_up(self, sent: _Sent, entries: int) -> None:
        """Queues the parts of a tile that was too full.

        They go last: counting is far faster than gathering, so a result that cannot fit is refused early.
        """
        parts = sent.tile.quarters()
        self._waiting.setdefault(sent.node_id, deque()).extend(parts)
        self._whole_of.update(dict.fromkeys(parts, sent.tile))
        self._counted[sent.tile] = entries
        self._assembly.expect(self._counted.total())

    def _retry(self, sent: _Sent, loss: Exception) -> None:
        self._losses.add(sent.tile, loss)
        self._waiting.setdefault(sent.node_id, deque()).appendleft(sent.tile)

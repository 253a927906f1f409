"""The service's handle on its Ray cluster. Every start of Ray by a service goes through `Cluster.start`.

The modules that import Ray are imported late, because `environment.enter` has to come first.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tilemul._contract.dtypes import Array
from tilemul._contract.reports import ClusterInfo, WorkerInfo
from tilemul_service._ray import capacity, environment, network
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.node_process import NodeProcess
from tilemul_service._ray.shared_memory import SharedMemoryFullError, require_room
from tilemul_service._settings import Settings
from tilemul_workers import Node, Piece, PieceDone, Shard, Tile, TileDone, WorkerLost, view_of

if TYPE_CHECKING:
    from tilemul_service._ray.calls import Call
    from tilemul_service._ray.roster import Roster
    from tilemul_service._ray.store import LocalStore


_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_HEAD_WAIT_SECONDS = 30
_WATCH_SECONDS = 0.5
_CENSUS_OVERDUE_SECONDS = 30
_RAYLET_OVERDUE_SECONDS = 2.5
_CHECK_SECONDS = 0.05
_WRAPPING_BYTES = 64 << 10  # more than a call adds to its cargo
# Our raylet fetches other nodes' results into the store without asking, and would die of a full /dev/shm.
_REMOTE_RESULT_BYTES = 32 << 20


class Cluster:
    """The Ray backend: shards lie in each node's object store, and tiles run on actors."""

    copies_shards = True

    def __init__(self, node: NodeProcess, store: "LocalStore", roster: "Roster") -> None:
        self.failed = threading.Event()
        """Set when Ray itself is dead. Nothing can run any more: the server should exit non-zero."""
        self._node, self._store, self._roster = node, store, roster
        self._failure: str | None = None
        self._stall: str | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="tilemul-watch", daemon=True).start()

    @classmethod
    def start(cls, settings: Settings, meanwhile: Callable[[], object] = lambda: None) -> Self:
        """Starts this machine's node, and returns when its workers answer. Raises `StartError`."""
        if settings.head or settings.ray_address:
            environment.require_token(os.environ, head=settings.head)
        offer = capacity.of_this_machine(settings)
        place = network.locate_patiently(settings, head=settings.head, seconds=_HEAD_WAIT_SECONDS)
        environment.enter(place)
        with ExitStack() as undo:
            undo.callback((node := NodeProcess(place, offer)).stop)
            from tilemul_service._ray import internals
            from tilemul_service._ray.roster import Roster
            from tilemul_service._ray.store import LocalStore

            meanwhile()
            node_id = internals.connect(node.wait_until_up(), node.folder)
            cluster = cls(node, LocalStore(node_id), Roster(node_id, settings.hung_worker_seconds))
            undo.callback(cluster.close)
            cluster._wait_for_local_workers(offer.workers, offer.gpus)
            undo.pop_all()
        return cluster

    def close(self) -> None:
        from tilemul_service._ray import internals

        if self._closed.is_set():
            return
        self._closed.set()
        self._roster.close()
        internals.disconnect()
        self._node.stop()

    def nodes(self) -> tuple[Node, ...]:
        """The nodes that take tiles, the service's own first."""
        return self._roster.nodes

    def info(self) -> ClusterInfo:
        workers = [
            WorkerInfo(
                name=worker.name,
                node=worker.node_id.partition(capacity.GPU_MARK)[0],
                pid=worker.pid,
                threads=worker.threads,
                kernels=worker.kernels,
                device=worker.device,
            )
            for worker in self._roster.workers
            if not worker.loss
        ]
        return ClusterInfo(workers=workers, unused_gpus=self._roster.refusals)

    def trouble(self) -> str | None:
        """Says why no product could run now, or returns None."""
        has_workers = any(worker.device == "cpu" and not worker.loss for worker in self._roster.workers)
        return self._failure or self._stall or (None if has_workers else "no worker is running")

    def hold(self, array: Array, node_id: str, check: Callable[[], None]) -> Shard:
        """Copies the array into that node's store, and waits until it is there, or until `check` raises."""
        from tilemul_service._ray.calls import KeepOnGpu, StoreArray, refusal

        def check_all() -> None:
            if self._closed.is_set() or self._failure:
                raise WorkerLost("the cluster has stopped")
            check()

        check_all()
        track = self._roster.dispatcher.track
        if node_id == self._roster.local_id:
            future = self._store.hold(array)
        elif capacity.GPU_MARK in node_id:  # tracked now, so the card frees it even if this wait is cut short
            future = self._queue(KeepOnGpu(array, track(Shard(node_id, array.nbytes, None))))
        else:
            future = self._queue(StoreArray(array, node_id))
        try:
            while not wait([future], _CHECK_SECONDS).done:
                check_all()
            return track(future.result())
        except SharedMemoryFullError as full:
            raise refusal(full, node_id) from None
        finally:
            future.cancel()

    def submit(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_id: str, owner: object, target: Array | None
    ) -> Future[TileDone]:
        """Queues a tile as `Backend` says. Its callbacks run on Ray's thread, and must not call `hold`."""
        from tilemul_service._ray.calls import RunTile

        buffers = [view_of(x) if isinstance(x, Shard) and x.reference is None else x for x in buffers]
        return self._queue(RunTile(tile, buffers, node_id, owner, self._store.lend))

    def submit_piece(self, piece: Piece, seconds: float, node_id: str, owner: object) -> Future[PieceDone]:
        from tilemul_service._ray.calls import RunPiece

        return self._queue(RunPiece(piece, seconds, node_id, owner))

    def _queue(self, call: "Call[_Result]") -> Future[_Result]:
        """Hands the call to the dispatcher, once its cargo is in the store if it is large."""
        from tilemul_service._ray.calls import refusal
        from tilemul_service._ray.dispatch import fail

        def hand_over(stored: Future[Any] | None) -> None:
            try:
                if stored:
                    call.cargo = stored.result()
                if call.node_id != self._roster.local_id:
                    require_room(_REMOTE_RESULT_BYTES)
            except SharedMemoryFullError as full:
                fail(call, refusal(full, self._roster.local_id))
            except Exception as error:
                fail(call, error)
            else:
                self._roster.dispatcher.submit(call)

        if call.cargo_bytes > environment.INLINE_BYTES - _WRAPPING_BYTES:
            self._store.put(call.cargo, call.cargo_bytes).add_done_callback(hand_over)
        else:
            hand_over(None)
        return call.future

    def _wait_for_local_workers(self, count: int, gpus: int) -> None:
        while sum(worker.node_id == self._roster.local_id for worker in self._roster.workers) < count:
            if reason := self._failure or self._roster.start_failure:
                raise StartError(f"the workers did not start: {reason}")
            time.sleep(0.01)
        while self._roster.settled_local_gpus < gpus and not self._failure:
            time.sleep(0.01)

    def _probe_raylet(self) -> None:
        """Ray's head takes up to a minute to give up on a stalled raylet. Until then it may yet recover."""
        address, stall = self._roster.local_raylet, None
        if address and network.is_silent(address, _RAYLET_OVERDUE_SECONDS):
            stall = "Ray's raylet on this machine does not answer"
        if stall != self._stall:
            _log.warning("%s", stall or "Ray's raylet on this machine answers again")
        self._stall = stall

    def _watch(self) -> None:
        # Counted in ticks, so that time that this process spends suspended is not held against Ray.
        ticks_without_census, census = 0, self._roster.last_census
        while not self._closed.wait(_WATCH_SECONDS):
            ticks_without_census = ticks_without_census + 1 if census == self._roster.last_census else 0
            census = self._roster.last_census
            self._probe_raylet()
            if not self._node.is_running() and not self._closed.is_set():
                self._failure = self._node.wait_until_down()
            elif self._roster.local_node_is_dead:
                self._failure = "Ray's head has declared this machine dead"
            elif ticks_without_census * _WATCH_SECONDS > _CENSUS_OVERDUE_SECONDS:
                self._failure = f"Ray's head has not answered for {_CENSUS_OVERDUE_SECONDS} s"
            if self._failure and not self._closed.is_set():
                _log.error("%s", self._failure)
                self.failed.set()
                self._roster.close()
                self._node.stop()  # Threads that wait on a hung raylet return only when it is gone.
                return

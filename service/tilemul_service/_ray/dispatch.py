"""Hands calls to workers as they free up, and gives up on workers that fall silent.

Calls leave from the dispatcher's thread, and each worker's second call hides the gap. Futures are resolved on
Ray's own thread, so their done-callbacks must be brief and never wait.
"""

import functools
import queue
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ray.exceptions import RayActorError

from tilemul_service._ray.calls import Call, Forget, Worker
from tilemul_workers import Shard, WorkerLost

_CALLS_IN_FLIGHT = 2
_TICK_SECONDS = 0.5
_ASK_IDLE_WORKER_SECONDS = 2.0
_CHORE_SECONDS = 0.5

_Lane = tuple[int, str]
"""The queue of one owner's calls for one node."""


class Dispatcher:
    """The queues of calls, and the workers that take them. Any thread may call it."""

    def __init__(self, hung_seconds: float, on_loss: Callable[[], None]) -> None:
        self._hung_seconds, self._on_loss = hung_seconds, on_loss
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._node_ids: frozenset[str] = frozenset()
        self._lanes: dict[_Lane, deque[Call[Any]]] = {}
        self._shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        # Finalizers may run anywhere, even under our lock; a SimpleQueue is safe there. None only wakes.
        self._freed: queue.SimpleQueue[tuple[str, int] | None] = queue.SimpleQueue()
        self._closed = False
        threading.Thread(target=self._run, name="tilemul-dispatch", daemon=True).start()

    def submit(self, call: Call[Any]) -> None:
        with self._lock:
            if is_placeable := call.node_id in self._node_ids:
                self._lanes.setdefault((id(call.owner), call.node_id), deque()).append(call)
        if is_placeable:
            self._freed.put(None)
        else:
            _strand(call)

    def track(self, shard: Shard) -> Shard:
        """Watches a shard: it is marked lost when its node goes, and workers forget it when it is freed."""
        weakref.finalize(shard, self._freed.put, (shard.node_id, shard.key)).atexit = False
        with self._lock:
            self._shards.add(shard)
            shard.lost = shard.node_id not in self._node_ids
        return shard

    def add(self, worker: Worker) -> None:
        with self._lock:
            worker.since = time.monotonic()
            self._workers.append(worker)
        self._freed.put(None)

    def serve(self, node_ids: frozenset[str]) -> None:
        """Calls wait for these nodes, even while a worker is being replaced, and fail for all others."""
        with self._lock:
            self._node_ids = node_ids
            for shard in self._shards:
                shard.lost |= shard.node_id not in node_ids
            orphans = [worker for worker in self._workers if worker.node_id not in node_ids]
            lanes = [self._lanes.pop(lane) for lane in list(self._lanes) if lane[1] not in node_ids]
        for worker in orphans:
            self._lose(worker, "left with its node")
        for calls in lanes:
            for call in calls:
                _strand(call)

    def close(self) -> None:
        self.serve(frozenset())
        self._closed = True
        self._freed.put(None)

    def _run(self) -> None:
        while not self._closed:
            freed = self._collect_freed()
            now = time.monotonic()
            with self._lock:
                hung = [worker for worker in self._workers if self._is_hung(worker, now)]
            for worker in hung:
                self._lose(worker, f"was silent for {now - worker.since:.0f} s")
            self._hand_out()
            for worker in list(self._workers):
                is_idle = not worker.calls and now - worker.since > _ASK_IDLE_WORKER_SECONDS
                if freed[worker.node_id] or is_idle:
                    self._send_chore(worker, Forget(freed[worker.node_id], worker.node_id))

    def _collect_freed(self) -> defaultdict[str, list[int]]:
        """Sleeps until woken, or for a tick. Returns the keys of the shards that went meanwhile, by node."""
        freed = defaultdict(list)
        try:
            item = self._freed.get(timeout=_TICK_SECONDS)
            while True:
                if item:
                    freed[item[0]].append(item[1])
                item = self._freed.get_nowait()
        except queue.Empty:
            return freed

    def _is_hung(self, worker: Worker, now: float) -> bool:
        return bool(worker.calls) and now - worker.since > self._hung_seconds + worker.calls[0].seconds

    def _hand_out(self) -> None:
        while True:
            with self._lock:
                if not (match := self._next_match()):
                    return
                if not _assign(*match):
                    continue
            self._send(*match)

    def _next_match(self) -> tuple[Worker, Call[Any]] | None:
        """The next call of the owner with the least in flight, for the worker with the least to do."""
        free = [worker for worker in self._workers if _has_room(worker)]
        free_nodes = {worker.node_id for worker in free}
        lanes = [lane for lane in self._lanes if lane[1] in free_nodes]
        if not lanes:
            return None
        if len(lanes) > 1:
            in_flight = Counter(id(call.owner) for worker in self._workers for call in worker.calls)
            lanes.sort(key=lambda lane: in_flight[lane[0]])
        calls = self._lanes.pop(lanes[0])
        call = calls.popleft()
        if calls:
            self._lanes[lanes[0]] = calls  # Now the last, so that equals take turns.
        return min((worker for worker in free if worker.node_id == call.node_id), key=_preference), call

    def _send_chore(self, worker: Worker, call: Call[Any]) -> None:
        with self._lock:
            if worker.loss:
                return
            _assign(worker, call)
        self._send(worker, call)

    def _send(self, worker: Worker, call: Call[Any]) -> None:
        try:
            if loss := call.lost_shard():
                raise loss
            call.send(worker).future().add_done_callback(functools.partial(self._on_reply, worker, call))
        except Exception as error:
            if self._retire(worker, call, answered=False):
                fail(call, call.failure(error))

    def _on_reply(self, worker: Worker, call: Call[Any], reply: Future[Any]) -> None:
        try:
            failure = reply.exception()
            if isinstance(failure, RayActorError):
                self._lose(worker, "died")
            elif not self._retire(worker, call, answered=True):
                return
            elif failure is not None:
                call.future.set_exception(call.failure(failure))
            else:
                call.future.set_result(call.result(worker, reply.result()))
        except Exception as error:  # The future would swallow it, and the caller wait for ever.
            call.future.set_exception(error)

    def _retire(self, worker: Worker, call: Call[Any], *, answered: bool) -> bool:
        """Takes a call off its worker's list. False if the worker was given up, and the call dealt with."""
        with self._lock:
            if call not in worker.calls:
                return False
            worker.calls.remove(call)
            if answered:
                worker.since = time.monotonic()
                if self._lanes:
                    self._freed.put(None)
        return True

    def _lose(self, worker: Worker, how: str) -> None:
        """Gives a worker up. Only its oldest call had started, so that fails, and the others queue again."""
        with self._lock:
            if worker.loss:
                return
            worker.loss = how
            self._workers.remove(worker)
            failed, waiting, worker.calls = worker.calls[:1], worker.calls[1:], []
            for call in reversed(waiting):
                if call.node_id not in self._node_ids:
                    failed.append(call)
                else:
                    self._lanes.setdefault((id(call.owner), call.node_id), deque()).appendleft(call)
        self._freed.put(None)
        self._on_loss()
        for call in failed:
            fail(call, WorkerLost(f"worker {worker.name} {how}"))


def _has_room(worker: Worker) -> bool:
    """True if a worker may take another call. One that is late with a mere chore may be hung."""
    chores = [isinstance(call, Forget) for call in worker.calls]
    if chores and chores[0] and time.monotonic() - worker.since > _CHORE_SECONDS:
        return False
    return chores.count(False) < _CALLS_IN_FLIGHT


def _preference(worker: Worker) -> tuple[int, float]:
    """Ranks a worker. Of busy ones, the first to begin ends first. Of idle ones, the latest is warm."""
    return len(worker.calls), worker.since if worker.calls else -worker.since


def _assign(worker: Worker, call: Call[Any]) -> bool:
    if not _begin(call):
        return False
    if not worker.calls:
        worker.since = time.monotonic()
    worker.calls.append(call)
    return True


def _begin(call: Call[Any]) -> bool:
    """Marks the call as running, so that it cannot be cancelled. False if it was cancelled before."""
    return call.future.running() or call.future.set_running_or_notify_cancel()


def _strand(call: Call[Any]) -> None:
    fail(call, call.lost_shard() or WorkerLost("no node that could run this is left"))


def fail(call: Call[Any], error: BaseException) -> None:
    """Ends the call with this error, unless it was cancelled."""
    if _begin(call):
        call.future.set_exception(error)

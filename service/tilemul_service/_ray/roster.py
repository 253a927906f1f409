"""Keeps the workers that run equal to the workers that the cluster's nodes offer.

One thread compares the two once a second, and at once after a loss. It alone makes the calls that wait for
Ray's head, so a head that hangs stalls nothing else, and shows as a census that is overdue.
"""

import itertools
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tilemul_service._ray import capacity
from tilemul_service._ray.actor import TileWorker
from tilemul_service._ray.calls import Worker
from tilemul_service._ray.capacity import Capacity
from tilemul_service._ray.dispatch import Dispatcher
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.gpu_roster import GpuRoster
from tilemul_workers import Node

_log = logging.getLogger(__name__)

_CENSUS_SECONDS = 1.0
_WORKER_START_SECONDS = 60.0
_MAX_PAUSE_SECONDS = 60.0
_FAILED_STARTS_TOLERATED = 3


@dataclass(frozen=True)
class _Recruit:
    """A worker that is starting."""

    actor: Any
    description: Future[tuple[int, frozenset[str]]]
    deadline: float


@dataclass
class _Member:
    """A node that offers workers."""

    id: str
    capacity: Capacity
    reserves_cpus: bool
    """True if Ray lends this node's cores to other jobs too, and so must be told of ours."""
    workers: list[Worker] = field(default_factory=list)
    recruits: list[_Recruit] = field(default_factory=list)
    features: frozenset[str] = frozenset()
    failed_starts: int = 0
    paused_until: float = 0

    @property
    def serves(self) -> bool:
        """A node that waits for a replacement keeps its place, and with it its shards."""
        return bool(self.workers or (self.features and self.failed_starts < _FAILED_STARTS_TOLERATED))


class Roster:
    """The cluster's nodes and workers. `nodes` and `workers` are snapshots, which any thread may read."""

    def __init__(self, local_id: str, hung_seconds: float) -> None:
        self.nodes: tuple[Node, ...] = ()
        self.workers: tuple[Worker, ...] = ()
        self.local_id = local_id
        self.last_census = time.monotonic()
        self.local_node_is_dead = False
        self.local_raylet: tuple[str, int] | None = None
        """Where this machine's raylet listens, after the first census."""
        self.start_failure: str | None = None
        """Why the last worker on this machine did not start."""
        self._members: dict[str, _Member] = {}
        self._numbers = itertools.count(1)
        self._actor_class: Any = ray.remote(TileWorker)
        self._wake = threading.Event()
        self._closed = False
        self.dispatcher = Dispatcher(hung_seconds, self._wake.set)
        self.gpus = GpuRoster(self._wake.set)
        self._thread = threading.Thread(target=self._run, name="tilemul-roster", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(_CENSUS_SECONDS)
        self.nodes, self.workers = (), ()
        self.dispatcher.close()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._take_census()
                for member in self._members.values():
                    self._staff(member)
                ready = self.gpus.staff({id: member.capacity for id, member in self._members.items()})
                self._publish()
                for worker in ready:
                    self.dispatcher.add(worker)
                self.last_census = time.monotonic()
            except Exception:
                if not self._closed:
                    _log.exception("Ray did not answer the census of nodes")
            self._wake.wait(_CENSUS_SECONDS)

    def _take_census(self) -> None:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        self.local_node_is_dead = self.local_id not in alive
        for node_id in self._members.keys() - alive.keys():
            _log.warning("node %s left", node_id[:8])
            del self._members[node_id]
        for node_id in alive.keys() - self._members.keys():
            node = alive[node_id]
            if node_id == self.local_id:
                self.local_raylet = node["NodeManagerAddress"], node["NodeManagerPort"]
            try:
                offer = capacity.of_ray_node(node["Labels"], node["Resources"])
            except StartError as error:  # Its store is too small to work in.
                _log.debug("node %s gets no workers: %s", node_id[:8], error)
                continue
            if offer:
                _log.info("node %s at %s offers %s", node_id[:8], node["NodeManagerAddress"], offer)
                reserves_cpus = node["Resources"].get("CPU", 0) >= offer.workers * offer.threads
                self._members[node_id] = _Member(node_id, offer, reserves_cpus)
        self._publish()

    def _staff(self, member: _Member) -> None:
        now = time.monotonic()
        for worker in [worker for worker in member.workers if worker.loss]:
            _log.warning("worker %s (pid %d) %s; replacing it", worker.name, worker.pid, worker.loss)
            member.workers.remove(worker)
            ray.kill(worker.actor)
        for recruit in list(member.recruits):
            if recruit.description.done() or now > recruit.deadline:
                member.recruits.remove(recruit)
                self._enlist(member, recruit)
        if now >= member.paused_until:
            missing = member.capacity.workers - len(member.workers) - len(member.recruits)
            member.recruits += [self._recruit(member) for _ in range(missing)]

    def _recruit(self, member: _Member) -> _Recruit:
        actor = self._actor_class.options(
            enable_task_events=False,
            num_cpus=member.capacity.threads if member.reserves_cpus else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(member.id, soft=False),
        ).remote(member.capacity.threads, INLINE_BYTES)
        description = actor.describe.remote().future()
        description.add_done_callback(lambda _: self._wake.set())
        return _Recruit(actor, description, time.monotonic() + _WORKER_START_SECONDS)

    def _enlist(self, member: _Member, recruit: _Recruit) -> None:
        try:
            pid, member.features = recruit.description.result(timeout=0)
        except Exception as error:
            lines = str(error).strip().splitlines() or [f"no answer in {_WORKER_START_SECONDS:.0f} s"]
            _log.warning("a worker on node %s did not start: %s", member.id[:8], lines[-1])
            member.failed_starts += 1
            member.paused_until = time.monotonic() + min(member.failed_starts**2 / 4, _MAX_PAUSE_SECONDS)
            if member.id == self.local_id:
                self.start_failure = lines[-1]
            ray.kill(recruit.actor)
            return
        name = f"worker-{next(self._numbers)}"
        worker = Worker(name, member.id, recruit.actor, pid, member.capacity.threads, member.features)
        member.workers.append(worker)
        member.failed_starts = 0
        self._publish()
        self.dispatcher.add(worker)

    def _publish(self) -> None:
        if self._closed:
            return
        members = [member for member in self._members.values() if member.serves]
        members.sort(key=lambda member: member.id != self.local_id)
        nodes = tuple(
            Node(
                id=member.id,
                is_local=member.id == self.local_id,
                cache_bytes=member.capacity.cache_bytes,
                flight_bytes=member.capacity.flight_bytes,
                workers=member.capacity.workers,
                threads=member.capacity.threads,
                features=member.features,
            )
            for member in members
        ) + tuple(self.gpus.nodes())
        if nodes != self.nodes:
            # Whoever hears of a loss must find the node gone; whoever finds a node must be able to use it.
            self.nodes = tuple(node for node in self.nodes if node in nodes)
            self.dispatcher.serve(frozenset(node.id for node in nodes))
            self.nodes = nodes
        self.workers = tuple(worker for member in members for worker in member.workers)

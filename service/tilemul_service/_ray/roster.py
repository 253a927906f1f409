"""Keeps the workers that run equal to the workers that the cluster's nodes offer.

One thread compares the two once a second, and at once after a loss. It alone makes the calls that wait for
Ray's head, so a head that hangs stalls nothing else, and shows as a census that is overdue.

To the scheduler, each GPU's worker is a node of its own. Its replacement is a new node: the shards are gone.
"""

import itertools
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tilemul_service._ray import capacity
from tilemul_service._ray.actor import Description, TileWorker
from tilemul_service._ray.calls import Worker
from tilemul_service._ray.capacity import GPU_MARK, Capacity
from tilemul_service._ray.dispatch import Dispatcher
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.gpu_actor import GpuWorker
from tilemul_workers import Node, families

_log = logging.getLogger(__name__)

_CENSUS_SECONDS = 1.0
_WORKER_START_SECONDS = 60.0
_GPU_START_SECONDS = 180.0  # its worker compiles the kernels
_MAX_PAUSE_SECONDS = 60.0
_FAILED_STARTS_TOLERATED = 3
_TILE_WORKER: Any = ray.remote(TileWorker)
_GPU_WORKER: Any = ray.remote(GpuWorker)


@dataclass(frozen=True)
class _Recruit:
    """A worker that is starting."""

    actor: Any
    description: Future[Description | str]
    deadline: float


@dataclass
class _Member:
    """The CPUs of a node that offers workers, or one of its GPUs."""

    id: str
    capacity: Capacity
    reserved_cpus: int = 0
    """For each worker, where Ray lends this node's cores to other jobs too, and so must be told of ours."""
    gpu: int | None = None
    workers: list[Worker] = field(default_factory=list)
    recruits: list[_Recruit] = field(default_factory=list)
    node: Node | None = None
    """What the scheduler sees, once a worker has started."""
    refusal: str | None = None
    """Why this GPU is not used. That lasts as long as its node does."""
    failed_starts: int = 0
    paused_until: float = 0

    @property
    def serves(self) -> bool:
        """True if it takes tiles. CPUs that wait for a replacement keep their place, and so their shards."""
        return bool(self.workers) or (self.gpu is None and self.failed_starts < _FAILED_STARTS_TOLERATED)

    @property
    def start_seconds(self) -> float:
        return _WORKER_START_SECONDS if self.gpu is None else _GPU_START_SECONDS


class Roster:
    """The cluster's nodes and workers. Its public attributes are snapshots, which any thread may read."""

    def __init__(self, local_id: str, hung_seconds: float) -> None:
        self.nodes: tuple[Node, ...] = ()
        self.workers: tuple[Worker, ...] = ()
        self.refusals: list[str] = []
        self.settled_local_gpus = 0
        """How many of this machine's GPUs serve, or were refused."""
        self.local_id = local_id
        self.last_census = time.monotonic()
        self.local_node_is_dead = False
        self.local_raylet: tuple[str, int] | None = None
        """Where this machine's raylet listens, after the first census."""
        self.start_failure: str | None = None
        """Why the last worker on this machine did not start."""
        self._members: list[_Member] = []
        self._cpu_numbers, self._gpu_numbers = itertools.count(1), itertools.count(1)
        self._wake = threading.Event()
        self._closed = False
        self.dispatcher = Dispatcher(hung_seconds, self._wake.set)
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
                for member in self._members:
                    self._staff(member)
                self._publish()
                self.last_census = time.monotonic()
            except Exception:
                if not self._closed:
                    _log.exception("Ray did not answer the census of nodes")
            self._wake.wait(_CENSUS_SECONDS)

    def _take_census(self) -> None:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        self.local_node_is_dead = self.local_id not in alive
        known = {member.id for member in self._members}
        for node_id in known - alive.keys():
            _log.warning("node %s left", node_id[:8])
        self._members = [member for member in self._members if member.id in alive]
        for node_id in alive.keys() - known:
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
                self._members.append(_Member(node_id, offer, offer.threads if reserves_cpus else 0))
                alone = replace(offer, workers=1, threads=1)
                self._members += [_Member(node_id, alone, gpu=index) for index in range(offer.gpus)]
        self._members.sort(key=lambda member: (member.gpu is not None, member.id != self.local_id))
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
        if now >= member.paused_until and not member.refusal:
            missing = member.capacity.workers - len(member.workers) - len(member.recruits)
            member.recruits += [self._recruit(member) for _ in range(missing)]

    def _recruit(self, member: _Member) -> _Recruit:
        offer, gpu = member.capacity, member.gpu
        actor = (
            (_TILE_WORKER if gpu is None else _GPU_WORKER)
            .options(
                enable_task_events=False,
                num_cpus=member.reserved_cpus,
                scheduling_strategy=NodeAffinitySchedulingStrategy(member.id, soft=False),
            )
            .remote(offer.threads, INLINE_BYTES)
        )
        reply = actor.describe.remote() if gpu is None else actor.open.remote(gpu, offer.gpu_cache_bytes)
        description = reply.future()
        description.add_done_callback(lambda _: self._wake.set())
        return _Recruit(actor, description, time.monotonic() + member.start_seconds)

    def _enlist(self, member: _Member, recruit: _Recruit) -> None:
        try:
            found = recruit.description.result(timeout=0)
        except Exception as error:
            lines = str(error).strip().splitlines() or [f"no answer in {member.start_seconds:.0f} s"]
            found = lines[-1] if member.gpu is None else f"its worker did not start: {lines[-1]}"
        if isinstance(found, str):
            self._note_failed_start(member, found)
            ray.kill(recruit.actor)
            return
        offer, id, card = member.capacity, member.id, found.card
        if card is None:
            name, kernels, device = f"worker-{next(self._cpu_numbers)}", families(found.features), "cpu"
            room = offer.cache_bytes, offer.flight_bytes
        else:
            name, kernels = f"gpu-{next(self._gpu_numbers)}", sorted(found.features)
            id, device = f"{id}{GPU_MARK}{name}", f"GPU {member.gpu}: {card.name}"
            room = found.cache_bytes, min(found.flight_bytes, offer.flight_bytes)
            _log.info("worker %s has GPU %d of node %s: %s", name, member.gpu, id[:8], card.name)
        member.node = Node(id, id == self.local_id, *room, offer.workers, offer.threads, found.features, card)
        worker = Worker(name, id, recruit.actor, found.pid, offer.threads, kernels, device)
        member.workers.append(worker)
        member.failed_starts = 0
        self._publish()
        self.dispatcher.add(worker)

    def _note_failed_start(self, member: _Member, reason: str) -> None:
        if member.gpu is not None:
            member.refusal = f"GPU {member.gpu} of node {member.id[:8]} is not used: {reason}"
            _log.warning("%s", member.refusal)
            return
        _log.warning("a worker on node %s did not start: %s", member.id[:8], reason)
        member.failed_starts += 1
        member.paused_until = time.monotonic() + min(member.failed_starts**2 / 4, _MAX_PAUSE_SECONDS)
        if member.id == self.local_id:
            self.start_failure = reason

    def _publish(self) -> None:
        if self._closed:
            return
        nodes = tuple(member.node for member in self._members if member.node and member.serves)
        if nodes != self.nodes:
            # Whoever hears of a loss must find the node gone; whoever finds a node must be able to use it.
            self.nodes = tuple(node for node in self.nodes if node in nodes)
            self.dispatcher.serve(frozenset(node.id for node in nodes))
            self.nodes = nodes
        self.workers = tuple(worker for member in self._members for worker in member.workers)
        self.refusals = [member.refusal for member in self._members if member.refusal]
        gpus = (member for member in self._members if member.gpu is not None and member.id == self.local_id)
        self.settled_local_gpus = sum(bool(member.workers or member.refusal) for member in gpus)

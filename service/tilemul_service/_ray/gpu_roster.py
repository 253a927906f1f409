"""Keeps one worker on each GPU that a node offers. Only the roster's thread changes anything here.

To the scheduler each such worker is a node of its own. A replacement is a new node, as the shards are gone.
"""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tilemul._contract.reports import WorkerInfo
from tilemul_service._ray.calls import Worker
from tilemul_service._ray.capacity import Capacity
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.gpu_actor import GpuWorker, OpenedGpu
from tilemul_workers import GPU_FEATURES, Node

_log = logging.getLogger(__name__)

GPU_MARK = "/"
"""Only the id of a GPU's node has it."""

_START_SECONDS = 180.0  # it compiles the kernels


@dataclass
class _Seat:
    """One GPU. Its actor is starting, serving, or was refused, which lasts as long as its node does."""

    actor: Any
    opening: Future[OpenedGpu | str]
    deadline: float
    serving: tuple[Worker, Node] | None = None
    refusal: str | None = None


class GpuRoster:
    """The workers of all GPUs. Any thread may call the methods that only read."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._numbers = wake, itertools.count(1)
        self._actor_class: Any = ray.remote(GpuWorker)
        self._seats: dict[tuple[str, int], _Seat] = {}  # by the machine's node, and the GPU's index there

    def nodes(self) -> list[Node]:
        return [seat.serving[1] for seat in self._seats.values() if seat.serving]

    def workers(self) -> list[WorkerInfo]:
        serving = [(where, *seat.serving) for where, seat in self._seats.items() if seat.serving]
        return [
            WorkerInfo(
                name=worker.name,
                node=host,
                pid=worker.pid,
                threads=worker.threads,
                kernels=sorted(node.features),
                device=f"GPU {index}: {node.card.name}",
            )
            for (host, index), worker, node in serving
            if node.card and not worker.loss
        ]

    def refusals(self) -> list[str]:
        return [seat.refusal for seat in self._seats.values() if seat.refusal]

    def settled(self, host: str) -> int:
        """How many of that node's GPUs serve, or were refused."""
        return sum(
            where[0] == host and bool(seat.serving or seat.refusal) for where, seat in self._seats.items()
        )

    def staff(self, offers: Mapping[str, Capacity]) -> list[Worker]:
        """Gives the workers that have just become ready."""
        seats: dict[tuple[str, int], _Seat] = {}
        ready: list[Worker] = []
        for host, offer in offers.items():
            for index in range(offer.gpus):
                seat = self._seats.get((host, index))
                if seat and seat.serving and (worker := seat.serving[0]).loss:
                    _log.warning("worker %s (pid %d) %s; replacing it", worker.name, worker.pid, worker.loss)
                    ray.kill(seat.actor)
                    seat = None
                seat = seats[host, index] = seat or self._recruit(host, index, offer)
                is_due = seat.opening.done() or time.monotonic() > seat.deadline
                if is_due and not (seat.serving or seat.refusal):
                    self._settle(seat, host, index, offer)
                    ready += seat.serving[:1] if seat.serving else ()
        self._seats = seats
        return ready

    def _recruit(self, host: str, index: int, offer: Capacity) -> _Seat:
        where = NodeAffinitySchedulingStrategy(host, soft=False)
        options = self._actor_class.options(enable_task_events=False, num_cpus=0, scheduling_strategy=where)
        actor = options.remote(1, INLINE_BYTES)
        opening = actor.open.remote(index, offer.gpu_cache_bytes).future()
        opening.add_done_callback(lambda _: self._wake())
        return _Seat(actor, opening, time.monotonic() + _START_SECONDS)

    def _settle(self, seat: _Seat, host: str, index: int, offer: Capacity) -> None:
        try:
            opened = seat.opening.result(timeout=0)
        except Exception as error:
            lines = str(error).strip().splitlines() or [f"no answer in {_START_SECONDS:.0f} s"]
            opened = f"its worker did not start: {lines[-1]}"
        if isinstance(opened, str):
            seat.refusal = f"GPU {index} of node {host[:8]} is not used: {opened}"
            _log.warning("%s", seat.refusal)
            ray.kill(seat.actor)
            return
        name = f"gpu-{next(self._numbers)}"
        id, flight_bytes = f"{host}{GPU_MARK}{name}", min(opened.flight_bytes, offer.flight_bytes)
        seat.serving = (
            Worker(name, id, seat.actor, opened.pid, 1, GPU_FEATURES),
            Node(id, False, opened.cache_bytes, flight_bytes, 1, 1, GPU_FEATURES, opened.card),
        )
        _log.info("worker %s has GPU %d of node %s: %s", name, index, host[:8], opened.card.name)

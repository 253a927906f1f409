"""Takes one product from dispatch to its result, on the calling thread."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

from tilemul._diagnostics import Plan
from tilemul._dtypes import Array
from tilemul._errors import UnavailableError
from tilemul_service._cluster.cluster import Cluster, Held
from tilemul_service._compute.admission import Admission
from tilemul_service._compute.assembly import Assembly
from tilemul_service._compute.explain import describe
from tilemul_service._compute.facts import Facts
from tilemul_service._compute.homes import cores
from tilemul_service._compute.on_workers import Feeder
from tilemul_service._compute.plan import SERVICE_SECONDS, Schedule, plan
from tilemul_service._compute.product import Product
from tilemul_service._compute.replay import Replay, Replays, can_replay, replay_key
from tilemul_service._compute.run import Run, allocate
from tilemul_service._compute.shard_cache import ShardCache, ShardKey
from tilemul_service._compute.stacks import Steps
from tilemul_service._compute.supply import Supply
from tilemul_service._compute.work import Room, lower
from tilemul_workers._dispatch import runs_alike
from tilemul_workers._engine import Engine

# What to give up, in turn, until the rest fits the cache.
_ROOMS = (
    Room(),
    Room(scan=False),
    Room(False, False, True),
    Room(False, True, False),
    Room(False, False, False),
)
_STEPS_AT_ONCE = 16

_Claim = Callable[[Mapping[ShardKey, int], Mapping[str, int]], bool]


class NotSmallError(Exception):
    """The product belongs on the workers, and the caller asked to run only what stays in the service."""


class Executor:
    def __init__(self, cluster: Cluster, threads: int) -> None:
        self.cache: ShardCache[Held] = ShardCache()
        self.retries = 0
        self._cluster, self._facts, self._admission = cluster, Facts(), Admission()
        self._engine, self._replays = Engine(threads), Replays()
        self._lock = threading.Lock()

    def _schedule(self, product: Product, service_seconds: float, claim: _Claim) -> Schedule:
        nodes = self._cluster.nodes()
        if not nodes:
            raise UnavailableError("no worker is running; try again shortly", retry_after=1)
        family = product.options.kernel
        features = next((node.features for node in nodes if family in node.features), nodes[0].features)
        budgets = {node.id: node.cache_bytes for node in nodes}
        for room in _ROOMS:
            work = lower(product, features, self._facts, room)
            able = [node for node in nodes if runs_alike(work.kernel, family, node.features)]
            schedule = plan(work, able, self.cache.is_ready, service_seconds)
            if claim(schedule.claims, budgets):
                break
        return schedule

    def _describer(self, product: Product, schedule: Schedule, step_count: int) -> Callable[[], Plan]:
        ready = [key for key in schedule.claims if self.cache.is_ready(key)]
        return functools.partial(describe, product, schedule, step_count, ready)

    def explain(self, product: Product) -> Plan:
        steps = Steps(product)
        schedule = self._schedule(
            steps.step(0).product, _service_seconds(product, steps), self.cache.has_room
        )
        return self._describer(product, schedule, steps.count)()

    def _count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    def _in_service(
        self, schedule: Schedule, supply: Supply, assembly: Assembly, run: Run, key: Hashable | None
    ) -> None:
        for planned, node_id in zip(schedule.tiles, schedule.tile_nodes, strict=True):
            run.check()
            layout, (narrow, *shards) = supply.buffers(planned, node_id)
            start, target = time.time(), assembly.target(planned)
            tile = assembly.tile(planned, layout, self._engine.threads)
            bound = self._engine.bind(tile, list(map(_local_view, shards)))
            arrays = bound.run(_local_view(narrow), target)
            if target is None:
                assembly.add(planned, arrays)
            run.record("tile", start, schedule.extent(planned))
        if key is not None and can_replay(schedule):
            self._replays.offer(
                key,
                self._cluster.nodes(),
                [shard for shard in shards if isinstance(shard, Held)],
                lambda: Replay(schedule, bound, self._describer(run.product, schedule, 1)()),
            )

    def _replayed(self, run: Run, key: Hashable) -> dict[str, Array] | None:
        start, replay = time.time(), self._replays.find(key, self._cluster.nodes())
        if replay is None or not self.cache.pin_hits(replay.shard_keys):
            return None
        try:
            run.check()
            run.describe, planned = replay.plan.model_copy, time.time()
            run.begin(start, planned)
            arrays = replay.run(run.product)
            run.record("tile", planned, replay.extent)
        finally:
            self.cache.unpin(replay.shard_keys)
        return {name: arrays[name].reshape(output.shape) for name, output in run.product.outputs.items()}

    def _step(
        self,
        run: Run,
        steps: Steps,
        number: int,
        out: dict[str, Array],
        seconds: float,
        small_only: bool,
        key: Hashable | None = None,
    ) -> None:
        run.check()
        start, step, step_count = time.time(), steps.step(number), steps.count
        with contextlib.ExitStack() as cleanup:
            schedule = self._schedule(step.product, seconds, self.cache.pin)
            cleanup.callback(self.cache.unpin, schedule.claims)
            if small_only and not schedule.in_service:
                raise NotSmallError
            run.describe = run.describe or self._describer(run.product, schedule, step_count)
            supply = Supply(schedule, self.cache, self._cluster, run)
            cleanup.callback(supply.close)
            assembly = Assembly(schedule, {name: array[step.rows] for name, array in out.items()})
            planned = time.time()
            if schedule.in_service:
                run.begin(start, planned)
                self._in_service(schedule, supply, assembly, run, key)
                run.advance(1 / step_count)
                return
            room_bytes = min(node.flight_bytes for node in schedule.nodes)
            with self._admission.admitted(schedule.flight_bytes, room_bytes, run):
                run.begin(start, planned)
                Feeder(schedule, supply, assembly, self._cluster, run, self._count_retry).feed(1 / step_count)

    def execute(self, run: Run, *, small_only: bool = False, merged: int = 1) -> dict[str, Array]:
        """`merged` products have become this one, and it may stay in the service as long as they might."""
        product = run.product
        key = replay_key(product, merged > 1) if small_only and run.out is None else None
        if key is not None and (arrays := self._replayed(run, key)):
            return arrays
        out = run.out or allocate(product)
        if not product.result_bytes:
            self.explain(product)  # for its refusals
            return out
        steps, rows = Steps(product), math.prod(product.batch) * product.a.lines
        tall = {name: array.reshape(rows, -1) for name, array in out.items()}
        seconds = _service_seconds(product, steps) * merged
        if steps.count == 1:
            self._step(run, steps, 0, tall, seconds, small_only, key)
            return out
        at_once = min(_STEPS_AT_ONCE, 1 + sum(map(cores, self._cluster.nodes())))

        def take_steps(first: int) -> None:
            try:
                for number in range(first, steps.count, at_once):
                    self._step(run, steps, number, tall, seconds, small_only)
            except Exception as error:
                run.stop(error)

        with ThreadPoolExecutor(at_once, "tilemul-step") as pool:
            list(pool.map(take_steps, range(at_once)))
        run.check()
        return out


def _local_view(buffer: Held | Array) -> Array:
    view = buffer.view if isinstance(buffer, Held) else buffer
    assert view is not None  # the plan keeps a product in the service only with its shards on this node
    return view


def _service_seconds(product: Product, steps: Steps) -> float:
    return 0 if product.options.placement == "workers" else SERVICE_SECONDS / steps.count

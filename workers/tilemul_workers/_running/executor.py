"""Takes one product from dispatch to its result, on the calling thread."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import UnavailableError
from tilemul._contract.reports import Plan
from tilemul_workers._cache.directory import ShardCache, ShardKey
from tilemul_workers._engine.dispatch import runs_alike
from tilemul_workers._engine.engine import Engine
from tilemul_workers._planning.explain import describe
from tilemul_workers._planning.facts import Facts
from tilemul_workers._planning.homes import cores
from tilemul_workers._planning.lowering import Room, lower
from tilemul_workers._planning.plan import SERVICE_SECONDS, SMALL_SECONDS, Schedule, plan
from tilemul_workers._product.product import Product
from tilemul_workers._product.stacks import Steps
from tilemul_workers._running.admission import Admission
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.feeder import Feeder
from tilemul_workers._running.in_service import run_tile
from tilemul_workers._running.loader import Supply
from tilemul_workers._running.replay import Replay, Replays, can_replay, replay_key
from tilemul_workers._running.run import Run, allocate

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
    """The product is longer than those that the caller asked to run."""


class Executor:
    def __init__(self, cluster: Backend, threads: int) -> None:
        self.cache: ShardCache[Shard] = ShardCache()
        self.retries = self.replays = 0
        self._cluster, self._facts, self._admission = cluster, Facts(), Admission()
        # Longer products have threads of their own, so that small ones never wait for them. One runs at a
        # time, and meanwhile the others go to the workers.
        self._small_engine, self._long_engine = Engine(threads), Engine(threads)
        self._long_turn, self._replays = threading.Lock(), Replays()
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
        seconds = _service_seconds(product, steps, not self._long_turn.locked())
        schedule = self._schedule(steps.step(0).product, seconds, self.cache.has_room)
        return self._describer(product, schedule, steps.count)()

    def _count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    def _replayed(self, run: Run, key: Hashable) -> dict[str, Array] | None:
        start, replay = time.time(), self._replays.find(key, self._cluster.nodes())
        if replay is None or not self.cache.pin_hits(replay.shard_keys):
            return None
        try:
            run.check()
            run.describe, planned = replay.plan.model_copy, time.time()
            run.begin(start, planned)
            arrays = replay.run(run.product)
            self.replays += 1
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
        small_seconds: float | None = None,
        key: Hashable | None = None,
    ) -> None:
        """With `small_seconds`, it runs only if it is expected to end within them."""
        run.check()
        start, step, step_count = time.time(), steps.step(number), steps.count
        with contextlib.ExitStack() as cleanup:
            turn = cleanup.enter_context(contextlib.ExitStack())
            has_turn = small_seconds is None and self._long_turn.acquire(blocking=False)
            if has_turn:
                turn.callback(self._long_turn.release)
            seconds = small_seconds or _service_seconds(run.product, steps, has_turn)
            schedule = self._schedule(step.product, seconds, self.cache.pin)
            cleanup.callback(self.cache.unpin, schedule.claims)
            if small_seconds and not schedule.in_service:
                raise NotSmallError
            run.describe = run.describe or self._describer(run.product, schedule, step_count)
            supply = Supply(schedule, self.cache, self._cluster, run)
            cleanup.callback(supply.close)
            assembly = Assembly(schedule, {name: array[step.rows] for name, array in out.items()})
            planned = time.time()
            if schedule.in_service:
                run.begin(start, planned)
                engine = self._long_engine if has_turn else self._small_engine
                for tile in schedule.tiles:
                    bound, shards = run_tile(engine, tile, schedule, supply, assembly, run)
                    run.advance(1 / step_count / len(schedule.tiles))
                if key is not None and can_replay(schedule, bound) and self._replays.has_seen(key):
                    replay = Replay(schedule, bound, self._describer(run.product, schedule, 1)())
                    self._replays.keep(key, replay, self._cluster.nodes(), shards)
                return
            turn.close()
            room_bytes = min(node.flight_bytes for node in schedule.nodes)
            with self._admission.admitted(schedule.flight_bytes, room_bytes, run):
                run.begin(start, planned)
                Feeder(schedule, supply, assembly, self._cluster, run, self._count_retry).feed(1 / step_count)

    def execute(self, run: Run, *, small_only: bool = False, merged: int = 1) -> dict[str, Array]:
        """`merged` products have become this one, and it counts as small for as long as they would."""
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
        if steps.count == 1:
            self._step(run, steps, 0, tall, SMALL_SECONDS * merged if small_only else None, key)
            return out
        at_once = min(_STEPS_AT_ONCE, 1 + sum(map(cores, self._cluster.nodes())))

        def take_steps(first: int) -> None:
            try:
                for number in range(first, steps.count, at_once):
                    self._step(run, steps, number, tall)
            except Exception as error:
                run.stop(error)

        with ThreadPoolExecutor(at_once, "tilemul-step") as pool:
            list(pool.map(take_steps, range(at_once)))
        run.check()
        return out


def _service_seconds(product: Product, steps: Steps, has_turn: bool) -> float:
    if product.options.placement == "workers":
        return 0
    return SERVICE_SECONDS if has_turn and steps.count == 1 else SMALL_SECONDS / steps.count

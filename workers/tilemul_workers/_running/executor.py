"""Takes one product from its plan to its result, on the calling thread."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tilemul._contract import reports
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._engine.device_errors import DeviceError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, Extent, Result
from tilemul_workers._planning.explain import report
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.planner import LONG_SECONDS, SMALL_SECONDS, make_plan
from tilemul_workers._planning.statistics import Statistics
from tilemul_workers._product.product import Product
from tilemul_workers._product.stacks import Steps
from tilemul_workers._running.admission import Admission
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.backend import Backend, Shard, TileDone, view_of
from tilemul_workers._running.counters import Counters
from tilemul_workers._running.feeder import Feeder
from tilemul_workers._running.gpu_fallback import GpuFallback
from tilemul_workers._running.heads import HeadBuilder
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.loader import ShardLoader
from tilemul_workers._running.replay import Matrices, Replay, Replays, can_replay
from tilemul_workers._running.run import Run
from tilemul_workers._running.worker_replay import WorkerReplay, can_send_again

_STEPS_AT_ONCE = 16


class Executor:
    """A product is replayed, or else `reserve`d and then `complete`d. `execute` serves stacks too."""

    def __init__(self, backend: Backend, cache: ShardCache[Shard], threads: int) -> None:
        self.counters = Counters()
        self._backend, self._cache = backend, cache
        self.statistics, self._admission = Statistics(), Admission()
        self._replays, self._worker_replays = Replays[Replay](), Replays[WorkerReplay]()
        # Longer products have threads of their own, so that small ones never wait for them. One runs at a
        # time, and meanwhile the others go to the workers.
        self._engines = {"small": Engine(threads), "long": Engine(threads)}
        self._long_turn = threading.Lock()
        self._packers = ThreadPoolExecutor(threads, "tilemul-pack")
        self._fallback = GpuFallback(cache, self.counters)
        self._heads = HeadBuilder(backend, cache, self.statistics.searches, self.counters)

    def close(self) -> None:
        self._heads.close()
        self._packers.shutdown()

    def explain(self, product: Product) -> reports.PlanRecord:
        steps = Steps(product)
        plan = self._plan(steps.step(0).product, SMALL_SECONDS / steps.count, may_be_long=steps.count == 1)
        return report(product, plan, steps.count, set(filter(self._cache.is_ready, plan.claims)))

    def replay(
        self, key: Hashable | None, matrices: Matrices, mask: Mask | None, max_seconds: float = math.inf
    ) -> tuple[Result, Extent] | None:
        """Runs these operands on an earlier plan, if one has the replay key. Also gives its one tile."""
        replay = self._replays.find(key, self._backend.nodes())
        if replay is None or replay.writer.is_due or replay.expected_seconds > max_seconds:
            return None
        if self._cache.pin_hits(replay.shard_keys) is None:
            return None
        try:
            self.counters.add("replays")
            return replay.run(matrices, mask), replay.extent
        except DeviceError:
            return None
        finally:
            self._cache.unpin(replay.shard_keys)

    def send_replay(
        self, key: Hashable | None, matrices: Matrices, on_end: Callable[[Result | None], None]
    ) -> bool:
        """As `replay`, for a plan that ran on a worker. It never blocks, and says whether it sent the tile.

        If so, some thread calls `on_end`, which must be brief. A tile that failed gives it None.
        """
        replay = self._worker_replays.find(key, self._backend.nodes())
        if replay is None or replay.writer.is_due:
            return False
        if (shards := self._cache.pin_hits(replay.shard_keys)) is None:
            return False

        def finish(sent: Future[TileDone]) -> None:
            self._cache.unpin(replay.shard_keys)
            on_end(None if sent.exception() else replay.writer.result(sent.result().arrays))

        try:
            sent = replay.send(self._backend, matrices, shards)
        except BaseException:
            self._cache.unpin(replay.shard_keys)
            raise
        self.counters.add("replays")
        sent.add_done_callback(finish)
        return True

    def reserve(self, run: Run, product: Product, *, share: float = 1, on_workers: bool = False) -> Plan:
        """Plans a product of two plain matrices, pins its shards, and takes the long turn if it needs it.

        `complete` or `release` must follow. The product counts as `share` requests: more if they were
        merged, and less if it is a step of a stack.
        """
        run.check()
        start = time.time()
        while True:  # it goes round only if another product took the room or the turn meanwhile
            plan = self._plan(
                product, 0 if on_workers else SMALL_SECONDS * share, may_be_long=share == 1 and not on_workers
            )
            self.counters.add("plans")
            if self._cache.pin(plan.claims, {node.id: node.cache_bytes for node in plan.nodes}):
                if plan.placement != "long" or self._long_turn.acquire(blocking=False):
                    run.planned(start, len(plan.tiles) * max(1, round(1 / share)))
                    return plan
                self._cache.unpin(plan.claims)

    def release(self, plan: Plan) -> None:
        self._cache.unpin(plan.claims)
        if plan.placement == "long":
            self._long_turn.release()

    def attempt(self, run: Run, plan: Plan, key: Hashable | None = None) -> Result:
        """Runs a reserved plan. With a replay key, a product that has come before leaves a replay.

        In this process it raises `TileTooFull` for a sparse result that turns out to be large.
        """
        try:
            out = run.out or run.product.allocate()
            return {**out, **self._run_tiles(run, run.product, plan, _tall(run.product, out), 1, key)}
        finally:
            self.release(plan)

    def complete(self, run: Run, plan: Plan) -> Result:
        """As `attempt`, but a large sparse result starts again on the workers."""
        try:
            return self.attempt(run, plan)
        except TileTooFull:
            return self.attempt(run, self.reserve(run, run.product, on_workers=True))

    def execute(self, run: Run) -> Result:
        """Plans and runs any product. The steps of a stack run side by side."""
        product = run.product
        if product.result_bytes and not product.batch:
            return self.complete(run, self.reserve(run, product))
        out, steps = run.out or product.allocate(), Steps(product)
        if not product.result_bytes:
            self.explain(product)  # for its refusals
            return {**out}
        tall = _tall(product, out)
        at_once = min(steps.count, _STEPS_AT_ONCE, 1 + sum(node.cores for node in self._backend.nodes()))

        def take_steps(first: int) -> None:
            for number in range(first, steps.count, at_once):
                rows, part = steps.step(number)
                plan = self.reserve(run, part, share=1 / steps.count)
                try:
                    own = {name: array[rows] for name, array in tall.items()}
                    self._run_tiles(run, part, plan, own, 1 / steps.count, None)
                finally:
                    self.release(plan)

        def stop_all_on_error(first: int) -> None:
            try:
                take_steps(first)
            except Exception as error:
                run.stop(error)

        if at_once == 1:
            take_steps(0)
            return {**out}
        with ThreadPoolExecutor(at_once, "tilemul-step") as pool, run.cancelled_on_error():
            list(pool.map(stop_all_on_error, range(at_once)))
        run.check()
        return {**out}

    def _plan(self, product: Product, small_seconds: float, *, may_be_long: bool) -> Plan:
        return make_plan(
            product,
            self._backend.nodes(),
            self._cache,
            self.statistics,
            small_seconds=small_seconds,
            long_seconds=LONG_SECONDS if may_be_long and not self._long_turn.locked() else 0,
            gpu_failure=self._fallback.failure(),
        )

    def _on_all_cores(self, function: Callable[[Any], object], parts: Sequence[Any]) -> None:
        list(self._packers.map(function, parts))

    def _run_tiles(
        self, run: Run, product: Product, plan: Plan, out: Arrays, share: float, key: Hashable | None
    ) -> Result:
        """Gives the outputs that `out` has no room for. These tiles make up `share` of the run's progress."""
        if plan.nodes[0].card is None:
            return self._run_plan(run, product, plan, out, share, key)
        if key is None and plan.placement == "small" and product is run.product and run.out is None:
            key = replay_key(
                product, merge_key(product)
            )  # what is small on a GPU need not look it beforehand
        result = self._fallback.attempt(
            run, plan, lambda: self._run_plan(run, product, plan, out, share, key)
        )
        if result is not None:
            return result
        plan = self.reserve(run, product, share=share, on_workers=True)
        try:
            return self._run_plan(run, product, plan, out, share, None)
        finally:
            self.release(plan)

    def _run_plan(
        self, run: Run, product: Product, plan: Plan, out: Arrays, share: float, key: Hashable | None
    ) -> Result:
        assembly = Assembly(product, plan, out, run.allocate)
        loader = ShardLoader(plan, self._cache, self._backend, run, self._on_all_cores)
        with contextlib.closing(loader):
            if plan.in_process:
                run.begin()
                self._run_in_process(run, plan, loader, assembly, share, key)
            else:
                room_bytes = min(node.flight_bytes for node in plan.nodes)
                with self._admission.admitted(plan.flight_bytes, room_bytes, run):
                    run.begin()
                    Feeder(plan, loader, assembly, self._backend, run, self.counters).feed(share)
                if product is run.product and can_send_again(product, plan):
                    self._keep_worker_replay(product, plan, loader)
        self._heads.searched(plan, assembly.passes)
        return assembly.finish()

    def _keep_worker_replay(self, product: Product, plan: Plan, loader: ShardLoader) -> None:
        key = replay_key(product, merge_key(product))
        if key is not None and self._worker_replays.has_seen(key):
            self._worker_replays.keep(key, WorkerReplay(product, plan), self._backend.nodes(), loader.found())

    def _run_in_process(
        self,
        run: Run,
        plan: Plan,
        loader: ShardLoader,
        assembly: Assembly,
        share: float,
        key: Hashable | None,
    ) -> None:
        engine = plan.nodes[0].engine or self._engines[plan.placement]
        for bounds in plan.tiles:
            run.check()
            layout, (narrow, *shards) = loader.buffers(bounds, plan.nodes[0].id)
            start = time.time()
            tile = engine.bind(plan.tile(bounds, layout, engine.threads), list(map(view_of, shards)))
            assembly.add(bounds, tile.run(view_of(narrow), assembly.target(bounds)))
            run.record("tile", start, plan.extent(bounds))
            run.advance(share / len(plan.tiles))
        if key is None or not plan.tiles or not can_replay(plan, tile):
            return
        # Each change to a growing matrix makes a new key, though its searches are known to come again.
        if len(plan.wide.segments) > 1 or self._replays.has_seen(key):
            held = [shard for shard in shards if isinstance(shard, Shard)]
            replay = Replay(run.product, plan, tile, view_of(shards[0]))
            self._replays.keep(key, replay, self._backend.nodes(), held)


def _tall(product: Product, out: Arrays) -> Arrays:
    """The result as matrices, with the items of a stack one under another."""
    return {
        name: array.reshape(math.prod(product.batch) * product.a.lines, -1) for name, array in out.items()
    }

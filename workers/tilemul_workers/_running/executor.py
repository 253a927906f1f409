"""Takes one product from its plan to its result, on the calling thread."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from tilemul._contract import reports
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._engine.device_errors import DeviceError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._machine.locks import Lock
from tilemul_workers._machine.threads import in_threads
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._planning.explain import report
from tilemul_workers._planning.less_work import with_less_work
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._planning.planner import INLINE_SECONDS, SMALL_SECONDS, make_plan
from tilemul_workers._planning.search_stats import SearchHistory
from tilemul_workers._product.product import Product
from tilemul_workers._product.stacks import items_in_a_step, step
from tilemul_workers._running.admission import Admission
from tilemul_workers._running.assembly import Assembly
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.counters import MEANINGS, Counters
from tilemul_workers._running.feeder import Feeder
from tilemul_workers._running.gpu_fallback import GpuFallback
from tilemul_workers._running.loader import ShardLoader
from tilemul_workers._running.prefixes import PrefixBuilder
from tilemul_workers._running.prepared import Prepared, PreparedCache, can_keep, can_prepare, key_of
from tilemul_workers._running.run import Run
from tilemul_workers._running.streamer import Streamer

SMALL_OPERATIONS = 2e10
"""A product with more is not small on any CPU, so it need not be planned to tell."""

_STEPS_AT_ONCE = 16
_T = TypeVar("_T")


class Executor:
    """Runs a small product through the cache of prepared ones, and any other by a plan of its own."""

    def __init__(
        self, backend: Backend, cache: ShardCache[Shard], threads: int, memory_bytes: int | None = None
    ) -> None:
        self.counters: Counters = dict.fromkeys(MEANINGS, 0)
        self.searches, self.prepared = SearchHistory(), PreparedCache(cache)
        self._backend, self._cache, self.engine = backend, cache, Engine(threads)
        self._admission, self._fallback = Admission(), GpuFallback(cache, self.counters)
        self._long_turn = Lock()  # one longer product runs inline; others go to the backend
        self._on_all_cores = functools.partial(in_threads, threads)
        self._prefixes = PrefixBuilder(backend, cache, self.searches, self.counters)
        self._streamer = Streamer(backend, self.execute, self.counters, memory_bytes)

    def close(self) -> None:
        self._prefixes.close()

    def explain(self, product: Product) -> reports.PlanRecord:
        if product.signature.streams:
            return self._streamer.explain(product, self.explain)
        starts = range(0, product.items or 1, items_in_a_step(product))
        first = product
        if product.batch or not product.result_bytes:
            first = step(product, range(min(starts.step, product.items)))
        is_spread = len(starts) > 1 and product.operations > SMALL_OPERATIONS
        plan = self._plan(with_less_work(first, self._cache.holds), 0 if is_spread else INLINE_SECONDS)
        return report(product, plan, len(starts), set(filter(self._cache.is_ready, plan.claims)))

    def run_small(
        self,
        product: Product,
        out: Arrays | None = None,
        run: Run | None = None,
        seconds: float = SMALL_SECONDS,
    ) -> Result | None:
        """Runs one step by its prepared product, found or made. A new one may take up to `seconds`.

        None means that `execute` must run it: it is not small, its sparse result is large, or a GPU failed.
        """
        if product.signature.selects or product.a.lines == product.b.lines > 1:
            product = with_less_work(product, self._cache.holds)
        key = key_of(product)
        try:
            if (prepared := self.prepared.find(key, self._backend.nodes())) is None:
                if not seconds:
                    return None
                keeping = functools.partial(self._prepare_and_run, key, out, run := run or Run(product))
                return self._with_plan(run, product, seconds, keeping)
            self.counters["replays"] += 1
            return prepared.run(product, out)
        except TileTooFull:
            return None
        except DeviceError:
            self.prepared.discard(key)
            return None

    def execute(self, run: Run) -> Result:
        """Plans and runs any product."""
        product = run.product
        if run.sink or product.signature.streams:
            return self._streamer.execute(run)
        if not product.result_bytes:
            self.explain(product)  # for its refusals
            return {**(run.out or product.allocate())}
        if product.batch:
            return self._execute_stack(run, run.out or product.allocate())
        return self._execute(
            run, product, run.out, SMALL_SECONDS if self._long_turn.locked() else INLINE_SECONDS, 1
        )

    def _execute_stack(self, run: Run, out: Arrays) -> Result:
        """A short stack's steps run inline, in turn. A long one's run side by side, on the backend."""
        product, matrices = run.product, run.product.as_matrices(out)
        starts, rows = range(0, product.items, items_in_a_step(product)), product.a.lines
        is_spread = len(starts) > 1 and product.operations > SMALL_OPERATIONS

        def run_step(start: int) -> None:
            items = range(start, min(start + starts.step, product.items))
            own = {name: array[items.start * rows : items.stop * rows] for name, array in matrices.items()}
            try:
                run.check()
                part = step(product, items)
                if is_spread or len(starts) == 1 or not self.run_small(part, own, run):
                    self._execute(run, part, own, 0 if is_spread else INLINE_SECONDS, 1 / len(starts))
                else:
                    run.advance(1 / len(starts))
            except BaseException as error:
                run.stop(error) if isinstance(error, Exception) else run.cancel()
                raise

        at_once = min(_STEPS_AT_ONCE, 1 + sum(node.cores for node in self._backend.nodes()))
        in_threads(at_once if is_spread else 1, run_step, starts)
        return {**out}

    def _execute(
        self, run: Run, product: Product, out: Arrays | None, seconds: float, share: float
    ) -> Result:
        """Runs one step, which is `share` of the run. What fails inline, or on a GPU, starts again."""

        def attempt(plan: ExecutionPlan) -> Result | None:
            compute = functools.partial(self._run_plan, run, plan, out, share)
            with contextlib.suppress(TileTooFull):
                return self._fallback.attempt(run, plan, compute) if plan.nodes[0].card else compute()
            return None

        product = with_less_work(product, self._cache.holds)
        while (result := self._with_plan(run, product, seconds, attempt)) is None:
            seconds = 0
        return result

    def _plan(self, product: Product, inline_seconds: float, room: int | None = None) -> ExecutionPlan:
        nodes, failure = self._backend.nodes(), self._fallback.failure()
        if room is not None:
            nodes = [x if x.card else dataclasses.replace(x, flight_bytes=room) for x in nodes]
        return make_plan(
            product, nodes, self._cache, self.searches, inline_seconds=inline_seconds, gpu_failure=failure
        )

    def _with_plan(
        self, run: Run, product: Product, inline_seconds: float, use: Callable[[ExecutionPlan], _T]
    ) -> _T:
        """Plans a step, and keeps its shards pinned while `use` runs."""
        run.check()
        owner, start = object(), time.time()
        try:
            while True:  # it goes round only if another product took the room meanwhile
                plan = self._plan(product, inline_seconds, run.flight_bytes)
                if self._cache.pin(plan.claims, {node.id: node.cache_bytes for node in plan.nodes}, owner):
                    break
            run.planned(start, time.time())
            result = use(plan)
            self._cache.unpin(owner)
        except BaseException:  # not `finally`: Ctrl-C may also come in the middle of that call
            self._cache.unpin(owner)
            raise
        return result

    def _loader(self, run: Run, plan: ExecutionPlan) -> contextlib.AbstractContextManager[ShardLoader]:
        return contextlib.closing(ShardLoader(plan, self._cache, self._backend, run, self._on_all_cores))

    def _prepare(self, run: Run, plan: ExecutionPlan) -> Prepared:
        with self._loader(run, plan) as loader:
            return Prepared(plan, loader, self.engine, self._on_all_cores)

    def _prepare_and_run(
        self, key: Hashable, out: Arrays | None, run: Run, plan: ExecutionPlan
    ) -> Result | None:
        if not can_prepare(plan):
            return None
        self.counters["plans"] += 1
        prepared = self._prepare(run, plan)
        if can_keep(plan) and self._fallback.failure() is None:
            self.prepared.keep(key, prepared, self._cache.entries(plan.claims), self._backend.nodes())
        result = prepared.run(plan.product, out)
        self.counters["gpu_products"] += plan.nodes[0].card is not None
        self._prefixes.begin_if_due(plan)
        return result

    def _run_plan(self, run: Run, plan: ExecutionPlan, out: Arrays | None, share: float) -> Result:
        self.counters["plans"] += 1
        run.tiles = len(plan.tiles) * round(1 / share)
        if plan.inline:
            with self._long_turn if plan.seconds > SMALL_SECONDS else contextlib.nullcontext():
                result = self._run_tiles(run, plan, out, share)
        else:
            try:
                self._admission.enter(plan, plan.flight_bytes, min(x.flight_bytes for x in plan.nodes), run)
                result = self._run_tiles(run, plan, out, share)
                self._admission.leave(plan)
            except BaseException:
                self._admission.leave(plan)
                raise
        self._prefixes.begin_if_due(plan)
        return result

    def _run_tiles(self, run: Run, plan: ExecutionPlan, out: Arrays | None, share: float) -> Result:
        run.begin()
        if can_prepare(plan):
            prepared, start = self._prepare(run, plan), time.time()
            result = prepared.run(plan.product, out)
            run.record("tile", start, plan.extent(plan.tiles[0]))
            run.advance(share)
            return result
        out = out or plan.product.allocate()
        assembly = Assembly(plan, out, run.allocate)
        with self._loader(run, plan) as loader:
            Feeder(plan, loader, assembly, self._backend, run, self.counters, self.engine).feed(share)
        if plan.searches is not None and assembly.passes is not None:
            plan.searches.add(assembly.passes, plan.narrow.side.lines)
        return {**out, **assembly.finish()}

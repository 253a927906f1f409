"""Where products are handed in. Small ones go through the batcher, and each other takes a thread."""

import concurrent.futures
import functools
import time
from collections.abc import Sequence

import numpy as np

from tilemul._contract.errors import Error, UnavailableError
from tilemul._contract.raw import Allocate
from tilemul._contract.reports import CacheInfo
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._machine.locks import Lock
from tilemul_workers._machine.threads import start_thread
from tilemul_workers._operands.mapping import check_mappings
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._ops.sink import Sink
from tilemul_workers._planning.planner import SMALL_SECONDS
from tilemul_workers._product.product import Product
from tilemul_workers._product.stacks import items_in_a_step, step
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.batcher import MOST_ROWS, Batcher, Place
from tilemul_workers._running.batches import batch_key, combine, split, unstored_side
from tilemul_workers._running.executor import SMALL_OPERATIONS, Executor
from tilemul_workers._running.run import Run, Watch, explained
from tilemul_workers._store.journal import Journal

_SMALL_UNSTORED_BYTES = 16 << 20  # planning may have to read such an operand
_SMALL_LINES = 1 << 22
_SMALL_SCORES = 1 << 24
_TINY_OPERATIONS = 500_000  # done sooner than it could be handed to the batcher's thread
_GPU_SPEEDUP = 100

_Call = tuple[Product, Arrays | None, Run | None]
"""A small product as one step, where its result goes, and its run if it was submitted."""


class Scheduler:
    """Runs products on a backend. `threads` is how many this process itself may use for one of them."""

    def __init__(
        self,
        backend: Backend,
        threads: int,
        cache: ShardCache[Shard] | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        """`memory_bytes` bounds what each worker holds of a product that has a source or a sink."""
        self.cache = cache or ShardCache()
        self._backend, self._executor = backend, Executor(backend, self.cache, threads, memory_bytes)
        self.counters, self.searches = self._executor.counters, self._executor.searches
        self.engine = self._executor.engine  # this process's own threads
        self.explain, self.prepared = self._executor.explain, self._executor.prepared
        self.batcher = Batcher[_Call, Result | None](self._run_one, self._run_batch, _place_of, self.counters)
        has_gpus = any(node.card for node in backend.nodes())
        self._small_operations = SMALL_OPERATIONS * (_GPU_SPEEDUP if has_gpus else 1)
        self._tiny_operations = -1 if has_gpus else _TINY_OPERATIONS
        self._lock, self._closed = Lock(), False
        self._submitted: set[Run] = set()

    def multiply(
        self,
        product: Product,
        out: Arrays | None = None,
        watch: Watch | None = None,
        deadline_seconds: float | None = None,
        sink: Sink | None = None,
    ) -> Result:
        """Runs it on the calling thread, where Ctrl-C stops it. The arrays of `out` are C-contiguous."""
        try:
            small = None if sink else self._if_small(product)
            if small is not None and (result := self.batcher.call((small, out, None))) is not None:
                return result
            return self._executor.execute(Run(product, out, deadline_seconds, watch=watch, sink=sink))
        except Error:
            raise
        except Exception as error:
            raise explained(error, product) from error.__cause__
        finally:
            if product.a.operand.mappings or product.b.operand.mappings:
                check_mappings([*product.a.operand.mappings, *product.b.operand.mappings])

    def submit(
        self,
        product: Product,
        out: Arrays | None = None,
        *,
        deadline_seconds: float | None = None,
        allocate: Allocate = np.empty,
        sink: Sink | None = None,
        journal: Journal | None = None,
    ) -> Run:
        """As `multiply`, but it never blocks. `allocate` makes room for outputs whose size is not known."""
        run, small = Run(product, out, deadline_seconds, allocate, sink=sink), self._if_small(product)
        run.journal = journal
        with self._lock:
            self._submitted.add(run)
            if self._closed:
                run.stop(_stopping())
        if small is None:
            self._settle(run, None)
        elif not (small.operations <= self._tiny_operations and self._ran_at_once((small, out, run), run)):
            self.batcher.submit((small, out, run), functools.partial(self._settle, run))
        return run

    def cache_info(self) -> CacheInfo:
        nodes = {node.id: node for node in self._backend.nodes()}
        self.cache.drop(lambda key: key.node_id not in nodes)
        return self.cache.info(sum(node.cache_bytes for node in nodes.values()))

    def clear_cache(self) -> None:
        self.cache.drop(lambda key: True)

    def forget(self, content_id: str) -> None:
        """Drops the shards of one content, and its search counts."""
        self.searches.forget(content_id)
        self.cache.drop(lambda key: key.content_id == content_id)

    def close(self) -> None:
        """Stops the products that were submitted, and waits for them."""
        with self._lock:
            self._closed, runs = True, list(self._submitted)
        for run in runs:
            run.stop(_stopping())
        concurrent.futures.wait([run.future for run in runs])
        self._executor.close()

    def _if_small(self, product: Product) -> Product | None:
        """The product as one step, if planning it is fast and might find it small."""
        a, b = product.a, product.b
        if product.signature.streams:
            return None
        if not (0 < a.lines <= _SMALL_LINES and 0 < b.lines <= _SMALL_LINES and a.depth <= _SMALL_LINES):
            return None
        if a.lines * b.lines > _SMALL_SCORES and not product.output_kind.selects:
            return None
        for side in (a, b):
            is_unstored = side.operand.stored_id is None or (product.batch and side.batch)
            if is_unstored and side.matrix.nbytes > _SMALL_UNSTORED_BYTES:
                return None
        if product.options.placement == "workers" or product.operations > self._small_operations:
            return None
        if not product.batch:
            return product
        items = product.items
        return step(product, range(items)) if 0 < items <= items_in_a_step(product) else None

    def _ran_at_once(self, call: _Call, run: Run) -> bool:
        """Runs a tiny product on the calling thread, if it is prepared."""
        try:
            outcome: Result | Exception | None = self._run_one(call, seconds=0)
        except Exception as error:
            outcome = error
        if outcome is not None:
            self._settle(run, outcome)
        return outcome is not None

    def _run_one(self, call: _Call, seconds: float = SMALL_SECONDS) -> Result | None:
        """None if it turns out not to be small."""
        product, out, run = call
        if run is None:
            return self._executor.run_small(product, out)
        run.check()
        start = time.time()
        if (result := self._executor.run_small(product, out, run, seconds)) is not None:
            run.ran_prepared(start, product)
        return result

    def _run_batch(self, calls: Sequence[_Call]) -> list[Result] | None:
        products, runs = [product for product, *_ in calls], [run for *_, run in calls if run]
        for run in runs:
            run.check()
        together, start = Run(combine(products)), time.time()
        try:
            combined = self._executor.run_small(together.product, None, together, SMALL_SECONDS * len(calls))
        except Exception as error:
            raise explained(error, together.product) from error.__cause__
        if combined is None:
            return None
        together.ran_prepared(start, together.product)
        for run in runs:
            run.adopt(together)
        results = split(products, combined)
        for (_, out, _), own in zip(calls, results, strict=True):
            for name, target in (out or {}).items():
                target[...], own[name] = own[name], target
        return results

    def _settle(self, run: Run, outcome: Result | Exception | None) -> None:
        """Ends a submitted run. Without an outcome, a thread goes on with it."""
        if outcome is None:
            try:
                return start_thread("tilemul-product", functools.partial(self._execute, run))
            except MemoryError:
                outcome = UnavailableError("no thread can be started; try again later", retry_after=1)
        with self._lock:
            self._submitted.discard(run)
        return run.fail(outcome) if isinstance(outcome, Exception) else run.succeed(outcome)

    def _execute(self, run: Run) -> None:
        try:
            result = self._executor.execute(run)
        except Exception as error:
            self._settle(run, error)
        else:
            self._settle(run, result)


def _place_of(call: _Call) -> Place:
    product = call[0]
    return Place(
        batch_key(product),
        max(unstored_side(product).lines / MOST_ROWS, product.operations / SMALL_OPERATIONS),
    )


def _stopping() -> UnavailableError:
    return UnavailableError("the server is stopping", retry_after=1)

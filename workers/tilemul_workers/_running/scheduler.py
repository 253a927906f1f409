"""Where products are handed in. Small ones take turns, and merge while they wait; others get a thread."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilemul._contract.errors import Error, UnavailableError
from tilemul._contract.reports import CacheInfo
from tilemul._contract.wire.raw import Allocate
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._engine.tile import TileTooFull
from tilemul_workers._ops.epilogue import SumOverflowError
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.statistics import Statistics
from tilemul_workers._product.product import Product
from tilemul_workers._running.backend import Backend, Shard
from tilemul_workers._running.executor import Executor
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.merging import SMALL_OPERATIONS, MergeQueue, merge, split
from tilemul_workers._running.replay import Matrices
from tilemul_workers._running.run import Run, explained

_log = logging.getLogger(__name__)

_QUICK_PASS_BYTES = 16 << 20
_QUICK_NORMS_BYTES = 2 << 20
_QUICK_LINES = 1 << 22
_IDLE_SECONDS = 5  # then the queue's thread ends, so a scheduler that was dropped can be freed
_MAX_RUNNING = 1024  # the limit on accepted requests comes first


def _may_be_small(product: Product, statistics: Statistics) -> bool:
    """Whether planning it is quick, and might find it small."""
    a, b = product.a, product.b
    rows, columns = a.lines, b.lines
    if product.batch or not rows * columns or product.options.placement == "workers":
        return False
    if 2 * rows * columns * product.terms > SMALL_OPERATIONS or max(rows, columns, a.depth) > _QUICK_LINES:
        return False
    # Planning reads an operand to hash it, or for a wide integer's range, a sparse one's columns, or norms.
    for side in (a, b):
        if side.matrix.nbytes > _QUICK_PASS_BYTES and (
            not side.stored_id
            or (side.is_sparse and (side.transposed or (a.is_sparse and b.is_sparse)))
            or (product.sums == "integer" and side.matrix.dtype.itemsize > 1)
            or (
                product.options.metric == "cosine"
                and statistics.bytes_without_norms(side, product.real_type) > _QUICK_NORMS_BYTES
            )
        ):
            return False
    return True


class Scheduler:
    """Runs products on a backend. `threads` is how many this process itself may use for one of them."""

    def __init__(self, backend: Backend, threads: int, cache: ShardCache[Shard] | None = None) -> None:
        self.cache = cache or ShardCache()
        self._backend, self._executor = backend, Executor(backend, self.cache, threads)
        self.counters, self.explain = self._executor.counters, self._executor.explain
        self.send_replay, self.searches = self._executor.send_replay, self._executor.statistics.searches
        self._threads = ThreadPoolExecutor(_MAX_RUNNING, "tilemul-product")
        self._live: set[Run] = set()  # those that are not small
        self._queue = MergeQueue()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._small_turn = threading.Lock()  # held by whichever thread is running a small product
        self._lane: threading.Thread | None = None

    def submit(
        self,
        product: Product,
        out: Arrays | None = None,
        *,
        deadline_seconds: float | None = None,
        allocate: Allocate = np.empty,
    ) -> Run:
        """Never blocks. `out` has a C-contiguous array for each dense output. `allocate` makes others."""
        run, is_small = (
            Run(product, out, deadline_seconds, allocate),
            _may_be_small(product, self._executor.statistics),
        )
        key = merge_key(product) if is_small else None
        with self._changed:
            if self._closed:
                run.fail(_stopping())
            elif is_small:
                self._queue.add(run, key)
                self._changed.notify()
                if self._lane is None:
                    self._lane = threading.Thread(target=self._serve_queue, name="tilemul-small", daemon=True)
                    self._lane.start()
            else:
                self._live.add(run)
                self._threads.submit(self._serve, run, lambda: self._executor.execute(run))
        return run

    def multiply(self, product: Product) -> Result:
        """Runs it on the calling thread, where Ctrl-C stops it. A small one that must wait may merge."""
        try:
            if not _may_be_small(product, self._executor.statistics):
                return self._executor.execute(Run(product))
            if not self._small_turn.acquire(blocking=False):
                with (run := self.submit(product)).cancelled_on_error():
                    return run.future.result()
            try:
                key = replay_key(product, merge_key(product))
                if replayed := self._executor.replay(key, product.matrices, product.mask):
                    return replayed[0]
                outcome = self._plan_and_try(run := Run(product), key, 1)
            finally:
                self._small_turn.release()
            return self._executor.complete(run, outcome) if isinstance(outcome, Plan) else outcome
        except Error:
            raise
        except Exception as error:
            raise explained(error, product) from error.__cause__

    def replay(
        self,
        key: Hashable | None,
        matrices: Matrices,
        mask: Mask | None = None,
        max_seconds: float = math.inf,
    ) -> Result | None:
        """The result for new inline values and masks, on the calling thread.

        None if there is no replay, it is expected to take over `max_seconds`, or it would have to wait.
        """
        if not self._small_turn.acquire(blocking=False):
            return None
        try:
            replayed = self._executor.replay(key, matrices, mask, max_seconds)
        except (SumOverflowError, MemoryError):
            return None
        finally:
            self._small_turn.release()
        return replayed[0] if replayed else None

    def cache_info(self) -> CacheInfo:
        nodes = {node.id: node for node in self._backend.nodes()}
        self.cache.drop(lambda key: key.node_id not in nodes)
        return self.cache.info(sum(node.cache_bytes for node in nodes.values()))

    def clear_cache(self) -> None:
        self.cache.drop(lambda key: True)

    def forget(self, content_id: str) -> None:
        """Drops the shards of one content, and what planning remembers of it."""
        self._executor.statistics.forget(content_id)
        self.cache.drop(lambda key: key.content_id == content_id)

    def close(self) -> None:
        """Stops the products that were submitted, and waits for their threads."""
        with self._changed:
            self._closed = True
            for run in [*self._live, *self._queue.runs()]:
                run.stop(_stopping())
            self._changed.notify()
            lane = self._lane
        if lane is not None:
            lane.join()
        self._threads.shutdown()
        self._executor.close()

    def _serve(self, run: Run, compute: Callable[[], Result]) -> None:
        try:
            arrays = compute()
        except Exception as error:
            run.fail(error)
        else:
            run.succeed(arrays)
        with self._changed:
            self._live.discard(run)

    def _serve_queue(self) -> None:
        while self._serve_next():
            pass

    def _serve_next(self) -> bool:
        """False once closed or idle. A function of its own, so no operand stays alive while it waits."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, _IDLE_SECONDS)
            if not self._queue:
                self._lane = None
                return False
        with self._small_turn:
            with self._changed:
                runs, key = self._queue.take()
            if len(runs) == 1 or not self._serve_merged(runs, key):
                for run in runs:
                    self._serve_alone(run, key)
        return True

    def _run_if_small(self, run: Run, key: Hashable | None, merged: int) -> Result | Plan:
        """Its result. For a product that turns out not to be small, its reserved plan."""
        run.check()
        start, key = time.time(), replay_key(run.product, key, merged=merged > 1) if run.out is None else None
        if replayed := self._executor.replay(key, run.product.matrices, run.product.mask):
            run.replayed(start, replayed[1])
            return replayed[0]
        return self._plan_and_try(run, key, merged)

    def _plan_and_try(self, run: Run, key: Hashable | None, merged: int) -> Result | Plan:
        plan = self._executor.reserve(run, run.product, share=merged)
        try:
            return self._executor.attempt(run, plan, key) if plan.placement == "small" else plan
        except TileTooFull:
            return self._executor.reserve(run, run.product, on_workers=True)

    def _serve_alone(self, run: Run, key: Hashable | None) -> None:
        try:
            outcome = self._run_if_small(run, key, 1)
        except Exception as error:
            return run.fail(error)
        if not isinstance(outcome, Plan):
            return run.succeed(outcome)
        with self._changed:
            if self._closed:
                run.stop(_stopping())
            self._live.add(run)
            self._threads.submit(self._serve, run, lambda: self._executor.complete(run, outcome))
        return None

    def _serve_merged(self, runs: list[Run], key: Hashable | None) -> bool:
        """False if they must run apart after all: each error then finds its own request."""
        products = [run.product for run in runs]
        try:
            for run in runs:
                run.check()
            outcome = self._run_if_small(together := Run(merge(products)), key, len(runs))
        except Exception as error:
            expected = isinstance(explained(error, products[0]), Error)
            _log.warning("%d merged products run apart: %r", len(runs), error, exc_info=not expected)
            self.counters.add("failed_merges")
            return False
        if isinstance(outcome, Plan):
            self._executor.release(outcome)
            _log.debug("%d merged products run apart: together they are not small", len(runs))
            self.counters.add("failed_merges")
            return False
        self.counters.add("merges")
        self.counters.add("merged_products", len(runs))
        for run, own in zip(runs, split(products, outcome), strict=True):
            for name, target in (run.out or {}).items():
                target[...] = own[name]
            run.adopt(together)
            run.succeed({**(run.out or own)})
        return True


def _stopping() -> UnavailableError:
    return UnavailableError("the server is stopping", retry_after=1)

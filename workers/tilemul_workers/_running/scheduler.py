"""Where products are handed in. Small ones share a thread, which merges them; others get their own."""

import logging
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import UnavailableError
from tilemul._contract.reports import CacheInfo, Plan
from tilemul_workers._machine.cores import usable_cores
from tilemul_workers._planning.homes import cores
from tilemul_workers._product.product import Product
from tilemul_workers._running import merging
from tilemul_workers._running.backend import Backend
from tilemul_workers._running.executor import Executor, NotSmallError
from tilemul_workers._running.run import Run

_log = logging.getLogger(__name__)

_SMALL_OPERATIONS = 2e10
_QUICK_PASS_BYTES = 16 << 20
_QUICK_LINES = 1 << 22
_MAX_RUNNING = 1024  # the limit on accepted requests comes first


def _may_be_small(product: Product) -> bool:
    """Planning it is quick, and might find it small."""
    if product.batch or product.options.placement == "workers" or product.operations > _SMALL_OPERATIONS:
        return False
    if max(product.a.lines, product.b.lines, product.a.depth) > _QUICK_LINES:
        return False
    # Planning reads an operand to hash it, find a wide integer's range, or count a sparse one's columns.
    return all(
        side.matrix.nbytes <= _QUICK_PASS_BYTES
        or (
            side.stored_id
            and not side.is_sparse
            and (product.sums != "integer" or side.matrix.dtype.itemsize == 1)
        )
        for side in (product.a, product.b)
    )


class Scheduler:
    def __init__(self, cluster: Backend) -> None:
        self._cluster = cluster
        local = [cores(node) for node in cluster.nodes() if node.is_local]
        self._executor = Executor(cluster, min([usable_cores(), *local]))
        self._threads = ThreadPoolExecutor(_MAX_RUNNING, "tilemul-product")
        self._live: set[Run] = set()
        self._small: deque[Run] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self.merges = self.merged_products = self.failed_merges = 0
        self._lane = threading.Thread(target=self._serve_small, name="tilemul-small", daemon=True)
        self._lane.start()

    @property
    def retries(self) -> int:
        return self._executor.retries

    @property
    def replays(self) -> int:
        return self._executor.replays

    def explain(self, product: Product) -> Plan:
        return self._executor.explain(product)

    def submit(
        self, product: Product, out: dict[str, Array] | None = None, *, deadline_seconds: float | None = None
    ) -> Run:
        """Never blocks. `out` holds a C-contiguous array for each of the product's outputs."""
        run = Run(product, out, deadline_seconds)
        with self._changed:
            if self._closed:
                run.fail(_stopping())
            elif _may_be_small(product):
                self._small.append(run)
                self._changed.notify()
            else:
                self._hand_over(run)
        return run

    def cache_info(self) -> CacheInfo:
        nodes = {node.id: node for node in self._cluster.nodes()}
        self._executor.cache.drop(lambda key: key.node_id not in nodes)
        return self._executor.cache.info(sum(node.cache_bytes for node in nodes.values()))

    def clear_cache(self) -> None:
        self._executor.cache.drop(lambda key: True)

    def forget(self, content_id: str) -> None:
        self._executor.cache.drop(lambda key: key.content_id == content_id)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for run in [*self._live, *self._small]:
                run.stop(_stopping())
            self._changed.notify()
        self._lane.join()
        self._threads.shutdown()

    def _hand_over(self, run: Run) -> None:
        """Called with the lock held."""
        if self._closed:
            run.stop(_stopping())
        self._live.add(run)
        self._threads.submit(self._serve, run)

    def _serve(self, run: Run, *, small_only: bool = False) -> None:
        try:
            arrays = self._executor.execute(run, small_only=small_only)
        except NotSmallError:
            with self._changed:
                self._hand_over(run)
            return
        except Exception as error:
            run.fail(error)
        else:
            run.succeed(arrays)
        if not small_only:
            with self._changed:
                self._live.discard(run)

    def _take_alike(self) -> list[Run]:
        """The oldest small run, and those waiting that can merge with it. Empty once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._small or self._closed)
            if len(self._small) < 2:
                return [self._small.popleft()] if self._small else []
            waiting = list(self._small)
        key, taken = merging.merge_key(waiting[0].product), waiting[:1]
        lines, operations = merging.inline_side(taken[0].product).lines, taken[0].product.operations
        for run in waiting[1:] if key else ():
            if merging.merge_key(run.product) == key:
                lines += merging.inline_side(run.product).lines
                operations += run.product.operations
                if lines > merging.MAX_LINES or operations > _SMALL_OPERATIONS:
                    break
                taken.append(run)
        with self._changed:
            for run in taken:
                self._small.remove(run)
        return taken

    def _serve_merged(self, runs: list[Run]) -> bool:
        """False if they must run apart after all, so that each error finds its own request."""
        products = [run.product for run in runs]
        try:
            for run in runs:
                run.check()
            together = Run(merging.merge(products), None, None)
            arrays = self._executor.execute(together, small_only=True, merged=len(runs))
        except Exception as error:
            self.failed_merges += 1
            _log.warning("%d merged products run apart after all: %r", len(runs), error)
            return False
        self.merges += 1
        self.merged_products += len(runs)
        for run, own in zip(runs, merging.split(products, arrays), strict=True):
            for name, target in (run.out or {}).items():
                target[...] = own[name]
            run.adopt(together)
            run.succeed(run.out or own)
        return True

    def _serve_small(self) -> None:
        while self._serve_next():
            pass

    def _serve_next(self) -> bool:
        """A function of its own, so that no operand is kept alive while the thread waits."""
        runs = self._take_alike()
        if len(runs) < 2 or not self._serve_merged(runs):
            for run in runs:
                self._serve(run, small_only=True)
        return bool(runs)


def _stopping() -> UnavailableError:
    return UnavailableError("the server is stopping", retry_after=1)

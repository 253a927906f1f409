"""Gives the shards of a matrix that is searched often their prefixes, in the background, one shard at a time.

Each new shard takes the place of an old one. Searches go on meanwhile, and read whichever are there.
"""

import functools
import logging
import threading

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.forms import Framed, pack_shard
from tilemul_workers._machine import heap
from tilemul_workers._machine.locks import Lock
from tilemul_workers._machine.threads import start_thread
from tilemul_workers._operands.mapping import checked_after
from tilemul_workers._planning.axes import SAMPLED_LINES, find_axes
from tilemul_workers._planning.cached_forms import may_have_prefixes, prefixed
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._planning.search_stats import SEARCHES_BEFORE_PREFIXES, SearchHistory, SearchStats
from tilemul_workers._running.backend import Backend, Shard, WorkerLost
from tilemul_workers._running.counters import Counters

_log = logging.getLogger(__name__)

_SAMPLED_QUERIES = 64
_PATIENCE = 8  # after a failure, the searches must grow by this factor


class _Closed(Exception):
    """The scheduler is closing, or the main thread has returned."""


def _sample(side: PackedSide, count: int, centre: Array | None) -> Array:
    """About so many of a side's lines, evenly spread, less the centre."""
    edges, parts = side.sharding.edges, []
    step = max(1, edges[-1] // count)
    for index in range(len(side.sharding)):
        lines = side.read(0, index, slice(edges[index] + -edges[index] % step, edges[index + 1], step))
        parts.append(lines.lines if isinstance(lines, Framed) else lines)
    sample: Array = np.concatenate(parts).astype(np.float64)
    return sample if centre is None else sample - centre


class PrefixBuilder:
    """Builds for one matrix at a time. It can stop between shards, so closing never waits long."""

    def __init__(
        self, backend: Backend, cache: ShardCache[Shard], history: SearchHistory, counters: Counters
    ) -> None:
        self._backend, self._cache, self._history, self._counters = backend, cache, history, counters
        self._building, self._closed = Lock(), False

    def close(self) -> None:
        self._closed = True
        with self._building:
            pass

    def begin_if_due(self, plan: ExecutionPlan) -> None:
        """Looks at the matrix of a plan that has just run."""
        searches = plan.searches
        if searches is None or not searches.is_due:
            return
        searches.due_at = float("inf")
        queries = _sample(plan.narrow, _SAMPLED_QUERIES, plan.wide.centre)
        side, unit = prefixed(plan.wide, searches, frozenset()), plan.product.options.metric == "cosine"

        def build() -> None:
            with self._building:
                try:
                    self._build(side, searches, queries, unit=unit)
                except Exception as error:
                    expected = isinstance(error, _Closed | WorkerLost | MemoryError)
                    _log.log(logging.DEBUG if expected else logging.WARNING, "no prefixes", exc_info=True)
                    searches.due_at = _PATIENCE * searches.count
            heap.trim()

        start_thread("tilemul-prefixes", build, daemon=False)  # Python must not exit under NumPy's feet

    def _check(self) -> None:
        if self._closed or not threading.main_thread().is_alive():
            raise _Closed

    def _build(self, side: PackedSide, searches: SearchStats, queries: Array, *, unit: bool) -> None:
        self._check()
        if searches.axes is None:
            sample, lines = _sample(side, SAMPLED_LINES, side.centre), side.sharding.edges[-1]
            searches.axes = find_axes(sample, lines, queries, unit=unit, nearest=side.centre is not None)
            for segment in side.segments:
                segment.release_pages()
        if searches.axes is None:
            searches.refusal = "In a trial, PCA prefixes would have ruled out too little"
        elif all(self._replace(side, searches, index) for index in sorted(may_have_prefixes(side))):
            searches.refusal = None
        else:
            searches.refusal = "The cache has no room for more PCA prefixes"
        searches.due_at = (
            _PATIENCE * searches.count if searches.refusal else searches.count + SEARCHES_BEFORE_PREFIXES
        )

    def _replace(self, plain: PackedSide, searches: SearchStats, index: int) -> bool:
        """Wherever this shard is cached. False if that would evict another."""
        self._check()
        side, segment = prefixed(plain, searches, frozenset({index})), plain.sharding.origins[index][0]
        layout = side.sharding.layouts[0][index]

        def hold(node_id: str) -> Shard:
            with checked_after(side.mappings_of(index)):
                packed = pack_shard(layout, side.read(0, index))
            shard = self._backend.hold(packed, node_id, self._check)
            shard.cached = True
            side.segments[segment].release_pages()
            return shard

        for node in self._backend.nodes():
            old, new = plain.key(0, index, node.id), side.key(0, index, node.id)
            if self._cache.is_ready(old):
                self._history.keep(side, [side.ids[segment]], searches)
                pack = functools.partial(hold, node.id)
                if not self._cache.replace(old, new, layout.nbytes, node.cache_bytes, pack):
                    return False
                self._counters["headed_shards"] += 1
        return True

"""Gives the shards of a matrix that is searched often their heads, in the background, one shard at a time.

Each new shard takes the place of an old one. Searches go on meanwhile, and read whichever are there.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.forms import Framed, pack_shard
from tilemul_workers._machine import heap
from tilemul_workers._planning.axes import SAMPLED_LINES, find_axes
from tilemul_workers._planning.cached_forms import headed, may_have_heads
from tilemul_workers._planning.plan import Plan
from tilemul_workers._planning.searches import SEARCHES_BEFORE_HEADS, Searches, SearchHistory
from tilemul_workers._running.backend import Backend, Shard, WorkerLost
from tilemul_workers._running.counters import Counters

_log = logging.getLogger(__name__)

_SAMPLED_QUERIES = 64
_PATIENCE = 8  # after a failure, the searches must grow by this factor


class _Closed(Exception):
    """The scheduler is closing."""


def _sample(side: PackedSide, count: int, centre: Array | None) -> Array:
    """About so many of a side's lines, evenly spread, less the centre."""
    edges, parts = side.sharding.edges, []
    step = max(1, edges[-1] // count)
    for index in range(len(side.sharding)):
        lines = side.read(0, index, slice(edges[index] + -edges[index] % step, edges[index + 1], step))
        parts.append(lines.lines if isinstance(lines, Framed) else lines)
    sample: Array = np.concatenate(parts).astype(np.float64)
    return sample if centre is None else sample - centre


class HeadBuilder:
    """One thread, whose every task is short, so that neither closing nor Python's exit waits long."""

    def __init__(
        self, backend: Backend, cache: ShardCache[Shard], history: SearchHistory, counters: Counters
    ) -> None:
        self._backend, self._cache, self._history, self._counters = backend, cache, history, counters
        self._thread, self._closed = ThreadPoolExecutor(1, "tilemul-heads"), False

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(cancel_futures=True)

    def searched(self, plan: Plan, passes: Array | None) -> None:
        """Notes a product that has run, and begins if that makes its matrix due."""
        searches = plan.searches
        if searches is None or passes is None:
            return
        searches.add(passes, plan.narrow.sharding.edges[-1])
        if searches.is_due:
            searches.due_at = float("inf")
            queries = _sample(plan.narrow, _SAMPLED_QUERIES, plan.wide.centre)
            side, unit = headed(plan.wide, searches, frozenset()), plan.epilogue.column_norm is not None
            self._later(searches, lambda: self._begin(side, searches, queries, unit=unit))

    def _later(self, searches: Searches, step: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                step()
            except Exception as error:
                expected = isinstance(error, _Closed | WorkerLost | MemoryError)
                _log.log(logging.DEBUG if expected else logging.WARNING, "no heads", exc_info=True)
                searches.due_at = _PATIENCE * searches.count
            if searches.due_at < float("inf"):  # that was the last step
                heap.trim()

        with contextlib.suppress(RuntimeError):  # it is closed, or the interpreter is exiting
            self._thread.submit(attempt)

    def _check(self) -> None:
        if self._closed:
            raise _Closed

    def _begin(self, side: PackedSide, searches: Searches, queries: Array, *, unit: bool) -> None:
        if searches.axes is None:
            sample, lines = _sample(side, SAMPLED_LINES, side.centre), side.sharding.edges[-1]
            searches.axes = find_axes(sample, lines, queries, unit=unit, nearest=side.centre is not None)
            for segment in range(len(side.segments)):
                side.release_pages(segment)
        if searches.axes is None:
            searches.refusal = "In a trial, heads would have ruled out too little"
            searches.due_at = _PATIENCE * searches.count
        else:
            searches.refusal = None
            self._go_on(side, searches, sorted(may_have_heads(side)))

    def _go_on(self, side: PackedSide, searches: Searches, shards: list[int]) -> None:
        if not shards:
            searches.due_at = searches.count + SEARCHES_BEFORE_HEADS
            return
        if self._replace(side, searches, shards[0]):
            self._later(searches, lambda: self._go_on(side, searches, shards[1:]))
        else:
            searches.refusal = "The cache has no room for more heads"
            searches.due_at = _PATIENCE * searches.count

    def _replace(self, plain: PackedSide, searches: Searches, index: int) -> bool:
        """Wherever this shard is cached. False if that would evict another."""
        side, segment = headed(plain, searches, frozenset({index})), plain.sharding.origins[index][0]
        layout = side.sharding.layouts[0][index]

        def hold(node_id: str) -> Shard:
            shard = self._backend.hold(pack_shard(layout, side.read(0, index)), node_id, self._check)
            shard.cached = True
            side.release_pages(segment)
            return shard

        for node in self._backend.nodes():
            old, new = plain.key(0, index, node.id), side.key(0, index, node.id)
            if self._cache.is_ready(old):
                self._history.keep(side, [side.ids[segment]], searches)
                pack = functools.partial(hold, node.id)
                if not self._cache.replace(old, new, layout.nbytes, node.cache_bytes, pack):
                    return False
                self._counters.add("headed_shards")
        return True

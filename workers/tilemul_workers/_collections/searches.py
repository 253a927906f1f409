"""Runs searches. Small ones on one collection take turns, and those that waited share the next pass.

They take their snapshot when their turn comes, so a stream of writes does not keep them apart.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tilemul._contract.dtypes import DTYPES
from tilemul._contract.wire.collection_requests import Search
from tilemul_workers._collections import products
from tilemul_workers._collections.collection import StoredCollection
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.products import Found, Query

_SMALL_QUERIES, _SMALL_K = 16, 1024
_MOST_SHARED_QUERIES = 96  # past this, reading the rows is already a small share of a pass
_MOST_BUSY_COLLECTIONS = 64
_QUICK_TEXT_BYTES = 1 << 20

_Waiting = tuple[Query, Future[Found]]


def is_small(search: Search) -> bool:
    """Whether it may be submitted. A larger one would keep the others waiting, and gain little."""
    return len(search.queries) <= _SMALL_QUERIES and search.k <= _SMALL_K


def search(
    collection: StoredCollection, queries: Sequence[Query], check_wanted: Callable[[], None]
) -> list[Found]:
    """Runs searches that can share a pass over one snapshot, on the calling thread."""
    context, settings, snapshot = collection.context, collection.settings, collection.snapshot(trusting=True)
    collection.is_searched = True
    context.reap()  # each write leaves an outdated tail in the cache
    if snapshot.live_rows and len(queries[0].search.queries):
        bests = products.best(context, snapshot, settings.metric, queries, check_wanted)
        found = [products.found(snapshot, x.search, *best) for x, best in zip(queries, bests, strict=True)]
    else:
        like = np.zeros((1, settings.dim), DTYPES[settings.dtype])
        found = [products.nothing(context, settings.metric, like, query.search) for query in queries]
    context.count(searches=len(queries))
    return found


def at_once(collection: StoredCollection, query: Query, max_seconds: float) -> Found | None:
    """The hits of a small search that needs no planning, and no longer than this. It never blocks."""
    snapshot, search = collection.warm_snapshot(trusting=True), query.search
    if snapshot is None:
        return None
    if search.with_metadata and len(search.queries) * search.k * snapshot.label_bytes > _QUICK_TEXT_BYTES:
        return None
    if found := products.replayed(collection.context, snapshot, query, max_seconds):
        collection.context.count(searches=1, passes=1, lone_searches=1)
    return found


def _sharing_key(search: Search) -> Hashable:
    # A much larger k would slow the others' scan.
    return search.queries.dtype, repr(search.threshold), search.k.bit_length() // 3, not len(search.queries)


class Searches:
    """The small searches that wait, and a thread for each collection that has some."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._waiting: dict[StoredCollection, list[_Waiting]] = {}
        self._threads = ThreadPoolExecutor(_MOST_BUSY_COLLECTIONS, "tilemul-search")

    def submit(self, collection: StoredCollection, query: Query) -> Future[Found]:
        """Never blocks."""
        outcome: Future[Found] = Future()
        with self._lock:
            is_served = collection in self._waiting
            self._waiting.setdefault(collection, []).append((query, outcome))
        if not is_served:
            self._threads.submit(self._serve, collection)
        return outcome

    def close(self) -> None:
        self._threads.shutdown()

    def _serve(self, collection: StoredCollection) -> None:
        while groups := self._take(collection):
            for group in groups:
                self._serve_together(collection, group)

    def _take(self, collection: StoredCollection) -> list[list[_Waiting]]:
        groups: defaultdict[Hashable, list[_Waiting]] = defaultdict(list)
        with self._lock:
            waiting, queries = self._waiting[collection], 0
            while waiting and queries < _MOST_SHARED_QUERIES:
                query, outcome = waiting.pop(0)
                if outcome.set_running_or_notify_cancel():
                    groups[_sharing_key(query.search)].append((query, outcome))
                    queries += len(query.search.queries)
            if not groups:
                del self._waiting[collection]
        return list(groups.values())

    def _serve_together(self, collection: StoredCollection, group: list[_Waiting]) -> None:
        try:
            self._context.check_running()
            found = search(collection, [query for query, _ in group], self._context.check_running)
        except Exception as error:
            if len(group) == 1:
                return group[0][1].set_exception(error)
            self._context.scheduler.counters.add("failed_merges")
            for each in group:  # each error finds its own search
                self._serve_together(collection, [each])
            return None
        for (_, outcome), own in zip(group, found, strict=True):
            outcome.set_result(own)
        return None

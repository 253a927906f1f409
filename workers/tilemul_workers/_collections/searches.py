"""One collection's searches. Small ones go through a batcher.

They take their snapshot when their turn comes, so a stream of writes does not keep them apart.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from tilemul._contract.wire.collection_requests import Search
from tilemul_workers._collections.finding import Found, Query, depth_of, find
from tilemul_workers._running.batcher import MOST_ROWS, Batcher, Place

if TYPE_CHECKING:
    from tilemul_workers._collections.collection import StoredCollection

_SMALL_QUERIES, _SMALL_K = 16, 1024


def is_small(search: Search) -> bool:
    """True if a search may be batched. A larger one would keep the others waiting, and gain little."""
    return search.count <= _SMALL_QUERIES and depth_of(search) <= _SMALL_K


def _place_of(query: Query) -> Place:
    search = query.search  # a much larger k would slow the others' scan
    kinds = None if search.queries is None else search.queries.dtype.name, search.texts is None
    key = kinds, repr(search.threshold), depth_of(search).bit_length() // 3
    return Place(key if search.group_by is None and search.count else None, search.count / MOST_ROWS)


class Searches:
    """The way in for every search of a collection."""

    def __init__(self, collection: "StoredCollection") -> None:
        self._collection, counters = collection, collection.context.scheduler.counters
        self.batcher = Batcher[Query, Found](
            lambda query: self._run([query])[0], self._run, _place_of, counters
        )

    def search(self, query: Query, check_wanted: Callable[[], None] | None = None) -> Found:
        """Runs a search, and waits for it. `check_wanted` may raise to stop a large search."""
        return self.batcher.call(query) if is_small(query.search) else self._run([query], check_wanted)[0]

    def submit(self, query: Query) -> Future[Found]:
        """Queues a small search. It never blocks."""
        future: Future[Found] = Future()

        def settle(outcome: Found | Exception) -> None:
            if future.set_running_or_notify_cancel():
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

        self.batcher.submit(query, settle)
        return future

    def _run(self, queries: Sequence[Query], check_wanted: Callable[[], None] | None = None) -> list[Found]:
        collection, context = self._collection, self._collection.context
        context.check_running()
        with collection.reading(trusting=True) as snapshot:
            collection.is_searched = True
            found = find(
                context, snapshot, collection.settings, queries, check_wanted or context.check_running
            )
        context.count(searches=len(queries), passes=1)
        return found

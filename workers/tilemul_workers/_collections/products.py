"""Searches as products: one top-k over all of a snapshot's segments, with a mask for each query."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.collections import Id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import TooLargeError
from tilemul._contract.options import Options, parse_options
from tilemul._contract.wire.collection_requests import Search
from tilemul_workers._collections import gathering
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW, Filter
from tilemul_workers._collections.labels import parsed
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._ops.mask import Mask, stacked
from tilemul_workers._product.product import Product
from tilemul_workers._product.validate import validate
from tilemul_workers._product.validate_selection import with_less_work
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.run import POLL_SECONDS

MAX_HITS = 10_000_000  # queries times k, in one search
_QUICK_FILTER_BYTES, _QUICK_ROWS = 4096, 500_000  # about ten conditions
_MOST_FORMS = 128  # with a replay key, in one snapshot


class Query(NamedTuple):
    """A search, with its filter parsed."""

    search: Search
    where: Filter


class Found(NamedTuple):
    """The hits of a search's queries, end to end."""

    id_texts: list[bytes]  # as JSON, like the metadata
    scores: Array
    metadata: list[bytes] | None
    counts: list[int]

    @property
    def ids(self) -> list[Id]:
        return parsed(self.id_texts)


@functools.lru_cache(maxsize=256, typed=True)
def _options(metric: str, k: int, threshold: float | None) -> Options:
    return parse_options({"transpose_b": True, "metric": metric, "top_k": k, "threshold": threshold})


def _product(
    context: Context, rows: Segments | Operand, metric: str, queries: Array, k: int, threshold: float | None
) -> Product:
    return validate(Operand(queries), rows, _options(metric, k, threshold), context.max_result_bytes)


def _form(queries: Array, k: int, threshold: float | None, *, is_masked: bool) -> Hashable:
    """All that a replay key depends on, within one snapshot."""
    return queries.dtype, len(queries), k, repr(threshold), is_masked


def _run(context: Context, product: Product, check_wanted: Callable[[], None]) -> Any:
    run = context.scheduler.submit(product, deadline_seconds=context.deadline_seconds)
    with run.cancelled_on_error():
        while True:
            try:
                run.future.exception(POLL_SECONDS)
            except concurrent.futures.TimeoutError:
                check_wanted()
            else:
                return run.future.result()


def pack(context: Context, snapshot: Snapshot, metric: str) -> None:
    """Has a snapshot's shards packed, where and how a search will want them: it searches for one row."""
    query = snapshot.parts[0].segment.vectors[:1].copy()
    _run(context, _product(context, snapshot.matrix, metric, query, 10, None), context.check_running)


def _mask(snapshot: Snapshot, query: Query) -> Mask | None:
    allow, lists = snapshot.allowed(query.where), query.search.exclude
    if not lists or not any(lists):
        return None if allow is None else Mask((allow,))
    positions = snapshot.find(list(itertools.chain.from_iterable(lists)))
    rows, columns = np.repeat(np.arange(len(lists)), list(map(len, lists))), snapshot.edges[-1]
    rows, positions = np.divmod(np.unique((rows * columns + positions)[positions >= 0]), columns)
    indptr = rows.searchsorted(np.arange(len(lists) + 1))
    exclude = Csr(np.ones(len(rows), bool), positions.astype(np.int32), indptr, (len(lists), columns))
    return Mask((allow,), exclude=exclude)


def best(
    context: Context,
    snapshot: Snapshot,
    metric: str,
    queries: Sequence[Query],
    check_wanted: Callable[[], None],
) -> list[tuple[Array, Array]]:
    """Each search's scores and positions, padded with -1. They have one type of query, and one threshold."""
    searches, columns = [query.search for query in queries], snapshot.edges[-1]
    heights, masks = [len(search.queries) for search in searches], [_mask(snapshot, x) for x in queries]
    k, threshold = min(max(search.k for search in searches), snapshot.live_rows), searches[0].threshold
    if sum(heights) * k > MAX_HITS:
        raise TooLargeError(
            f"{sum(heights):,} queries with k = {k:,} may give over {MAX_HITS:,} hits; send fewer at a time"
        )

    def multiply(vectors: Array, mask: Mask | None, *, gathers: bool) -> tuple[Array, Array]:
        context.count(passes=1)
        form = _form(vectors, k, threshold, is_masked=mask is not None)
        key = None if gathers else snapshot.replay_keys.get(form)
        result: Any = key and context.scheduler.replay(key, {"a": vectors}, mask)
        if not result:
            product = _product(context, snapshot.matrix, metric, vectors, k, threshold)
            if product.mask is None:  # its own is for a threshold that nothing can pass
                product = dataclasses.replace(product, mask=mask)
                if gathers:
                    product = with_less_work(product)
                elif len(snapshot.replay_keys) < _MOST_FORMS:
                    snapshot.replay_keys[form] = replay_key(product, merge_key(product))
            result = _run(context, product, check_wanted)
        return result["values"], result["indices"]

    gathers = gathering.pays(context, snapshot, k, masks, heights)
    if len(queries) == 1 or gathers:
        return [multiply(x.queries, mask, gathers=gathers) for x, mask in zip(searches, masks, strict=True)]
    together = np.concatenate([search.queries for search in searches])
    scores, positions = multiply(together, stacked(masks, heights, columns), gathers=False)
    spans = itertools.pairwise(itertools.accumulate(heights, initial=0))
    return [(scores[start:stop], positions[start:stop]) for start, stop in spans]


def replayed(context: Context, snapshot: Snapshot, query: Query, max_seconds: float) -> Found | None:
    """A search's hits, if a replay can give them in that time. It never blocks. One thread calls it."""
    search, last = query.search, snapshot.last_replay
    if search.exclude:
        return None
    asked = _form(search.queries, search.k, search.threshold, is_masked=False), query.where
    if (replay := last[1] if last and last[0] == asked else _replay(context, snapshot, query)) is None:
        return None
    last[:] = asked, replay
    result: Any = context.scheduler.replay(replay[0], {"a": search.queries}, replay[1], max_seconds)
    return found(snapshot, search, result["values"], result["indices"]) if result else None


def _replay(context: Context, snapshot: Snapshot, query: Query) -> tuple[Hashable, Mask | None] | None:
    """A search's replay key and mask, if it should be replayed and they are quick to make."""
    search, is_filtered = query.search, query.where != EVERY_ROW
    k, is_masked = min(search.k, snapshot.live_rows), is_filtered or snapshot.live_rows < snapshot.edges[-1]
    key = snapshot.replay_keys.get(_form(search.queries, k, search.threshold, is_masked=is_masked))
    if key is None or (is_filtered and not _is_quick(snapshot, query.where)):
        return None
    mask = _mask(snapshot, query)
    return None if gathering.pays(context, snapshot, k, [mask], [len(search.queries)]) else (key, mask)


def _is_quick(snapshot: Snapshot, where: Filter) -> bool:
    """Whether its mask takes at most a few milliseconds to make."""
    return (
        where.nbytes <= _QUICK_FILTER_BYTES and snapshot.edges[-1] <= _QUICK_ROWS and snapshot.has_columns()
    )


def found(snapshot: Snapshot, search: Search, scores: Array, positions: Array) -> Found:
    if positions.shape[1] > search.k:
        scores, positions = scores[:, : search.k], positions[:, : search.k]
    hits, counts = positions.ravel().tolist(), [positions.shape[1]] * len(positions)
    if -1 in hits:
        is_hit = positions >= 0
        hits, scores, counts = positions[is_hit].tolist(), scores[is_hit], is_hit.sum(axis=1).tolist()
    metadata = snapshot.metadata(hits) if search.with_metadata else None
    return Found(snapshot.id_texts(hits), scores.ravel(), metadata, counts)


def nothing(context: Context, metric: str, like: Array, search: Search) -> Found:
    """No hits, in the type that scores against rows `like` these would have."""
    dtype = _product(context, Operand(like), metric, search.queries[:1], 1, None).dtype
    return Found([], np.empty(0, dtype), [] if search.with_metadata else None, [0] * len(search.queries))

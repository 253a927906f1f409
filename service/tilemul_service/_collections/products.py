"""Searches as products: one top-k over all of a snapshot's segments, with a mask for each query."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.collections import Id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import TooLargeError
from tilemul._contract.options import Options, parse_options
from tilemul._contract.wire.collection_requests import Search
from tilemul_service._collections.context import Context
from tilemul_service._collections.filters import Filter
from tilemul_service._collections.snapshot import Snapshot
from tilemul_workers._product.mask import Mask, stacked
from tilemul_workers._product.product import Product
from tilemul_workers._product.request import Operand, Segments
from tilemul_workers._product.validate import validate
from tilemul_workers._product.validate_selection import gather_cost, scan_cost, with_less_work
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.run import POLL_SECONDS

MAX_HITS = 10_000_000  # queries times k, in one search
_PRODUCT_COST = 100_000  # of planning one, in the unit of `gather_cost`


class Query(NamedTuple):
    """A search, with its filter parsed."""

    search: Search
    where: Filter


class Found(NamedTuple):
    """The hits of a search's queries, end to end."""

    ids: list[Id]
    scores: Array
    metadata: list[bytes] | None
    counts: list[int]


@functools.lru_cache(maxsize=256, typed=True)
def _options(metric: str, k: int, threshold: float | None) -> Options:
    return parse_options({"transpose_b": True, "metric": metric, "top_k": k, "threshold": threshold})


def _product(
    context: Context, rows: Segments | Operand, metric: str, queries: Array, k: int, threshold: float | None
) -> Product:
    return validate(Operand(queries), rows, _options(metric, k, threshold), context.max_result_bytes)


def _run(context: Context, product: Product, check_wanted: Callable[[], None]) -> Any:
    key = replay_key(product, merge_key(product))
    if replayed := context.scheduler.replay(key, product.matrices, product.mask):  # without a hop to a thread
        return replayed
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


def _gathering_pays(masks: Sequence[Mask | None], heights: Sequence[int], columns: int) -> bool:
    """Whether the searches' filters are so narrow that gathering each one's rows beats one shared scan."""
    budget = scan_cost(sum(heights)) * columns
    for mask, height in zip(masks, heights, strict=True):
        allow = mask.allow[0] if mask else None
        budget -= _PRODUCT_COST + gather_cost(height) * (
            columns if allow is None else np.count_nonzero(allow)
        )
        if budget < 0:
            return False
    return True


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
    k = min(max(search.k for search in searches), snapshot.live_rows)
    if sum(heights) * k > MAX_HITS:
        raise TooLargeError(
            f"{sum(heights):,} queries with k = {k:,} may give over {MAX_HITS:,} hits; send fewer at a time"
        )

    def multiply(vectors: Array, mask: Mask | None) -> tuple[Array, Array]:
        product = _product(context, snapshot.matrix, metric, vectors, k, searches[0].threshold)
        if mask is not None and product.mask is None:  # its own is for a threshold that nothing can pass
            product = dataclasses.replace(product, mask=mask)
            product = with_less_work(product) if len(mask.allow) == 1 else product
        context.count(passes=1)
        result = _run(context, product, check_wanted)
        return result["values"], result["indices"]

    if len(queries) == 1 or _gathering_pays(masks, heights, columns):
        return [multiply(search.queries, mask) for search, mask in zip(searches, masks, strict=True)]
    scores, positions = multiply(
        np.concatenate([x.queries for x in searches]), stacked(masks, heights, columns)
    )
    spans = itertools.pairwise(itertools.accumulate(heights, initial=0))
    return [(scores[start:stop], positions[start:stop]) for start, stop in spans]


def found(snapshot: Snapshot, search: Search, scores: Array, positions: Array) -> Found:
    is_hit = positions[:, : search.k] >= 0
    hits = positions[:, : search.k][is_hit].tolist()
    return Found(
        snapshot.ids(hits),
        scores[:, : search.k][is_hit],
        snapshot.metadata(hits) if search.with_metadata else None,
        is_hit.sum(axis=1).tolist(),
    )


def nothing(context: Context, metric: str, like: Array, search: Search) -> Found:
    """No hits, in the type that scores against rows `like` these would have."""
    dtype = _product(context, Operand(like), metric, search.queries[:1], 1, None).dtype
    return Found([], np.empty(0, dtype), [] if search.with_metadata else None, [0] * len(search.queries))

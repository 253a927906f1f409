"""Searches as products: a top-k over a snapshot's rows, with a mask for each query."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import TooLargeError
from tilemul._contract.wire.collection_requests import Search
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import Filter
from tilemul_workers._collections.labels import parsed
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.operand import Operand
from tilemul_workers._ops.mask import Mask, stacked
from tilemul_workers._ops.top_k import BLANK, TopK
from tilemul_workers._product.validate import checked_values, validate

MAX_HITS = 10_000_000  # queries times k, in one search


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


def find(
    context: Context,
    snapshot: Snapshot,
    settings: CollectionSettings,
    queries: Sequence[Query],
    check_wanted: Callable[[], None],
) -> list[Found]:
    """Runs searches in one pass. They have one type of query, and one threshold."""
    searches = [query.search for query in queries]
    heights, k = [len(search.queries) for search in searches], max(search.k for search in searches)
    if (count := sum(heights)) * (hits := min(k, snapshot.live_rows)) > MAX_HITS:
        raise TooLargeError(
            f"{count:,} queries with k = {hits:,} may give over {MAX_HITS:,} hits; send fewer at a time"
        )
    if not (snapshot.live_rows and count):
        return [_nothing(settings, search) for search in searches]
    masks, vectors = [_mask(snapshot, query) for query in queries], searches[0].queries
    if len(queries) > 1:
        masks = [stacked(masks, heights, snapshot.edges[-1])]
        vectors = np.concatenate([search.queries for search in searches])
    options = {"metric": settings.metric, "top_k": k, "threshold": searches[0].threshold}
    scores, positions = best(context, snapshot, vectors, options, masks[0], check_wanted)
    spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(heights, initial=0)))
    return [_found(snapshot, x, scores[own], positions[own]) for x, own in zip(searches, spans, strict=True)]


def best(
    context: Context,
    snapshot: Snapshot,
    vectors: Array,
    options: dict[str, Any],
    mask: Mask | None,
    check_wanted: Callable[[], None],
) -> tuple[Array, Array]:
    """Each vector's best scores and their positions, padded with -1.

    The settled rows and the growing tail are two products. So a write leaves the first prepared, and the
    second reads its rows where they lie.
    """
    queries, options, parts = Operand(vectors), options | {"transpose_b": True}, []
    signature = checked_values(queries, snapshot.parts[0].segment.operand, options).signature
    options["out_dtype"] = signature.score_dtype  # they are rounded once they are joined
    for first, rows, policy in snapshot.operands:
        product = validate(queries, rows, options | {"cache_b": policy}, context.max_result_bytes)
        if mask is not None and product.mask is None:  # its own is for a threshold that nothing can pass
            own = mask.part(slice(0, len(vectors)), slice(first, first + product.b.lines))
            product = product.with_sides(product.a, product.b, product.shape, product.epilogue, own)
        result: Any = context.scheduler.multiply(
            product, None, lambda _: check_wanted(), context.deadline_seconds
        )
        result["indices"][result["indices"] < 0] = BLANK
        parts.append((first, result))
    kind = TopK(options["top_k"], signature.largest)
    joined = kind.side_by_side(parts) if len(parts) > 1 else parts[0][1]
    final = kind.whole(joined, joined["values"].shape, signature.dtype)
    return final["values"], final["indices"]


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


def _found(snapshot: Snapshot, search: Search, scores: Array, positions: Array) -> Found:
    if positions.shape[1] > search.k:
        scores, positions = scores[:, : search.k], positions[:, : search.k]
    hits, counts = positions.ravel().tolist(), [positions.shape[1]] * len(positions)
    if -1 in hits:
        is_hit = positions >= 0
        hits, scores, counts = positions[is_hit].tolist(), scores[is_hit], is_hit.sum(axis=1).tolist()
    metadata = snapshot.metadata(hits) if search.with_metadata else None
    return Found(snapshot.id_texts(hits), scores.ravel(), metadata, counts)


def _nothing(settings: CollectionSettings, search: Search) -> Found:
    """No hits, in the type that the scores would have had."""
    rows = Operand(np.empty(0, DTYPES[settings.dtype]))
    dtype = checked_values(Operand(search.queries), rows, {"metric": settings.metric}).signature.dtype
    return Found([], np.empty(0, dtype), [] if search.with_metadata else None, [0] * len(search.queries))

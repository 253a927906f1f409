"""A search, from its queries to its hits: ranked by vector, by keywords or both, then grouped and paged."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul._contract.errors import TooLargeError
from tilemul._contract.wire.collection_requests import Search
from tilemul_workers._collections import fusion, keywords, products
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import Filter
from tilemul_workers._collections.groups import Grouping, Groups
from tilemul_workers._collections.labels import parsed
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.operand import Operand
from tilemul_workers._ops.mask import Mask, stacked
from tilemul_workers._product.validate import checked_values

MAX_HITS = 10_000_000  # queries times the rows that are ranked for each, in one search
_ROWS_A_GROUP = 3  # at least, in a first ranking
_DEEPEST = 2**62

_Ranked = tuple[Array, Array]  # scores and positions, with a row for each query, padded with -1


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
    vectors: Array | None = None

    @property
    def ids(self) -> list[Id]:
        return parsed(self.id_texts)


def depth_of(search: Search) -> int:
    """How many rows each of its lists ranks at first."""
    depth = (search.offset + search.k) * search.group_size
    if search.is_hybrid:
        depth = max(depth, fusion.LEAST_DEPTH)
    elif search.group_by is not None:
        depth = max(depth, (search.offset + search.k) * _ROWS_A_GROUP)
    return min(depth, _DEEPEST)


class _Ranker(NamedTuple):
    """Ranks a snapshot's rows for some queries. They have vectors, texts or both, and one threshold."""

    context: Context
    snapshot: Snapshot
    settings: CollectionSettings
    check_wanted: Callable[[], None]
    vectors: Array | None
    texts: Sequence[str] | None
    threshold: float | None

    def lists(self, depth: int, mask: Mask | None) -> list[_Ranked]:
        """The best rows by vector, and those by keywords. The threshold applies to the first list."""
        context, snapshot, settings, check_wanted, vectors, texts, threshold = self
        lists = []
        if vectors is not None:
            options = {"metric": settings.metric, "top_k": depth, "threshold": threshold}
            lists.append(products.best(context, snapshot, vectors, options, mask, check_wanted))
        if texts is not None:
            pool, least = context.scheduler.engine.pool, None if lists else threshold
            lists.append(keywords.best(pool, snapshot, settings, texts, depth, least, mask, check_wanted))
        return lists

    def rank_one(self, row: int, depth: int, mask: Mask) -> _Ranked:
        own = slice(row, row + 1)
        vectors = None if self.vectors is None else self.vectors[own]
        alone = self._replace(vectors=vectors, texts=self.texts and self.texts[own])
        scores, positions = _as_one(alone.lists(depth, mask), slice(None), depth)
        return scores[0], positions[0]


def _as_one(lists: Sequence[_Ranked], rows: slice, depth: int) -> _Ranked:
    """Some queries' ranking: their only list, or their two lists to that depth, fused."""
    if len(lists) == 1:
        return lists[0][0][rows], lists[0][1][rows]
    return fusion.fused(*(positions[rows, :depth] for _, positions in lists))


def find(
    context: Context,
    snapshot: Snapshot,
    settings: CollectionSettings,
    queries: Sequence[Query],
    check_wanted: Callable[[], None],
) -> list[Found]:
    """Runs searches in one pass. They share their kinds of query and threshold. One that groups is alone."""
    searches = [query.search for query in queries]
    first, heights, depth = searches[0], [x.count for x in searches], max(map(depth_of, searches))
    if (count := sum(heights)) * (hits := min(depth, snapshot.live_rows)) > MAX_HITS:
        raise TooLargeError(
            f"{count:,} queries that rank {hits:,} rows each may give over {MAX_HITS:,} hits; "
            "send fewer at a time"
        )
    if not (snapshot.live_rows and count):
        nothing = np.empty(0, _score_dtype(settings, first))
        return [_found(snapshot, settings, x, nothing, [], [0] * x.count) for x in searches]
    masks, vectors, texts = [_mask(snapshot, query) for query in queries], first.queries, first.texts
    if len(queries) > 1:
        masks = [stacked(masks, heights, snapshot.edges[-1])]
        vectors = None if vectors is None else np.concatenate([x.queries for x in searches])
        texts = texts and [text for x in searches for text in x.texts or ()]
    ranker = _Ranker(context, snapshot, settings, check_wanted, vectors, texts, first.threshold)
    if first.group_by is not None:
        return [_grouped(ranker, first, Grouping.of(snapshot, first.group_by), masks[0])]
    lists, found, stop = ranker.lists(depth, masks[0]), [], 0
    for search in searches:
        ranked = _as_one(lists, slice(stop, stop := stop + search.count), depth_of(search))
        found.append(_paged(snapshot, settings, search, *ranked))
    return found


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


def _paged(
    snapshot: Snapshot, settings: CollectionSettings, search: Search, scores: Array, positions: Array
) -> Found:
    if search.offset or positions.shape[1] > search.k:
        page = slice(search.offset, search.offset + search.k)
        scores, positions = scores[:, page], positions[:, page]
    hits, counts = positions.ravel().tolist(), [positions.shape[1]] * len(positions)
    if -1 in hits:
        is_hit = positions >= 0
        hits, scores, counts = positions[is_hit].tolist(), scores[is_hit], is_hit.sum(axis=1).tolist()
    return _found(snapshot, settings, search, scores.ravel(), hits, counts)


def _grouped(ranker: _Ranker, search: Search, grouping: Grouping, mask: Mask | None) -> Found:
    mask, depth, columns = grouping.within(mask), depth_of(search), slice(0, len(grouping.codes))
    scores, positions = _as_one(ranker.lists(depth, mask), slice(None), depth)
    fill, found = Groups.fill_fused if search.is_hybrid else Groups.fill, []
    for row in range(search.count):
        groups = Groups(grouping, search.offset, search.k, search.group_size)
        own = mask.part(slice(row, row + 1), columns) if mask else Mask()
        fill(groups, (scores[row], positions[row]), depth, own, functools.partial(ranker.rank_one, row))
        found.append(groups.hits())
    values = np.array([score for hits in found for score, _ in hits], scores.dtype)
    rows = [position for hits in found for _, position in hits]
    return _found(ranker.snapshot, ranker.settings, search, values, rows, list(map(len, found)))


def _found(
    snapshot: Snapshot,
    settings: CollectionSettings,
    search: Search,
    scores: Array,
    positions: list[int],
    counts: list[int],
) -> Found:
    metadata = snapshot.metadata(positions) if search.with_metadata else None
    vectors = snapshot.vectors(np.array(positions, np.int64), settings) if search.with_vectors else None
    return Found(snapshot.id_texts(positions), scores, metadata, counts, vectors)


def _score_dtype(settings: CollectionSettings, search: Search) -> DType:
    if search.queries is None or search.is_hybrid:
        return DTYPES["float64" if search.is_hybrid else "float32"]
    rows = Operand(np.empty(0, DTYPES[settings.dtype]))
    return checked_values(Operand(search.queries), rows, {"metric": settings.metric}).signature.dtype

"""Has a plan read what the cache holds: shards with prefixes, or a search's originals for a full product."""

import dataclasses
from collections.abc import Callable, Sequence

from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._cache.sharding import dense_sharding, with_prefixes
from tilemul_workers._engine.kernel_table import CPU
from tilemul_workers._planning.axes import DEPTHS
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._planning.search_stats import SearchHistory, SearchStats

SCAN_FORMS = ("scan", "centred")

_LEAST_SHARED_BYTES = 4 << 20
_LEAST_PREFIXED_ELEMENTS = 1 << 22  # a smaller matrix is scanned in less time than its request takes


def is_shared(side: PackedSide) -> bool:
    """Whether one form is to serve its searches and its full products.

    A small matrix keeps both: it fits a processor's caches, where packing it on the way would show.
    """
    return bool(side.side.matrix.nbytes >= _LEAST_SHARED_BYTES)


def may_have_prefixes(side: PackedSide) -> frozenset[int]:
    """The shards for which prefixes may pay: each must hold the axes too."""
    layouts = side.sharding.layouts[0]
    depth = layouts[0].depth
    if depth not in DEPTHS or side.sharding.edges[-1] * depth < _LEAST_PREFIXED_ELEMENTS:
        return frozenset()
    return frozenset(index for index, layout in enumerate(layouts) if layout.lines >= 2 * depth)


def prefixed(side: PackedSide, searches: SearchStats, shards: frozenset[int]) -> PackedSide:
    """The side with prefixes in these shards, and in no others."""
    if searches.axes is None:
        return side
    sharding = with_prefixes(side.sharding, len(searches.axes.rows), shards)
    return dataclasses.replace(side, sharding=sharding, axes=searches.axes)


def _with_ready_prefixes(
    side: PackedSide, searches: SearchStats, is_ready: Callable[[PackedSide, int], bool]
) -> PackedSide:
    wanted, ready = may_have_prefixes(side), frozenset[int]()
    if searches.axes is not None:
        whole = prefixed(side, searches, wanted)
        ready = frozenset(index for index in wanted if is_ready(whole, index))
        side = whole if ready == wanted else prefixed(side, searches, ready)
    searches.lacks_prefixes = ready != wanted
    return side


def as_cached(
    plan: ExecutionPlan,
    nodes: Sequence[Node],
    is_cached: Callable[[ShardKey], bool],
    history: SearchHistory,
    shard_bytes: int,
) -> ExecutionPlan:
    """A plan without tiles, changed to read what the cache holds of its wide side."""
    side, wide = plan.wide, plan.wide.side
    if not side.cached or plan.kernel.target.device is not CPU or plan.groups > 1 or plan.product.items > 1:
        return plan

    def is_ready(side: PackedSide, index: int) -> bool:
        return any(is_cached(side.key(0, index, node.id)) for node in nodes)

    if side.form in SCAN_FORMS:
        own = history.of(side)
        return dataclasses.replace(plan, wide=_with_ready_prefixes(side, own, is_ready), searches=own)
    if side.form != "panels" or wide.policy == "always" or not is_shared(side):
        return plan
    dtype, lines = side.conversion.dtype, tuple(segment.lines for segment in wide.segments)
    for searches in filter(None, (history.find(side, form) for form in SCAN_FORMS)):
        scanned = dataclasses.replace(
            side,
            form=searches.form,
            sharding=dense_sharding(searches.form, dtype, lines, wide.depth, wide.depth, shard_bytes),
            centre=wide.centre() if searches.form == "centred" else None,
            reason="it is searched too, and one form serves both",
        )
        scanned = _with_ready_prefixes(scanned, searches, is_ready)
        ready = [size for (_, index), size in scanned.sharding.sizes.items() if is_ready(scanned, index)]
        if 2 * sum(ready) > scanned.sharding.nbytes:
            return dataclasses.replace(plan, wide=scanned)
    return plan

"""Plans a product: a pure function of its shapes and options, the nodes, and what the cache holds."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from tilemul._contract.errors import InvalidRequestError, TooLargeError, UnavailableError
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._cache.sharding import in_one_piece
from tilemul_workers._engine.blocks import is_deep
from tilemul_workers._engine.dispatch import NO_GPU, runs_alike
from tilemul_workers._engine.forms import FORMS
from tilemul_workers._operands.dense import DenseSide
from tilemul_workers._operands.quantized import QuantizedSide
from tilemul_workers._planning.cached_forms import as_cached
from tilemul_workers._planning.cost import NETWORK_BYTES_PER_SECOND, PACK_BYTES_PER_SECOND, Cost, cost_of
from tilemul_workers._planning.gpu_choice import gpu_refusal, why_slower, with_kernel
from tilemul_workers._planning.kernel_choice import choose_kernel
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.placement import Homes, find_homes, tile_nodes
from tilemul_workers._planning.plan import ExecutionPlan, TileBounds
from tilemul_workers._planning.search_stats import SearchHistory
from tilemul_workers._planning.tiling import MAX_TILE_SECONDS, Limits, cut
from tilemul_workers._product.product import Product

INLINE_SECONDS = MAX_TILE_SECONDS
"""A product expected to end sooner may run in the scheduler's process. It is no longer than a tile, and the
same cores would run it as workers, after a hop that adds a tenth or more."""

SMALL_SECONDS = 0.03
"""A product expected to end sooner is small: it is kept prepared, and others may wait behind it."""

TILES_PER_WORKER = 3
"""A product keeps this many tiles submitted for each worker: two in flight, and one ready to follow."""

_SHARD_BYTES = 32 << 20
_GPU_SHARD_BYTES = 512 << 20  # a GPU reads a smaller one in less time than it takes to plan for it
_IN_PROCESS_BYTES = 64 << 20
# An unpacked side is packed again for each block of rows, which shows only past both of these.
_UNPACKED_ROWS, _UNPACKED_BYTES = 128, 256 << 10
_BYTES_A_FOUND_SCORE = 64  # one that passes a threshold, while it is put in order
_BYTES_A_SORTED_SCORE = 24  # with its rank and its index
_HEAVY_SECONDS = 0.25
_MAX_CORE_SECONDS = 200_000  # a million tiles, whose plan alone would fill memory


class CacheView(Protocol):
    """What planning may ask of the cache."""

    def is_ready(self, key: ShardKey) -> bool: ...

    def has_room(self, claims: Mapping[ShardKey, int], budgets: Mapping[str, int]) -> bool: ...


def make_plan(
    product: Product,
    nodes: Sequence[Node],
    cache: CacheView,
    history: SearchHistory,
    *,
    inline_seconds: float = SMALL_SECONDS,
    gpu_failure: str | None = None,
) -> ExecutionPlan:
    """The best plan, for the CPUs or for the GPUs. It is inline if it should take under `inline_seconds`.

    After a `gpu_failure` the CPUs serve, even if a GPU was asked for.
    """
    hosts, gpus = [node for node in nodes if not node.card], [node for node in nodes if node.card]
    if not hosts:
        raise UnavailableError("no worker is running; try again shortly", retry_after=1)
    inline_seconds *= product.options.placement != "workers"
    is_forced = product.options.kernel == "cuda"
    if not (gpus or is_forced):
        return _fitting_plan(product, hosts, cache, history, inline_seconds)
    refusal = gpu_refusal(product) or gpu_failure or (None if gpus else NO_GPU)
    if is_forced and refusal not in (None, gpu_failure):
        raise InvalidRequestError(f"kernel='cuda' cannot serve: {refusal}")
    if refusal is None:
        try:
            plan = _fitting_plan(with_kernel(product, "cuda"), gpus, cache, history, inline_seconds)
            if is_forced or not (refusal := why_slower(product, plan, hosts)):
                return plan
        except (InvalidRequestError, TooLargeError) as error:
            if is_forced:
                raise
            refusal = str(error).removeprefix("kernel='cuda' cannot serve: ")
    plan = _fitting_plan(
        with_kernel(product, None) if is_forced else product, hosts, cache, history, inline_seconds
    )
    return dataclasses.replace(plan, gpu_refusal=refusal)


def _fitting_plan(
    product: Product,
    nodes: Sequence[Node],
    cache: CacheView,
    history: SearchHistory,
    inline_seconds: float,
) -> ExecutionPlan:
    """The best plan on one kind of device whose cached shards fit the cache."""
    budgets = {node.id: node.cache_bytes for node in nodes}
    for choice in _choices(product, nodes, cache, history):
        able = [node for node in nodes if runs_alike(choice.kernel, choice.needs.family, node.features)]
        cached = [side for side in (choice.narrow, choice.wide) if side.cached]
        if len(able) == 1:  # the claims do not depend on the tiles
            shards = [(side, *shard) for side in cached for shard in side.sharding.sizes.items()]
            claims = {side.key(*where, able[0].id): nbytes for side, where, nbytes in shards}
            if cache.has_room(claims, budgets):
                return _placed(choice, product, able, cache, inline_seconds, claims)
        elif sum(side.sharding.nbytes for side in cached) <= sum(budgets.values()):
            plan = _placed(choice, product, able, cache, inline_seconds, None)
            if cache.has_room(plan.claims, budgets):
                return plan
    raise AssertionError("a plan that caches nothing always fits")


def _choices(
    product: Product, nodes: Sequence[Node], cache: CacheView, history: SearchHistory
) -> Iterator[ExecutionPlan]:
    """Plans without tiles. Each gives up more of the cache: a costly form, one side, the other, both."""
    family = product.options.kernel
    features = next((node.features for node in nodes if family in node.features), nodes[0].features)
    eighth = max(min(node.flight_bytes for node in nodes) // 8, 1)
    shard_bytes = min(_GPU_SHARD_BYTES if nodes[0].card else _SHARD_BYTES, 1 << eighth.bit_length() - 1)
    plan = choose_kernel(product, features, shard_bytes, may_scan=True)
    yield (first := as_cached(plan, nodes, cache.is_ready, history, shard_bytes))
    plan = dataclasses.replace(plan, streams=True)
    if first.wide.form != plan.wide.form:
        yield plan
    if None in (plan.needs.scan_refusal, plan.needs.bands_refusal):
        plan = choose_kernel(product, features, shard_bytes, may_scan=False)
        yield (plan := dataclasses.replace(plan, streams=True))
    narrow, wide = (
        dataclasses.replace(side, cached=False, reason="the cache has no room for it, so it streams")
        if side.cached
        else side
        for side in (plan.narrow, plan.wide)
    )
    yield dataclasses.replace(plan, narrow=narrow)
    yield dataclasses.replace(plan, wide=wide)
    yield dataclasses.replace(plan, narrow=narrow, wide=wide)


def _is_deep(plan: ExecutionPlan) -> bool:
    """Whether threads should share its depth, reading both sides where they lie."""
    narrow, wide = plan.narrow.side, plan.wide.side
    is_plain = not (
        plan.wide.cached or _is_copied(plan.narrow) or _is_copied(plan.wide) or plan.product.batch
    )
    is_float = plan.needs.sums != "integer" and len(wide.segments) == 1
    return is_plain and is_float and is_deep(plan.kernel, narrow.lines, wide.lines, wide.depth)


def _is_copied(side: PackedSide) -> bool:
    """Whether reading a side for its kernel makes a copy."""
    own, dtype, moved = side.side, side.conversion.dtype, side.conversion.moved
    is_changed = own.matrix.dtype != dtype or moved or side.subtracted is not None
    return bool(is_changed or own.picked is not None or isinstance(own, QuantizedSide))


def _turned_bytes(plan: ExecutionPlan) -> int:
    """The copy that a kernel makes of a group of column-major rows, where it cannot turn them as it goes."""
    side, scheme = plan.narrow.side, plan.kernel.scheme
    if not isinstance(side, DenseSide) or side.dense.strides[-1] == side.dense.itemsize or plan.narrow.cached:
        return 0
    return 0 if scheme.transposes_rows(side.matrix.dtype) else plan.narrow.sharding.nbytes // plan.groups


def _in_place(plan: ExecutionPlan) -> ExecutionPlan:
    """The plan as it runs in this process, where a dense side that is not cached is read where it lies."""
    deep = _is_deep(plan)
    if plan.groups > 1 and not deep:
        return plan

    def whole(side: PackedSide) -> PackedSide:
        packs_once = plan.narrow.side.lines > _UNPACKED_ROWS and side.sharding.nbytes > _UNPACKED_BYTES
        form = "unpacked" if side.form == "panels" and (deep or not packs_once) else side.form
        if side.cached or not FORMS[form].optional or len(side.segments) > 1:
            return side
        sharding = in_one_piece(
            form, side.conversion.dtype, side.side.lines, side.side.depth, side.sharding.groups[0].stop
        )
        return dataclasses.replace(side, form=form, sharding=sharding)

    return dataclasses.replace(plan, narrow=whole(plan.narrow), wide=whole(plan.wide))


def _cold_bytes(side: PackedSide, node: Node, cache: CacheView) -> int:
    """How much of a side would have to be packed, or copied, for this node."""
    if not side.cached:
        return side.sharding.nbytes if _is_copied(side) or not FORMS[side.form].optional else 0
    sizes = side.sharding.sizes.items()
    return sum(size for where, size in sizes if not cache.is_ready(side.key(*where, node.id)))


def _runs_inline(
    plan: ExecutionPlan, seconds: float, nodes: Sequence[Node], cache: CacheView, most_seconds: float
) -> bool:
    product, first, sides = plan.product, nodes[0], (plan.narrow, plan.wide)
    if not first.is_local or seconds >= most_seconds:
        return False
    # In this process nothing interrupts it, and a large result's fresh pages may take any time.
    kind = product.output_kind
    sorted_scores = product.items * product.a.lines * kind.held(product.b.lines) * kind.selects
    sorted_scores = sorted_scores if plan.row_work is None else plan.row_work.held[-1]
    sorted_bytes = sorted_scores * _BYTES_A_SORTED_SCORE
    if max(product.result_bytes, sorted_bytes) > _IN_PROCESS_BYTES:
        return False
    cold_bytes = {side: _cold_bytes(side, first, cache) for side in sides}
    pack_seconds = sum(cold_bytes.values()) / PACK_BYTES_PER_SECOND
    # With other nodes about, a large operand is given its homes on the way to the workers.
    cached_bytes = sum(side.sharding.nbytes for side in sides if side.cached)
    if len(nodes) > 1 and (pack_seconds >= SMALL_SECONDS or cached_bytes > first.cache_bytes):
        return False
    # Only time bounds this process's memory: a device's temporaries, and shards that are packed but not kept.
    loose_bytes = sum(nbytes for side, nbytes in cold_bytes.items() if not side.cached)
    if first.engine is not None and not first.card and loose_bytes + sorted_bytes > first.flight_bytes // 2:
        return False  # the library's `memory_bytes`
    if not plan.kernel.target.device.works_in_blocks or loose_bytes > _IN_PROCESS_BYTES:
        most_seconds = min(most_seconds, SMALL_SECONDS)
    return seconds + pack_seconds < most_seconds


def _claims(plan: ExecutionPlan, tiles: Sequence[TileBounds], node_ids: Sequence[str]) -> dict[ShardKey, int]:
    """The cached shards that these tiles read, each on its tile's node."""
    claims: dict[ShardKey, int] = {}
    for side in (plan.narrow, plan.wide):
        if side.cached:
            needed = {
                (tile.group, index, node_id): None
                for tile, node_id in zip(tiles, node_ids, strict=True)
                for index in (tile.wide if side is plan.wide else [tile.narrow])
            }
            claims |= {side.key(*where): side.sharding.sizes[where[:2]] for where in needed}
    return claims


def _limits(
    plan: ExecutionPlan, cost: Cost, used: Sequence[Node], nodes: Sequence[Node], homes: Homes
) -> Limits:
    """What bounds the tiles of a plan that runs on the workers of the `used` nodes."""
    flight_bytes, workers = min(node.flight_bytes for node in nodes), sum(node.workers for node in used)
    score_bytes = (
        max(plan.epilogue.out_dtype.itemsize, 8 * (plan.groups > 1)) + 8 * plan.product.output_kind.selects
    )
    result_bytes = min(
        cost.kernel.target.device.tile_result_bytes, flight_bytes // 4 // (TILES_PER_WORKER * workers)
    )
    return Limits(
        workers=0 if plan.product.items > 1 else workers,
        threads=nodes[0].threads,
        # With other nodes about, a tile may have to move, and then its shards must stream.
        region_bytes=math.inf if plan.wide.cached and len(nodes) == 1 else flight_bytes // 5,
        wide_breaks=frozenset(
            index for (group, index), node in homes.items() if homes.get((group, index - 1)) != node
        ),
        tile_scores=result_bytes // score_bytes,
        selects=plan.product.output_kind.selects
        and plan.groups == 1
        and cost.kernel.target.device.works_in_blocks,
        traversal=plan.product.options.traversal,
    )


def _placed(
    plan: ExecutionPlan,
    product: Product,
    nodes: Sequence[Node],
    cache: CacheView,
    inline_seconds: float,
    claims: dict[ShardKey, int] | None,
) -> ExecutionPlan:
    """The plan with its tiles, and the node of each. `nodes` all can run its kernel."""
    first, cost = nodes[0], cost_of(plan, product.terms)
    groups = max(1.0, product.terms / max(cost.terms, 1))
    core_seconds = cost.core_seconds(plan.narrow.side.lines, plan.wide.side.lines) * groups
    if core_seconds > _MAX_CORE_SECONDS:
        raise TooLargeError(
            f"the product would take about {core_seconds / 3600:,.0f} core hours; use fewer rows"
        )
    seconds, result_bytes = core_seconds / first.cores, product.result_bytes
    shares_memory, in_place = first.engine is not None and not first.card, _in_place(plan)
    has_room = not shares_memory or _turned_bytes(plan) <= first.flight_bytes // 2
    inline = has_room and _runs_inline(in_place, seconds, nodes, cache, inline_seconds)
    if inline or (has_room and shares_memory and _is_deep(plan)):
        plan = in_place
    narrow, wide = plan.narrow.sharding, plan.wide.sharding
    by_wide = wide.nbytes >= narrow.nbytes
    larger = plan.wide if by_wide else plan.narrow
    heavy = seconds > _HEAVY_SECONDS + larger.sharding.nbytes / NETWORK_BYTES_PER_SECOND
    homes = find_homes(larger, nodes, cache.is_ready, heavy=heavy) if len(nodes) > 1 and not inline else {}
    used = [node for node in nodes if heavy or node.id in homes.values()] or [first]
    limits = Limits(traversal=plan.product.options.traversal)
    if not inline:
        limits = _limits(plan, cost, used, nodes, homes if by_wide else {})
    tiles, traversal = cut(narrow, wide, cost, limits)
    if plan.product.mask is not None and plan.product.mask.start is not None:
        extents = zip(tiles, map(plan.extent, tiles), strict=True)
        tiles = tuple(
            tile
            for tile, (top, bottom, _, right) in extents
            if not plan.product.mask.rules_out(top, bottom, right)
        )
    if plan.reading.is_triangular(plan.product):
        tiles = tuple(tile for tile in tiles if tile.columns.stop > tile.rows.start)
    node_ids = tile_nodes(tiles, homes, nodes, by_wide=by_wide, heavy=heavy)

    flight_bytes = min(node.flight_bytes for node in nodes)
    streamed = [side.sharding for side in (plan.narrow, plan.wide) if not side.cached or len(nodes) > 1]
    if plan.wide.form == "unpacked" and shares_memory and plan.product.items == 1:
        streamed = []
    least_bytes = sum(max(sharding.sizes.values(), default=0) for sharding in streamed)
    if least_bytes > flight_bytes * 3 // 4 and not inline:
        room, setting = (
            ("memory", "memory_bytes") if shares_memory else ("the object store", "--object-store-bytes")
        )
        raise TooLargeError(
            f"one tile needs {least_bytes:,} bytes of operands at once, and {room} has room for "
            f"{flight_bytes * 3 // 4:,}; raise {setting}"
        )
    stream_bytes = max(least_bytes, min(sum(sharding.nbytes for sharding in streamed), flight_bytes // 2))
    most_results = (
        TILES_PER_WORKER * sum(node.workers for node in used) * cost.kernel.target.device.tile_result_bytes
    )
    all_results = math.inf if product.output_kind.sparse else result_bytes * groups
    inline_entries = flight_bytes // _BYTES_A_FOUND_SCORE if shares_memory else plan.tile_entries
    return dataclasses.replace(
        plan,
        inline=inline,
        seconds=seconds,
        tiles=tiles,
        tile_nodes=node_ids,
        traversal=traversal,
        nodes=nodes,
        claims=_claims(plan, tiles, node_ids) if claims is None else claims,
        stream_bytes=stream_bytes,
        tile_entries=limits.tile_scores or min(inline_entries, plan.tile_entries),
        flight_bytes=stream_bytes + int(min(all_results, flight_bytes // 4, most_results)),
    )

"""A plan as the user sees it."""

from collections.abc import Collection

from tilemul._contract import reports
from tilemul._contract.dtypes import quantized_text
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._engine.dispatch import NO_GPU, rejections
from tilemul_workers._operands.source import SourceSide
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._planning.stream_plan import StreamPlan
from tilemul_workers._product.product import Product

_LISTED_TILES = 1024


def _side(side: PackedSide, ready: Collection[ShardKey]) -> reports.SidePlan:
    anywhere = {key._replace(node_id="") for key in ready}
    prefix = max(layout.prefix for layouts in side.sharding.layouts for layout in layouts) if side.axes else 0
    grouping = side.side.grouping if side.conversion.keeps_groups else None
    layout = (
        quantized_text(grouping.bits, grouping.size) if grouping else f"{side.conversion.dtype} {side.form}"
    )
    return reports.SidePlan(
        id=side.ids[0] if len(side.ids) == 1 else None,
        layout=layout + f" with PCA prefixes of {prefix}" * bool(prefix),
        cached=side.cached,
        reason=side.reason,
        shards=len(side.sharding.sizes),
        shards_ready=sum(side.key(*where, "") in anywhere for where in side.sharding.sizes),
        packed_bytes=side.sharding.nbytes,
    )


def report(
    product: Product, plan: ExecutionPlan, steps: int, ready: Collection[ShardKey]
) -> reports.PlanRecord:
    """For a stack in several steps, `plan` is that of the first. `ready` are its shards in the cache."""
    sides = {side.side.name: _side(side, ready) for side in (plan.narrow, plan.wide)}
    features = frozenset[str]().union(*(node.features for node in plan.nodes))
    rejected = rejections(plan.kernel, plan.needs, features)
    if plan.gpu_refusal:
        rejected = {name: plan.gpu_refusal if why == NO_GPU else why for name, why in rejected.items()}
        rejected["cuda"] = plan.gpu_refusal
    elif plan.nodes[0].card and product.options.kernel is None:
        forced = "kernel='cuda' was asked for"
        rejected = {
            name: "a GPU should be faster" if why == forced else why for name, why in rejected.items()
        }
    return reports.PlanRecord(
        shape=next(iter(product.outputs.values())).shape,
        dtype=product.signature.dtype.name,
        kernel=plan.kernel.name,
        rejected=rejected,
        placement="service" if plan.inline else "workers",
        tiles=len(plan.tiles) * steps,
        traversal=plan.traversal,
        depth_splits=plan.groups,
        tile_extents=[plan.extent(tile) for tile in plan.tiles if tile.group == 0][:_LISTED_TILES],
        memory_bytes=sum(plan.claims.values()) + plan.flight_bytes + product.result_bytes,
        a=sides["a"],
        b=sides["b"],
        scan=plan.searches.describe() if plan.searches else None,
    )


def stream_report(product: Product, plan: StreamPlan, step: reports.PlanRecord) -> reports.PlanRecord:
    """The report of a streamed product, from that of its first step."""
    tiles = [bounds for bounds in plan.steps if bounds.depth.start == 0]
    sides = {
        side.name: getattr(step, side.name).model_copy(
            update={"reason": f"it is read {min(edge, side.lines):,} lines at a time"}
        )
        for side, edge in zip((product.a, product.b), plan.edges, strict=True)
        if isinstance(side, SourceSide)
    }
    changes = {
        "shape": next(iter(product.outputs.values())).shape,
        "dtype": product.signature.dtype.name,
        "placement": "workers",
        "tiles": len(plan.steps),
        "traversal": "linear",
        "depth_splits": len(plan.depths),
        "tile_extents": [tile.extent for tile in tiles[:_LISTED_TILES]],
        "memory_bytes": plan.memory_bytes + product.result_bytes * (not plan.is_written),
        "read_bytes": sum(sum(plan.read_bytes(piece)) for piece in plan.pieces(plan.steps)),
        "written_bytes": sum(map(plan.written_bytes, tiles)),
    }
    return step.model_copy(update=changes | sides)

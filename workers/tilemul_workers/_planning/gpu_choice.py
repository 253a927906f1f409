"""Whether a product goes to a GPU: only if one can serve it, and should be the faster."""

import dataclasses
from collections.abc import Sequence

from tilemul_workers._engine.dispatch import kernel_for
from tilemul_workers._engine.gpu_shapes import MOST_KEPT
from tilemul_workers._operands.quantized import QuantizedSide
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._planning.cost import PACK_BYTES_PER_SECOND, cost_of
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._product.product import Product

# None of these was measured on a card.
_LAUNCH_SECONDS = 0.2e-3  # the launches, and a copy each way, of one tile
_HOP_SECONDS = 2e-3  # to a worker in another process, and back
_COPY_BYTES_PER_SECOND = 5e9  # one core's copy to or from pinned memory, which is slower than the bus
_SHARE_OF_PEAK = 0.6
_BYTE_SPEEDUP = 10  # of tensor cores on 8-bit values, over float32

_LEAST_OPERATIONS = 1e6  # with fewer, any core is done within a launch's time, so no second plan is made
_MOST_LINES = 2**31 - 1


def with_kernel(product: Product, family: str | None) -> Product:
    return dataclasses.replace(product, options=product.options.model_copy(update={"kernel": family}))


def gpu_refusal(product: Product) -> str | None:
    """Why no GPU should be asked, as far as can be told without a plan."""
    kind, family = product.output_kind, product.options.kernel
    reasons = {
        f"kernel={family!r} was asked for": family not in (None, "cuda"),
        "a GPU takes no sparse operand": product.a.is_sparse or product.b.is_sparse,
        "a GPU takes no quantized operand": QuantizedSide in (type(product.a), type(product.b)),
        "a GPU does not go on from earlier sums": product.epilogue.prior is not None,
        "a GPU takes no stack of small matrices": product.items > 1,
        f"a GPU keeps at most {MOST_KEPT:,} scores of a row": isinstance(kind, TopK) and kind.k > MOST_KEPT,
        f"a GPU takes at most {_MOST_LINES:,} rows and columns": max(product.a.lines, product.b.lines)
        > _MOST_LINES,
        "the CPU would be done before a GPU began": family is None and product.operations < _LEAST_OPERATIONS,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _gpu_seconds(product: Product, plan: ExecutionPlan) -> float:
    """Cached shards count as there already: the policy that caches them says that they will be used again."""
    cards = [node.card for node in plan.nodes if node.card and node.id in plan.tile_nodes]
    float32 = sum(card.float32_per_second for card in cards)
    rates = {
        "float32": float32,
        "float64": sum(card.float64_per_second for card in cards),
        "int32": _BYTE_SPEEDUP * float32,
    }
    read_bytes = plan.wide.sharding.edges[-1] * cost_of(plan, product.terms).line_bytes * plan.groups
    working = max(
        product.operations * (1 + plan.needs.differences) / rates[plan.kernel.scheme.sums],
        read_bytes / sum(card.read_bytes_per_second for card in cards),
    )
    sent_bytes = sum(side.sharding.nbytes for side in (plan.narrow, plan.wide) if not side.cached)
    copying = (sent_bytes + product.result_bytes * plan.groups) / _COPY_BYTES_PER_SECOND
    packing = 0 if plan.wide.cached else plan.wide.sharding.nbytes / PACK_BYTES_PER_SECOND
    fixed = _LAUNCH_SECONDS + (0 if plan.nodes[0].is_local else _HOP_SECONDS)
    return len(plan.tiles) * fixed + packing + max(working / _SHARE_OF_PEAK, copying)


def _cpu_seconds(product: Product, plan: ExecutionPlan, hosts: Sequence[Node]) -> float:
    """For the same scheme on every core."""
    kernel = kernel_for(plan.kernel.scheme.name, None, hosts[0].features)
    assert kernel is not None, "a GPU is only used beside compiled kernels"
    cost = cost_of(dataclasses.replace(plan, kernel=kernel), product.terms)
    core_seconds = (
        cost.core_seconds(plan.narrow.sharding.edges[-1], plan.wide.sharding.edges[-1]) * plan.groups
    )
    is_reused = (product.a if plan.transposed else product.b).is_reused
    packing = 0 if is_reused else plan.wide.sharding.nbytes / PACK_BYTES_PER_SECOND
    return packing + core_seconds / sum(node.cores for node in hosts)


def why_slower(product: Product, plan: ExecutionPlan, hosts: Sequence[Node]) -> str | None:
    """Why the CPUs should have the product that this plan gives to GPUs, if they should."""
    if not plan.tiles:
        return "there is nothing to compute"
    on_gpu, on_cpu = _gpu_seconds(product, plan), _cpu_seconds(product, plan, hosts)
    if on_gpu < on_cpu:
        return None
    streams = (
        "" if plan.wide.cached else f", as {plan.wide.side.name} would be copied there for this product alone"
    )
    return f"the CPU should take {1e3 * on_cpu:.3g} ms, and a GPU {1e3 * on_gpu:.3g} ms{streams}"

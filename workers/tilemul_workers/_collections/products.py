"""A search by vector as products: a top-k over a snapshot's rows, with a mask for each query."""

from collections.abc import Callable
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.operand import Operand
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.top_k import BLANK, TopK
from tilemul_workers._product.validate import checked_values, validate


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

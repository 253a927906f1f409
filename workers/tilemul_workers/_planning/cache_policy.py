"""Whether a side's shards are worth keeping, after ruy's cache policies.

Packing costs the same however much work follows it, so it weighs most when the other side is narrow.
"""

from typing import Any

from tilemul_workers._operands.side import Side

_KERNEL_WIDTHS = {"if_large_speedup": 1, "if_significant_speedup": 4}


def is_settled(side: Side[Any]) -> bool:
    """Whether the decision, and the id that it is cached under, depend on no value or size."""
    return not side.is_reused or (side.operand.stored_id is not None and side.policy not in _KERNEL_WIDTHS)


def decide(side: Side[Any], other_width: int, kernel_width: int) -> tuple[bool, str]:
    """The decision and its reason. Both widths are on the other side."""
    if side.picked is not None:
        return False, f"only the {side.lines:,} lines that are allowed are read"
    if side.policy == "auto":
        return side.is_reused, "it is stored" if side.is_reused else "it came with the request"
    if side.policy not in _KERNEL_WIDTHS:
        return side.is_reused, f"its policy is {side.policy}"
    limit = _KERNEL_WIDTHS[side.policy] * kernel_width
    return (
        other_width <= limit,
        f"the other side is {other_width} wide, and {side.policy} caches up to {limit}",
    )

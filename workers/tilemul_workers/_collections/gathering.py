"""Whether searches should each copy out the rows that they allow, or share one product over the cache."""

from collections.abc import Sequence

import numpy as np

from tilemul_workers._collections.context import Context
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._ops.mask import Mask
from tilemul_workers._planning.kernel_choice import suits_scan
from tilemul_workers._product.validate_selection import gather_cost, scan_cost

# In the unit of `gather_cost`.
_PLANNING = 250_000  # a gathered product is never replayed
_A_LISTED_ROW, _A_MASKED_ROW = 10, 0.1  # for a scan that reads only the allowed rows


def pays(
    context: Context, snapshot: Snapshot, k: int, masks: Sequence[Mask | None], heights: Sequence[int]
) -> bool:
    """Each search has a mask, and so many queries."""
    columns, gathering, listing = snapshot.edges[-1], float(_PLANNING * len(masks)), 0.0
    scanning = scan_cost(sum(heights)) * columns
    for mask, height in zip(masks, heights, strict=True):
        if mask is None or (allow := mask.allow[0]) is None or gathering >= scanning:
            return False
        allowed = int(np.count_nonzero(allow))
        gathering += gather_cost(height) * allowed
        listing += _A_LISTED_ROW * allowed * (1 + height) + _A_MASKED_ROW * columns * height
    return gathering < scanning and (gathering < listing or not _is_scanned(context, snapshot, k))


def _is_scanned(context: Context, snapshot: Snapshot, k: int) -> bool:
    """Whether a scan would serve it, from shards that are cached already."""
    lines, depth = snapshot.matrix.shape
    largest = max((part.segment for part in snapshot.parts), key=lambda segment: segment.rows)
    return suits_scan(snapshot.matrix.dtype, lines, depth, k) and context.scheduler.cache.holds(
        largest.cache_id
    )

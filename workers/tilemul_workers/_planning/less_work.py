"""Rewrites a product to need fewer scores: only the allowed columns, or each pair of lines once."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, Dense
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._planning.cost import gather_cost, listing_cost, scan_cost
from tilemul_workers._planning.kernel_choice import suits_scan
from tilemul_workers._product.product import Product

_MIN_MIRRORED_LINES = 1024
_MIN_TRIANGLE_LINES = 96  # and twice the depth, or mirroring a score takes as long as summing it
_LEAST_GATHERED_TERMS = 1 << 18  # a smaller product is done before its columns could be copied
_MOST_GATHERED_SHARE = 0.5  # of a side that is not cached


def with_less_work(product: Product, is_cached: Callable[[str | None], bool]) -> Product:
    """The same result from fewer scores, if there is one. `is_cached` takes a content's id."""
    mask, a, b = product.mask, product.a, product.b
    allow = None if mask is None or mask.allow_of_row is not None else mask.allow[0]
    if (
        mask
        and allow is not None
        and not (b.is_sparse or product.batch)
        and _should_gather(product, allow, is_cached)
    ):
        # With nothing allowed, one masked column stays, since only a product with a tile stays prepared.
        picked = np.flatnonzero(allow) if allow.any() else np.zeros(1, np.intp)
        epilogue = product.epilogue.part(slice(None), picked)
        return product.with_sides(a, b.narrowed_to(picked), product.shape, epilogue, mask.over(picked))
    return mirrored(product)


def mirrored(product: Product) -> Product:
    """The product with each pair of lines scored once, if it is symmetric and large enough."""
    kind, mask, a = product.output_kind, product.mask, product.a
    if isinstance(kind, Threshold) and a.lines >= _MIN_MIRRORED_LINES and _is_symmetric(product):
        upper = Mask(start=np.arange(a.lines) + (mask is not None))
        return dataclasses.replace(product, output_kind=dataclasses.replace(kind, mirrored=True), mask=upper)
    if kind is DENSE and _is_worth_mirroring(product) and _is_symmetric(product):
        return dataclasses.replace(product, output_kind=Dense(mirrored=True))
    return product


def _should_gather(product: Product, allow: Array, is_cached: Callable[[str | None], bool]) -> bool:
    """True if copying the allowed columns is cheaper than reading the cached matrix under the mask."""
    rows, b, allowed = product.a.lines, product.b, int(np.count_nonzero(allow))
    if not b.is_reused:
        return allowed < _MOST_GATHERED_SHARE * b.lines and rows * b.lines * b.depth >= _LEAST_GATHERED_TERMS
    gathering = gather_cost(rows) * allowed
    if gathering >= scan_cost(rows) * b.lines:
        return False
    can_list = suits_scan(b.matrix.dtype, b.lines, b.depth, product.output_kind.kept(b.lines))
    largest = max(b.segments, key=lambda segment: segment.lines).operand.stored_id
    return gathering < listing_cost(rows, allowed, b.lines) or not (can_list and is_cached(largest))


def _is_worth_mirroring(product: Product) -> bool:
    """The parts of a split distance are checked for underflow, so none of those may be left out."""
    a, is_split_distance = product.a, product.a.depth > GROUP_DEPTH and product.epilogue.takes_root
    return min(a.lines, a.depth // 2) >= _MIN_TRIANGLE_LINES and not (product.batch or is_split_distance)


def _is_symmetric(product: Product) -> bool:
    """Whether swapping a score's row and column leaves its bits as they are, and leaves it allowed."""
    a, b, mask = product.a, product.b, product.mask
    if mask and (mask.skip is None or mask.exclude is not None or any(x is not None for x in mask.allow)):
        return False
    steps = [*product.epilogue.channels().values(), a.zero_point, b.zero_point]
    return (
        a.has_lines_of(b)
        and np.array_equal(np.asarray(a.zero_point), np.asarray(b.zero_point))
        and all(step is None or step.size == 1 for step in steps)
    )

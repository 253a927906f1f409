"""The key seam: when two small products may share a pass, and when one may reuse another's plan.

Both keys take in every option that was given, whatever its name. So a new option keeps requests apart until
it is declared per-row here.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from blake3 import blake3

from tilemul._contract.content_id import content_id
from tilemul._contract.csr import Csr
from tilemul._contract.options import Options
from tilemul_workers._product.product import Product, Side

PER_ROW_OPTIONS = frozenset({"a_zero_point", "allow", "exclude"})
"""These apply to rows of `a` alone. When requests are stacked by those rows, `merge` carries them along."""

_MASK_OPTIONS = frozenset({"allow", "exclude"})  # a replay takes its mask anew each time


def inline_side(product: Product) -> Side:
    """The side that came with the request, beside a stored one."""
    return product.b if product.a.stored_id else product.a


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, blake3(value.tobytes()).digest()
    if isinstance(value, Csr):
        return content_id(value)
    return repr(value)  # by their spelling, since the two zeros are equal but clamp to different bits


def _of_options(options: Options, names: set[str]) -> Hashable:
    return tuple([(name, _hashable(getattr(options, name))) for name in sorted(names)]) if names else None


def _per_row(product: Product) -> frozenset[str]:
    return PER_ROW_OPTIONS if product.a.name == "a" and not product.a.stored_id else frozenset()


def merge_key(product: Product) -> Hashable | None:
    """Products with equal keys can merge. None: this one runs alone."""
    inline, options = inline_side(product), product.options
    stored, axis = (product.b, 0) if inline is product.a else (product.a, 1)
    if (
        stored.stored_id is None
        or stored.policy not in ("auto", "always")
        or inline.stored_id is not None
        or inline.is_reused
        or inline.is_sparse
        or product.batch
        or (product.output_kind.selects and axis)
    ):
        return None
    given = options.model_fields_set
    if given:
        given = given - _per_row(product)
        has_zero_points = (zero := inline.zero_point) is not None and zero.size != 1 and not _per_row(product)
        if has_zero_points or any(values.shape[axis] != 1 for values in product.epilogue.channels().values()):
            return None
    sides = stored.stored_id, stored.name, stored.transposed, axis, inline.matrix.dtype
    return sides, _of_options(options, given)


def _is_planned_by_type(side: Side) -> bool:
    """Whether its values play no part in a plan. Those of wide integers choose the kernel."""
    return not (side.matrix.dtype.kind in "iu" and side.matrix.dtype.itemsize > 1)


def _unstored_key(product: Product) -> Hashable | None:
    """The replay key of a product whose two sides both came with the request."""
    sides, options = (product.a, product.b), product.options
    if product.mask or product.batch or options.metric == "cosine":
        return None
    if any(x.stored_id or x.is_reused or x.is_sparse or not _is_planned_by_type(x) for x in sides):
        return None
    forms = [(side.name, side.transposed, side.matrix.shape, side.matrix.dtype) for side in sides]
    return *forms, _of_options(options, options.model_fields_set), *product.outputs.values()


def replay_key(product: Product, merge_key: Hashable | None, *, merged: bool = False) -> Hashable | None:
    """All that a plan depends on. None if that includes inline values, or the result's size."""
    inline, options = inline_side(product), product.options
    if product.is_sparse or not _is_planned_by_type(inline):
        return None
    if merge_key is None:
        return _unstored_key(product)
    has_mask, names = product.mask is not None, options.model_fields_set & PER_ROW_OPTIONS
    per_row = _of_options(options, names - _MASK_OPTIONS if has_mask else names)
    return merge_key, per_row, has_mask, inline.lines, *product.outputs.values(), merged

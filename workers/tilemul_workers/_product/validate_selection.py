"""Checks the options that select from a product's scores, and turns them into a kind of output and a mask."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemul._contract import exclusions
from tilemul._contract.dtypes import Array, DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import OutputKind
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._product.signature import Signature
from tilemul_workers._product.validate_epilogue import rounded

_MOST_SPARSE_LINES = 2**31 - 1


def _threshold(given: float | None, dtype: DType, *, largest: bool) -> float | None:
    """The value of the scores' type that they are compared with. For integers it may lie outside the type."""
    if given is None:
        return None
    if math.isnan(given):
        raise InvalidRequestError("option 'threshold' is NaN, which no score can pass")
    if is_float(dtype):
        return rounded(given, dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (
        math.ceil(min(max(given, low), high + 1)) if largest else math.floor(max(min(given, high), low - 1))
    )


def _allowing(allow: Array, rows: int, columns: int, *, is_stack: bool) -> Mask:
    if allow.shape == (columns,):
        return Mask((allow,))
    if allow.shape == (rows,) and columns == 1:  # the option's check has flattened its one column
        allow = allow[:, None]
    if allow.ndim == 1:
        raise InvalidRequestError(
            f"option 'allow' has {len(allow):,} values; give {columns:,}, one for each column of the product"
        )
    if is_stack:
        raise InvalidRequestError("this product is a stack, so option 'allow' takes one bool for each column")
    if allow.shape != (rows, columns):
        raise InvalidRequestError(
            f"option 'allow' has shape {allow.shape}, and the product has {(rows, columns)}; "
            "give a row for each of its rows, or one row for all"
        )
    return Mask(tuple(allow), np.arange(rows)) if rows else Mask()


def _mask(
    signature: Signature, given: Mapping[str, Any], rows: int, columns: int, *, is_stack: bool
) -> Mask | None:
    allow, exclude, pairs = given.get("allow"), given.get("exclude"), signature.options.pairs
    if allow is None and exclude is None and pairs == "all":
        return None
    if not signature.selects:
        name = "allow" if allow is not None else "exclude" if exclude is not None else "pairs"
        raise InvalidRequestError(f"option {name!r} needs top_k or threshold")
    if is_stack and (exclude is not None or pairs != "all"):
        raise InvalidRequestError(
            "options 'exclude' and 'pairs' are for one matrix, and this product is a stack"
        )
    allows = Mask() if allow is None else _allowing(allow, rows, columns, is_stack=is_stack)
    if exclude is not None:
        exclude = exclusions.for_product(exclude, rows, columns)
    if pairs != "all" and rows != columns:
        raise InvalidRequestError(
            f"option 'pairs' is for a matrix against itself, and the product is {rows} x {columns}"
        )
    start = np.arange(1, rows + 1) if pairs == "upper" else None
    skip = np.arange(rows) if pairs == "off_diagonal" else None
    return Mask(allows.allow, allows.allow_of_row, exclude, start, skip)


def checked_selection(
    signature: Signature, given: Mapping[str, Any], shape: tuple[int, ...], *, is_stack: bool
) -> tuple[OutputKind, Mask | None]:
    """What is kept of scores of this shape: a selection, or the entries of a product of two sparse sides."""
    options, dtype = signature.options, signature.score_dtype
    if not shape and signature.selects:
        name = "threshold" if options.top_k is None else "top_k"
        raise InvalidRequestError(f"{name} needs a row to choose from, and two vectors give a single number")
    rows, columns = (1, 1, *shape)[-2:]
    mask = _mask(signature, given, rows, columns, is_stack=is_stack)
    if options.top_k is None or options.sparse_result:
        if is_stack:
            raise InvalidRequestError("a sparse result is one matrix, and this product is a stack; use top_k")
        if max(rows, columns) > _MOST_SPARSE_LINES:
            raise InvalidRequestError(f"a sparse result has at most {_MOST_SPARSE_LINES:,} rows and columns")
    threshold = _threshold(given.get("threshold"), dtype, largest=signature.largest)
    if isinstance(threshold, int) and not np.iinfo(dtype).min <= threshold <= np.iinfo(dtype).max:
        threshold, mask = None, Mask((np.zeros(columns, bool),))  # no score can pass
    if options.top_k is None:
        return Threshold(threshold, signature.largest), mask
    return TopK(min(options.top_k, columns), signature.largest, threshold, options.sparse_result), mask

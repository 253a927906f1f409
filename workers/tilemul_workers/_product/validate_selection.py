"""Checks the options that select from a product's scores, and turns them into a kind of output and a mask."""

import dataclasses
import math

import numpy as np

from tilemul._contract import exclusions
from tilemul._contract.dtypes import DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.options import Options
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import DENSE, OutputKind
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._product.product import Product

_MOST_SPARSE_LINES = 2**31 - 1
_MIN_MIRRORED_LINES = 1024


def selects(options: Options) -> bool:
    return options.top_k is not None or options.threshold is not None


def _threshold(given: float | None, dtype: DType, *, largest: bool) -> float | None:
    """The value of the scores' type that they are compared with. For integers it may lie outside the type."""
    if given is None:
        return None
    if math.isnan(given):
        raise InvalidRequestError("option 'threshold' is NaN, which no score can pass")
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return float(dtype.type(given))
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (
        math.ceil(min(max(given, low), high + 1)) if largest else math.floor(max(min(given, high), low - 1))
    )


def _mask(options: Options, rows: int, columns: int, *, is_stack: bool) -> Mask | None:
    allow, exclude, pairs = options.allow, options.exclude, options.pairs
    assert not isinstance(allow, str)
    assert not isinstance(exclude, str)
    if allow is None and exclude is None and pairs == "all":
        return None
    if not selects(options):
        name = "allow" if allow is not None else "exclude" if exclude is not None else "pairs"
        raise InvalidRequestError(f"option {name!r} needs top_k or threshold")
    if is_stack and (exclude is not None or pairs != "all"):
        raise InvalidRequestError(
            "options 'exclude' and 'pairs' are for one matrix, and this product is a stack"
        )
    if allow is not None and len(allow) != columns:
        raise InvalidRequestError(
            f"option 'allow' has {len(allow):,} values; give {columns:,}, one for each column of the product"
        )
    if exclude is not None:
        exclude = exclusions.for_product(exclude, rows, columns)
    if pairs != "all" and rows != columns:
        raise InvalidRequestError(
            f"option 'pairs' is for a matrix against itself, and the product is {rows} x {columns}"
        )
    start = np.arange(1, rows + 1) if pairs == "upper" else None
    return Mask((allow,), None, exclude, start, np.arange(rows) if pairs == "off_diagonal" else None)


def checked_selection(
    options: Options, shape: tuple[int, ...], score_dtype: DType, *, is_stack: bool, both_sparse: bool
) -> tuple[OutputKind, Mask | None]:
    """For scores of this shape and type."""
    if not shape and selects(options):
        name = "threshold" if options.top_k is None else "top_k"
        raise InvalidRequestError(f"{name} needs a row to choose from, and two vectors give a single number")
    rows, columns = (1, 1, *shape)[-2:]
    mask = _mask(options, rows, columns, is_stack=is_stack)
    largest = options.metric != "euclidean" if options.largest is None else options.largest
    if not selects(options):
        if options.largest is False:
            raise InvalidRequestError("option 'largest' needs top_k or threshold")
        if not both_sparse:
            if options.sparse_result:
                raise InvalidRequestError("option 'sparse_result' needs top_k or threshold")
            return DENSE, None
    if options.top_k is None or options.sparse_result:
        if is_stack:
            raise InvalidRequestError("a sparse result is one matrix, and this product is a stack; use top_k")
        if max(rows, columns) > _MOST_SPARSE_LINES:
            raise InvalidRequestError(f"a sparse result has at most {_MOST_SPARSE_LINES:,} rows and columns")
    threshold = _threshold(options.threshold, score_dtype, largest=largest)
    if isinstance(threshold, int) and not np.iinfo(score_dtype).min <= threshold <= np.iinfo(score_dtype).max:
        threshold, mask = None, Mask((np.zeros(columns, bool),))  # no score can pass
    if options.top_k is None:
        return Threshold(threshold, largest), mask
    return TopK(min(options.top_k, columns), largest, threshold, options.sparse_result), mask


def _is_symmetric(product: Product) -> bool:
    """Whether swapping a score's row and column leaves its bits as they are."""
    a, b = product.a, product.b
    if isinstance(a.matrix, np.ndarray) and isinstance(b.matrix, np.ndarray):
        is_same = a.dense.__array_interface__ == b.dense.__array_interface__
        steps = [*product.epilogue.channels().values(), a.zero_point, b.zero_point]
        has_equal_zeros = np.array_equal(np.asarray(a.zero_point), np.asarray(b.zero_point))
        return (
            is_same
            and has_equal_zeros
            and all(np.size(step if step is not None else 0) == 1 for step in steps)
        )
    return False


def gather_cost(rows: int) -> float:
    """Of gathering a column, packing it and multiplying these rows by it. Multiplying one row costs 1."""
    return 125 + rows


def scan_cost(rows: int) -> float:
    """Of scanning a cached column for these rows, in the same unit."""
    return 3 + 0.4 * rows


def with_less_work(product: Product) -> Product:
    """The same selection from fewer scores: only the allowed columns, or each pair of lines once."""
    kind, mask, a, b = product.output_kind, product.mask or Mask(), product.a, product.b
    [allow] = mask.allow
    if allow is not None and not b.is_sparse and not product.batch:
        most = scan_cost(a.lines) / gather_cost(a.lines) if b.is_reused else 0.5
        if np.count_nonzero(allow) < most * len(allow):
            picked = np.flatnonzero(allow)
            zero = b.zero_point if b.zero_point is None or b.zero_point.size == 1 else b.zero_point[picked]
            b = dataclasses.replace(b, picked=picked, policy="never", zero_point=zero)
            return dataclasses.replace(
                product, b=b, epilogue=product.epilogue.part(slice(None), picked), mask=mask.over(picked)
            )
    has_plain_mask = allow is None and mask.exclude is None and mask.start is None
    if (
        isinstance(kind, Threshold)
        and has_plain_mask
        and a.lines >= _MIN_MIRRORED_LINES
        and _is_symmetric(product)
    ):
        upper = Mask(start=np.arange(a.lines) + (mask.skip is not None))
        return dataclasses.replace(product, output_kind=dataclasses.replace(kind, mirrored=True), mask=upper)
    return product

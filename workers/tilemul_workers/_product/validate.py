"""Finds every error of shapes, types and sizes, without a pass over the data."""

import math
from typing import Literal

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, supported_dtype
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.options import Options
from tilemul_workers._product.number_types import product_types
from tilemul_workers._product.outputs import TopK
from tilemul_workers._product.product import Output, Product, Side, turned
from tilemul_workers._product.request import Operand
from tilemul_workers._product.validate_epilogue import checked_epilogue, checked_zero_point

_KNOWN_DTYPES = frozenset(DTYPES.values())
_MAX_EMPTY_EXTENT = 1 << 31
_MAX_EMPTY_SPARSE_LINES = 1 << 26


def _side(name: Literal["a", "b"], operand: Operand, options: Options) -> Side:
    matrix = operand.data
    transpose, policy, zero_point = (
        (options.transpose_a, options.cache_a, options.a_zero_point)
        if name == "a"
        else (options.transpose_b, options.cache_b, options.b_zero_point)
    )
    if matrix.ndim == 0:
        raise InvalidRequestError(f"{name} is a single number; an operand needs at least one dimension")
    flipped = transpose == (name == "a")
    if not isinstance(matrix, Csr):
        known = matrix.dtype in _KNOWN_DTYPES
        matrix = np.asarray(matrix, None if known else supported_dtype(matrix.dtype, f"the type of {name}"))
        if matrix.ndim == 1:
            matrix, flipped = matrix[None], False
    if zero_point is not None:
        zero_point = checked_zero_point(name, zero_point, matrix.dtype, matrix.shape[-1 if flipped else -2])
    return Side(name, matrix, flipped, operand.stored_id, policy, zero_point)


def _shown(side: Side, operand: Operand) -> str:
    """Its shape after transposition."""
    matrix = (side.lines, side.depth) if side.name == "a" else (side.depth, side.lines)
    return str(operand.data.shape if operand.data.ndim == 1 else (*side.batch, *matrix))


def _batch(a: Side, b: Side, a_operand: Operand, b_operand: Operand) -> tuple[int, ...]:
    if a.depth != b.depth:
        hint = (
            "; to use b's transpose, set transpose_b"
            if b.lines == a.depth and b_operand.data.ndim > 1
            else ""
        )
        raise InvalidRequestError(
            f"shapes {_shown(a, a_operand)} and {_shown(b, b_operand)} do not match: "
            f"a has {a.depth} columns, and b has {b.depth} rows{hint}"
        )
    try:
        return np.broadcast_shapes(a.batch, b.batch) if a.batch or b.batch else ()
    except ValueError:
        raise InvalidRequestError(
            f"shapes {_shown(a, a_operand)} and {_shown(b, b_operand)} do not match: "
            f"stacks of {a.batch} and {b.batch} matrices cannot be broadcast together"
        ) from None


def _check_sparse(a: Side, b: Side) -> None:
    if a.is_sparse and b.is_sparse:
        raise InvalidRequestError(
            "both operands are sparse, and their product would be sparse too, but results are dense; "
            "make the smaller operand dense"
        )
    if (a.is_sparse or b.is_sparse) and (a.zero_point is not None or b.zero_point is not None):
        raise InvalidRequestError("a product with a sparse operand takes no zero points")


def _check_extent(side: Side) -> None:
    """Planning takes time and memory for every line and group of depth, so data must stand behind them."""
    matrix = side.matrix
    if isinstance(matrix, Csr):
        if side.flipped and side.lines > max(_MAX_EMPTY_SPARSE_LINES, 4 * len(matrix.data)):
            raise TooLargeError(
                f"{side.name} has {side.lines:,} columns for {len(matrix.data):,} entries; drop empty ones"
            )
    elif not matrix.size and math.prod(filter(None, matrix.shape)) > _MAX_EMPTY_EXTENT:
        raise TooLargeError(
            f"{side.name} is empty, with shape {matrix.shape}; "
            f"its other dimensions may multiply to {_MAX_EMPTY_EXTENT:,} at most"
        )


def _check_size(product: Product, max_result_bytes: int) -> None:
    shape, dtype = next(iter(product.outputs.values()))
    # NumPy cannot even describe an empty array whose other dimensions multiply past this.
    if product.result_bytes > max_result_bytes or math.prod(filter(None, shape)) >= 2**59:
        raise TooLargeError(
            f"the result would be {' x '.join(map(str, shape))} {dtype}, {product.result_bytes:,} bytes "
            f"({product.result_bytes / 2**30:,.1f} GiB), and the limit is {max_result_bytes:,} bytes; "
            "multiply fewer rows at a time, or keep only each row's top_k"
        )


def validate(a: Operand, b: Operand, options: Options, max_result_bytes: int) -> Product:
    left, right = _side("a", a, options), _side("b", b, options)
    batch = _batch(left, right, a, b)
    _check_sparse(left, right)
    sums, default_dtype = product_types(left.matrix.dtype, right.matrix.dtype)
    epilogue = checked_epilogue(options, sums, default_dtype, (left.lines, right.lines))
    shape = (*batch, *[left.lines] * (a.data.ndim > 1), *[right.lines] * (b.data.ndim > 1))
    if options.top_k is None:
        if not options.largest:
            raise InvalidRequestError("option 'largest' needs top_k")
        top_k, outputs = None, {"result": Output(shape, epilogue.out_dtype)}
    else:
        if a.data.ndim == b.data.ndim == 1:
            raise InvalidRequestError(
                "top_k needs a row to choose from, and two vectors give a single number"
            )
        if b.data.ndim == 1:  # the result's last axis is then a's rows
            left, right, epilogue = right, left, turned(epilogue)
        top_k = TopK(min(options.top_k, shape[-1]), options.largest)
        shape = (*shape[:-1], top_k.k)
        outputs = {"values": Output(shape, epilogue.out_dtype), "indices": Output(shape, DTYPES["int64"])}
    product = Product(left, right, batch, sums, epilogue, top_k, options, outputs)
    _check_size(product, max_result_bytes)
    _check_extent(left)
    _check_extent(right)
    return product

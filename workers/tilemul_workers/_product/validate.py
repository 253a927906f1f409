"""Finds every error of shapes, types and sizes, without a pass over the data."""

import math
from typing import Literal

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.names import check_name
from tilemul._contract.options import Options
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._ops.outputs import ArrayType
from tilemul_workers._product.number_types import product_types
from tilemul_workers._product.product import Product, Side, Sums
from tilemul_workers._product.validate_epilogue import checked_epilogue, checked_zero_point, unrounded
from tilemul_workers._product.validate_selection import checked_selection, selects, with_less_work

_KNOWN_DTYPES = frozenset(DTYPES.values())
_MAX_EMPTY_EXTENT = 1 << 31
_MAX_EMPTY_SPARSE_LINES = 1 << 26


def _side(name: Literal["a", "b"], operand: Operand | Segments, options: Options) -> Side:
    matrix, stored_id = (
        (operand, operand.id) if isinstance(operand, Segments) else (operand.data, operand.stored_id)
    )
    transpose, policy, zero_point = (
        (options.transpose_a, options.cache_a, options.a_zero_point)
        if name == "a"
        else (options.transpose_b, options.cache_b, options.b_zero_point)
    )
    if matrix.ndim == 0:
        raise InvalidRequestError(f"{name} is a single number; an operand needs at least one dimension")
    transposed = transpose == (name == "a")
    if isinstance(matrix, np.ndarray):
        known = matrix.dtype in _KNOWN_DTYPES
        matrix = np.asarray(matrix, None if known else supported_dtype(matrix.dtype, f"the type of {name}"))
        if matrix.ndim == 1:
            matrix, transposed = matrix[None], False
    if isinstance(matrix, Segments) and (name == "a" or transposed):
        raise InvalidRequestError("a matrix in segments can only stand on the right, transposed")
    if zero_point is not None:
        zero_point = checked_zero_point(
            name, zero_point, matrix.dtype, matrix.shape[-1 if transposed else -2]
        )
    return Side(name, matrix, transposed, stored_id, policy, zero_point)


def _mismatch(a: Side, b: Side, vectors: tuple[bool, bool], why: str) -> InvalidRequestError:
    """Names the two shapes, after transposition."""
    left = (a.depth,) if vectors[0] else (*a.batch, a.lines, a.depth)
    right = (b.depth,) if vectors[1] else (*b.batch, b.depth, b.lines)
    return InvalidRequestError(f"shapes {left} and {right} do not match: {why}")


def _batch(a: Side, b: Side, vectors: tuple[bool, bool]) -> tuple[int, ...]:
    if a.depth != b.depth:
        hint = "; to use b's transpose, set transpose_b" if b.lines == a.depth and not vectors[1] else ""
        raise _mismatch(a, b, vectors, f"a has {a.depth} columns, and b has {b.depth} rows{hint}")
    try:
        return np.broadcast_shapes(a.batch, b.batch) if a.batch or b.batch else ()
    except ValueError:
        why = f"stacks of {a.batch} and {b.batch} matrices cannot be broadcast together"
        raise _mismatch(a, b, vectors, why) from None


def _check_sparse(a: Side, b: Side) -> None:
    if (a.is_sparse or b.is_sparse) and (a.zero_point is not None or b.zero_point is not None):
        raise InvalidRequestError("a product with a sparse operand takes no zero points")


def _check_extent(side: Side) -> None:
    """Refuses huge dimensions with no data behind them: planning takes time for each line and group."""
    matrix = side.matrix
    if isinstance(matrix, Csr):
        if side.transposed and side.lines > max(_MAX_EMPTY_SPARSE_LINES, 4 * len(matrix.data)):
            raise TooLargeError(
                f"{side.name} has {side.lines:,} columns for {len(matrix.data):,} entries; drop empty ones"
            )
    elif not matrix.nbytes and math.prod(filter(None, matrix.shape)) > _MAX_EMPTY_EXTENT:
        raise TooLargeError(
            f"{side.name} is empty, with shape {matrix.shape}; "
            f"its other dimensions may multiply to {_MAX_EMPTY_EXTENT:,} at most"
        )


def _check_size(product: Product, max_result_bytes: int) -> None:
    shape, dtype, sparse = next(iter(product.outputs.values()))
    # NumPy cannot even describe an empty array whose other dimensions multiply past this.
    if product.result_bytes > max_result_bytes or (not sparse and math.prod(filter(None, shape)) >= 2**59):
        raise TooLargeError(
            f"the result would be {' x '.join(map(str, shape))} {dtype}, {product.result_bytes:,} bytes "
            f"({product.result_bytes / 2**30:,.1f} GiB), and the limit is {max_result_bytes:,} bytes; "
            "multiply fewer rows at a time, or keep only each row's top_k"
        )


def _check_storable(name: str, outputs: dict[str, ArrayType]) -> None:
    check_name(name)
    if len(outputs) > 1:
        raise InvalidRequestError(
            "store_as keeps one matrix, and top_k gives two; leave one out, or set sparse_result"
        )
    if not outputs["result"].shape:
        raise InvalidRequestError("store_as needs a matrix, and this product is a single number")


def _types(a: Side, b: Side, options: Options) -> tuple[Sums, DType]:
    """The type of the sums, and the result's unless another is asked for."""
    sums, dtype = product_types(a.matrix.dtype, b.matrix.dtype)
    metric = options.metric
    if metric == "dot":
        return sums, dtype
    if a.zero_point is not None or b.zero_point is not None:
        raise InvalidRequestError(f"metric={metric!r} takes no zero points; subtract them first")
    if options.out_dtype is not None and not is_float(DTYPES[options.out_dtype]):
        raise InvalidRequestError(f"metric={metric!r} gives floats, and out_dtype is {options.out_dtype}")
    if metric == "euclidean" and (a.is_sparse or b.is_sparse):
        raise InvalidRequestError("metric='euclidean' needs two dense operands; for sparse ones, use cosine")
    if sums != "integer":
        return sums, dtype
    floats: Sums = "float32" if dtype == np.int32 else "float64"
    return floats if metric == "euclidean" else sums, DTYPES[floats]


def validate(a: Operand, b: Operand | Segments, options: Options, max_result_bytes: int) -> Product:
    """The checked product of two typed operands. Raises `InvalidRequestError` or `TooLargeError`."""
    left, right = _side("a", a, options), _side("b", b, options)
    vectors = a.data.ndim == 1, isinstance(b, Operand) and b.data.ndim == 1
    batch = _batch(left, right, vectors)
    _check_sparse(left, right)
    sums, default_dtype = _types(left, right, options)
    rows, columns, both_sparse = left.lines, right.lines, left.is_sparse and right.is_sparse
    epilogue = checked_epilogue(options, sums, default_dtype, (rows, columns))
    dtype, shape = (
        epilogue.out_dtype,
        batch + (() if vectors[0] else (rows,)) + (() if vectors[1] else (columns,)),
    )
    if selects(options):
        epilogue = unrounded(epilogue, sums)
        if vectors[1]:  # the result's last axis is then a's rows
            left, right, epilogue = right, left, epilogue.transposed()
    kind, mask = checked_selection(
        options, shape, epilogue.out_dtype, is_stack=bool(batch), both_sparse=both_sparse
    )
    outputs = kind.arrays(shape, dtype)
    product = Product(left, right, batch, sums, epilogue, kind, options, outputs, mask, max_result_bytes)
    _check_size(product, max_result_bytes)
    if options.store_as is not None:
        _check_storable(options.store_as, outputs)
    _check_extent(left)
    _check_extent(right)
    return with_less_work(product) if kind.selects else product

"""Finds every error of shapes, types and sizes, without a pass over the operands.

The checks come in three layers, by how often they must run: a `Signature` once for all alike products, the
`Values` whenever an option's value may have changed, and the shapes for every call.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.options import VALUE_CHECKS, parse_options
from tilemul._contract.raw import check_size
from tilemul._contract.sparse import dense_vector
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._operands.side import Side, count_of
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.outputs import DENSE, OutputKind
from tilemul_workers._product.product import Product
from tilemul_workers._product.signature import Role, Signature, signature_of
from tilemul_workers._product.validate_epilogue import (
    Lengths,
    checked_zero_point,
    float_epilogue,
    integer_epilogue,
    length_error,
)
from tilemul_workers._product.validate_selection import checked_selection

_MOST_BYTES_A_SCORE = 16  # a value and its index


@dataclass(slots=True, eq=False)
class Values:
    """The options that are values, checked as far as they can be without the operands' shapes."""

    signature: Signature
    given: dict[str, Any]
    epilogue: Epilogue
    lengths: Lengths
    a_zero_point: Array | None = None
    b_zero_point: Array | None = None


def validate(a: Operand, b: Operand | Segments, given: Mapping[str, Any], max_result_bytes: int) -> Product:
    """The checked product of two typed operands. Raises `InvalidRequestError` or `TooLargeError`.

    `given` has the options by name. None of them may still name a stored matrix.
    """
    return checked_product(a, b, checked_values(a, b, given), max_result_bytes)


def checked_values(
    a: Operand,
    b: Operand | Segments,
    given: Mapping[str, Any],
    look_up: Callable[[str], Operand] | None = None,
) -> Values:
    """The options, checked against the operands' types. `look_up` finds the stored matrices they name."""
    structure, values = {}, {}
    for name, value in given.items():
        if name not in VALUE_CHECKS:
            structure[name] = value
        elif value is not None:
            try:
                value = VALUE_CHECKS[name](value)
                values[name] = (
                    VALUE_CHECKS[name](look_up(value).data) if look_up and type(value) is str else value
                )
            except ValueError as error:
                raise InvalidRequestError(f"option {name!r}: {error}") from None
    left: Any = a.data
    right: Any = b.data
    has_threshold = "threshold" in values
    try:
        signature = signature_of(
            left.__class__, left.dtype, right.__class__, right.dtype, has_threshold, **structure
        )
    except TypeError:  # a value cannot be hashed, so it is wrong, or has a plainer spelling
        return checked_values(a, b, parse_options(structure).model_dump(exclude_unset=True) | values)
    lengths: Lengths = []
    check = float_epilogue if signature.gives_floats else integer_epilogue
    checked = Values(signature, values, check(signature, values, lengths), lengths)
    if "a_zero_point" in values or "b_zero_point" in values:
        checked.a_zero_point = checked_zero_point(signature, signature.a, values, lengths)
        checked.b_zero_point = checked_zero_point(signature, signature.b, values, lengths)
    return checked


def checked_product(a: Operand, b: Operand | Segments, values: Values, max_result_bytes: int) -> Product:
    """The product of operands that have the kinds and types for which the values were checked."""
    signature, epilogue = values.signature, values.epilogue
    left, right = _side(signature.a, a, values.a_zero_point), _side(signature.b, b, values.b_zero_point)
    a_ndim, b_ndim, lines = a.data.ndim, b.data.ndim, (left.lines, right.lines)
    if vector := signature.options.as_vector:
        if (rows := lines[vector == "b"]) != 1:
            raise InvalidRequestError(f"option 'as_vector' is for one row, and {vector} has {rows:,}")
        if signature.sparse_sides == 2 and not signature.selects:
            return _with_dense_vector(a, b, values, max_result_bytes)
        a_ndim, b_ndim = (1, b_ndim) if vector == "a" else (a_ndim, 1)
    if left.depth != right.depth:
        hint = "; to use b's transpose, set transpose_b" if right.lines == left.depth and b_ndim > 1 else ""
        why = f"a has {left.depth} columns, and b has {right.depth} rows{hint}"
        raise _mismatch(left, right, (a_ndim, b_ndim), why)
    if signature.options.quantize_activations and not (right.has_groups or left.has_groups):
        raise InvalidRequestError(
            "quantize_activations needs the weights' groups to run along the summed axis, as in x @ w.T"
        )
    for name, length, axis in values.lengths:
        if length != lines[axis]:
            raise length_error(name, length, axis, lines[axis])
    batch = () if a_ndim < 3 and b_ndim < 3 else _batch(left, right, (a_ndim, b_ndim))
    shape = batch + lines[a_ndim == 1 : 1 + (b_ndim > 1)]
    kind: OutputKind = DENSE
    mask, given, options = None, values.given, signature.options
    has_mask = "allow" in given or "exclude" in given or options.pairs != "all"
    if has_mask or signature.selects or signature.sparse_sides == 2:
        kind, mask = checked_selection(signature, given, shape, is_stack=bool(batch))
        if b_ndim == 1 and signature.selects:  # the result's last axis is then a's rows
            left, right, epilogue = right, left, epilogue.transposed()
    product = Product(signature, options, left, right, batch, shape, epilogue, kind, mask, max_result_bytes)
    if not (0 < math.prod(shape) * _MOST_BYTES_A_SCORE <= max_result_bytes and left.depth):
        _check_sizes(product)
    elif signature.sparse_sides:
        _check_extents(product)
    if not shape and options.store_as is not None:
        raise InvalidRequestError("store_as needs a matrix, and this product is a single number")
    return product


def _with_dense_vector(a: Operand, b: Operand | Segments, values: Values, max_result_bytes: int) -> Product:
    """The whole product of a sparse vector and a sparse matrix is a dense vector, as with a dense one."""
    options, operands = values.signature.options, {"a": a, "b": b}
    row, given = operands[str(options.as_vector)].data, options.model_dump(exclude_unset=True) | values.given
    assert isinstance(row, Csr)
    check_size(row.shape[1] * row.dtype.itemsize, max_result_bytes, "the vector, made dense,")
    dense = Operand(dense_vector(row))
    a, b = (dense, b) if given.pop("as_vector") == "a" else (a, dense)
    return validate(a, b, given, max_result_bytes)


def _side(role: Role, operand: Operand | Segments, zero_point: Array | None) -> Side[Any]:
    matrix: Any = operand.data if role.is_native else np.asarray(operand.data, role.dtype)
    if matrix.ndim > 1:
        return role.kind(role.name, operand, matrix, role.transposed, role.policy, zero_point)
    if matrix.ndim == 0:
        raise InvalidRequestError(f"{role.name} is a single number; an operand needs at least one dimension")
    return role.kind(role.name, operand, matrix[None], False, role.policy, zero_point)


def _mismatch(a: Side[Any], b: Side[Any], ndims: tuple[int, int], why: str) -> InvalidRequestError:
    """The error for shapes that do not fit, which it names after transposition."""
    left = (a.depth,) if ndims[0] == 1 else (*a.batch, a.lines, a.depth)
    right = (b.depth,) if ndims[1] == 1 else (*b.batch, b.depth, b.lines)
    return InvalidRequestError(f"shapes {left} and {right} do not match: {why}")


def _batch(a: Side[Any], b: Side[Any], ndims: tuple[int, int]) -> tuple[int, ...]:
    left, right = a.batch, b.batch
    try:
        return left if left == right or not right else np.broadcast_shapes(left, right)
    except ValueError:
        why = f"stacks of {left} and {right} matrices cannot be broadcast together"
        raise _mismatch(a, b, ndims, why) from None


def _check_sizes(product: Product) -> None:
    (shape, dtype, sparse), nbytes = next(iter(product.outputs.values())), product.result_bytes
    # NumPy cannot even describe an empty array whose other dimensions multiply past this.
    is_too_large = nbytes > product.max_result_bytes and product.options.out is None
    if is_too_large or (not sparse and count_of(shape) >= 2**59):
        raise TooLargeError(
            f"the result would be {' x '.join(map(str, shape))} {dtype}, {nbytes:,} bytes "
            f"({nbytes / 2**30:,.1f} GiB), and the limit is {product.max_result_bytes:,} bytes; "
            "multiply fewer rows at a time, keep only each row's top_k, or give a location as out"
        )
    _check_extents(product)


def _check_extents(product: Product) -> None:
    for side in (product.a, product.b):
        if why := side.is_huge_but_empty():
            raise TooLargeError(f"{side.name} {why}")

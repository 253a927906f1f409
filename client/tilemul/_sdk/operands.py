"""What may stand for a matrix in a call, the form in which each travels, and what comes back."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

import numpy as np
from numpy import ndarray  # `np.ndarray` is slow to look up, for a small product

from tilemul._contract.convert import convert
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.files import FileBytes, map_file
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.quantized import Quantized
from tilemul._contract.records import MatrixRecord
from tilemul._contract.sliced import Sliced
from tilemul._contract.sparse import is_sparse, to_scipy
from tilemul._contract.wire.messages import WireOperand
from tilemul._sdk.foreign import NATIVE_DTYPES, as_matrix

OperandLike: TypeAlias = Any
"""An array-like, a SciPy sparse matrix, a `Quantized`, a `Matrix`, a stored name or id, or a `PathLike`."""

FilePath: TypeAlias = str | os.PathLike[str]
Where: TypeAlias = Mapping[str, Any] | None


Out: TypeAlias = FilePath | Array | tuple[Array, Array] | Any
"""Where a result goes: a file, a location, any array with slices, or for top-k a pair of NumPy arrays."""

Axes: TypeAlias = tuple[Any, ...]
"""A pandas index, or None, for each axis. It is empty for a value that has no labels."""


class Stored:
    """An operand that is stored already."""

    _record: MatrixRecord
    _transposed: bool
    _axes: Axes = ()  # of the frame or series that it was stored from


def resolve(operand: OperandLike, name: str, dtype: Any = None) -> tuple[WireOperand, bool]:
    """What to send for an operand, and whether it is the transpose of that.

    `dtype` is the type of numbers that have none of their own, as in a list.
    """
    if type(operand) is ndarray and operand.dtype in NATIVE_DTYPES:
        return operand, False
    if isinstance(operand, Stored):
        return operand._record.id, operand._transposed
    if isinstance(operand, str | Quantized | Sliced):
        return cast(WireOperand, operand), False  # only an embedded client makes a `Sliced`
    if isinstance(operand, os.PathLike):
        return map_file(operand), False
    matrix = as_matrix(operand, name)
    if dtype is not None and isinstance(operand, list | tuple):
        # NumPy has rounded any large whole number that stood beside a float, so start from Python's own.
        exact = np.array(operand, object)
        is_plain = all(type(value) in (int, float) for value in exact.flat)
        matrix = convert(exact if is_plain else matrix, dtype, what=name)
    return matrix, False


def resolve_pair(
    a: OperandLike, b: OperandLike, a_dtype: str | None, b_dtype: str | None
) -> tuple[tuple[WireOperand, bool], tuple[WireOperand, bool]]:
    """`resolve` for both sides of a product. What stands on both is the same object, so it travels once."""
    first = resolve(a, "a", a_dtype)
    if (a is b and a_dtype == b_dtype) or (
        type(first[0]) is FileBytes and isinstance(b, os.PathLike) and a == b
    ):
        return first, first
    if type(first[0]) is Csr and _are_sparse_transposes(a, b):
        return first, (first[0], True)
    return first, resolve(b, "b", b_dtype)


def _are_sparse_transposes(a: Any, b: Any) -> bool:
    """SciPy's `.T` reads the same three arrays by columns in place of rows."""
    return (
        is_sparse(a)
        and is_sparse(b)
        and {a.format, b.format} == {"csr", "csc"}
        and a.shape == b.shape[::-1]
        and all(
            getattr(a, part).__array_interface__ == getattr(b, part).__array_interface__
            for part in ("data", "indices", "indptr")
        )
    )


def as_result(outputs: Mapping[str, AnyMatrix]) -> Any:
    """What the caller gets: an array, a number, a SciPy matrix, or top-k's two arrays."""
    if "indices" in outputs:
        return outputs["values"], outputs["indices"]
    [matrix] = outputs.values()
    if isinstance(matrix, ndarray):
        return matrix if matrix.ndim else matrix[()]
    return to_scipy(matrix) if isinstance(matrix, Csr) else matrix

"""What may stand for a matrix in a call, and the form in which each travels."""

import mmap
import os
import shutil
import stat
import tempfile
from typing import IO, Any, TypeAlias

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.errors import BadFileError
from tilemul._contract.records import MatrixRecord
from tilemul._contract.sparse import is_sparse
from tilemul._contract.wire.messages import FileBytes, WireOperand
from tilemul._sdk.foreign import as_matrix

OperandLike: TypeAlias = Any
"""An array-like, a SciPy sparse matrix, a `Matrix`, a stored name or id, or a `PathLike`."""

FilePath: TypeAlias = str | os.PathLike[str]


class Stored:
    """An operand that is on the server already."""

    _record: MatrixRecord
    _transposed: bool


def resolve(operand: OperandLike, name: str, dtype: Any = None) -> tuple[WireOperand, bool]:
    """What to send for an operand, and whether it is the transpose of that.

    `dtype` is the type of numbers that have none of their own, as in a list.
    """
    if isinstance(operand, Stored):
        return operand._record.id, operand._transposed
    if isinstance(operand, str):
        return operand, False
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
        isinstance(a, os.PathLike) and isinstance(b, os.PathLike) and a == b
    ):
        return first, first
    if _are_sparse_transposes(a, b):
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


def map_file(path: FilePath) -> FileBytes:
    """A file's bytes, which are read only as they are sent."""
    try:
        with open(path, "rb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return _mapped(file, path)
            with tempfile.TemporaryFile() as copy:  # a pipe has no length, and cannot be sent a second time
                shutil.copyfileobj(file, copy)
                copy.flush()
                return _mapped(copy, path)
    except OSError as error:
        raise BadFileError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None


def _mapped(file: IO[bytes], path: FilePath) -> FileBytes:
    if not os.fstat(file.fileno()).st_size:
        raise BadFileError(f"{os.fspath(path)!r} is empty")
    return FileBytes(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))

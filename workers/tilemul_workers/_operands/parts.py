"""Copies parts out of a stored matrix: some of its rows, or a diagonal."""

import math

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.quantized import Quantized, row_blocks
from tilemul._contract.raw import check_size
from tilemul_workers._operands.quantized import floats_of_inputs


def take_rows(matrix: AnyMatrix, rows: AnyMatrix, *, transposed: bool, max_bytes: int) -> Array | Csr:
    """The rows with these numbers, in this order. With `transposed`, the last two axes are swapped first."""
    if not isinstance(rows, np.ndarray) or rows.ndim != 1:
        raise InvalidRequestError(f"give the rows' numbers as a dense vector, not with shape {rows.shape}")
    if isinstance(matrix, np.ndarray) and transposed and matrix.ndim > 1:
        matrix, transposed = matrix.mT, False
    count = matrix.shape[-1 if transposed else 0]
    if len(outside := rows[(rows < 0) | (rows >= count)]):
        raise InvalidRequestError(f"there is no row {outside[0]} in a matrix of {count:,} rows")
    if isinstance(matrix, Quantized):
        matrix = matrix.T if transposed else matrix
        check_size(len(rows) * matrix.shape[1] * matrix.dtype.itemsize, max_bytes, "so many rows")
        return floats_of_inputs(matrix.T, rows) if matrix.transposed else matrix._outputs(rows).dequantize()
    if not isinstance(matrix, Csr):
        check_size(len(rows) * math.prod(matrix.shape[1:]) * matrix.itemsize, max_bytes, "so many rows")
        return matrix[rows]
    if transposed:
        wanted, rows = np.unique(rows, return_inverse=True)
        matrix = _columns_as_rows(matrix, wanted)
    starts, lengths = matrix.indptr[rows], matrix.indptr[rows + 1] - matrix.indptr[rows]
    indptr = np.append(0, lengths.cumsum())
    check_size(int(indptr[-1]) * (matrix.data.itemsize + matrix.indices.itemsize), max_bytes, "so many rows")
    entries = (starts - indptr[:-1]).repeat(lengths) + np.arange(indptr[-1])
    return Csr(matrix.data[entries], matrix.indices[entries], indptr, (len(rows), matrix.shape[1]))


def _quantized_diagonal(weights: Quantized, offset: int) -> Array:
    blocks = row_blocks(*weights.shape)
    pieces = [weights[block].dequantize().diagonal(offset + block.start).copy() for block in blocks]
    return np.concatenate([np.empty(0, np.float32), *pieces])


def _columns_as_rows(matrix: Csr, columns: Array) -> Csr:
    """The transpose of some columns, whose numbers rise."""
    entries = np.flatnonzero(np.isin(matrix.indices, columns))
    entries = entries[matrix.indices[entries].argsort(kind="stable")]
    indptr = np.append(matrix.indices[entries].searchsorted(columns), len(entries))
    indices = (matrix.indptr.searchsorted(entries, "right") - 1).astype(np.int32)
    return Csr(matrix.data[entries], indices, indptr, (len(columns), matrix.shape[0]))


def take_diagonal(matrix: AnyMatrix, offset: int) -> Array:
    """The entries `[i, i + offset]` as a dense vector."""
    if matrix.ndim != 2:
        raise InvalidRequestError(f"a diagonal needs two dimensions, and the shape is {matrix.shape}")
    height, width = matrix.shape
    offset = min(max(offset, -height), width)
    if isinstance(matrix, Quantized):
        return (
            _quantized_diagonal(matrix.T, -offset)
            if matrix.transposed
            else _quantized_diagonal(matrix, offset)
        )
    if not isinstance(matrix, Csr):
        return matrix.diagonal(offset).copy()
    top = max(-offset, 0)
    diagonal = np.zeros(min(height - top, width - top - offset), matrix.dtype)
    rows = np.arange(height).repeat(np.diff(matrix.indptr))
    entries = np.flatnonzero(matrix.indices == rows + offset)
    diagonal[rows[entries] - top] = matrix.data[entries]
    return diagonal

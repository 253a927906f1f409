"""From any sparse form to the canonical `Csr`, and back to SciPy.

SciPy's compiled routines trust their indices, and so do our kernels, so every index is checked here first,
with NumPy. SciPy is imported only to reorder entries, and it only ever moves their positions: it has no
16-bit floats, and its sums wrap.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError, TooLargeError

_MAX_SIZE = 2**31 - 1
# A row costs a pointer even when it is empty, so a few bytes of COO or CSC could ask for many GiB.
_FREE_ROWS = 2**26
_ROWS_PER_ENTRY = 16


def is_sparse(value: object) -> bool:
    """True for a SciPy sparse array or matrix. None can exist before SciPy is imported."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def canonical(matrix: Any, name: str = "a") -> Csr:
    """The canonical form of a SciPy sparse array or matrix, which is left as it is."""
    if matrix.ndim != 2:
        raise InvalidRequestError(
            f"{name} is sparse with shape {matrix.shape}, but a sparse operand needs two dimensions; "
            "reshape it, or make it dense with toarray()"
        )
    return _FROM_SCIPY[matrix.format](matrix, name)


def to_scipy(matrix: Csr) -> Any:
    """A `csr_array` that shares what is writable. 16-bit floats, which SciPy lacks, become float32."""
    narrow = is_float(matrix.dtype) and matrix.dtype.itemsize == 2
    data = np.require(matrix.data, np.float32 if narrow else None, ("W", "A"))
    # SciPy would widen the indices to match the pointers.
    indptr = matrix.indptr.astype(np.int32 if len(data) < 2**31 else np.int64)
    return _scipy().csr_array(
        (data, np.require(matrix.indices, None, ("W", "A")), indptr), shape=matrix.shape
    )


def dense_vector(row: Csr) -> Array:
    """The values of a matrix of one row."""
    dense = np.zeros(row.shape[1], row.dtype)
    dense[row.indices] = row.data
    return dense


def transposed(matrix: Csr) -> Csr:
    """The transpose, by a counting sort of the columns."""
    moved = _positions(matrix.indices, matrix.indptr, matrix.shape).tocsc()
    indices, indptr = moved.indices.astype(np.int32, copy=False), moved.indptr.astype(np.int64, copy=False)
    return Csr(matrix.data[moved.data], indices, indptr, (matrix.shape[1], matrix.shape[0]))


def csr_from_parts(data: Array, indices: Array, indptr: Array, shape: Any, name: str = "a") -> Csr:
    """Builds a `Csr` from compressed rows in any index width and order. Canonical parts are not copied."""
    rows, columns = _shape(shape, name)
    data = _values(data, name)
    indices = _indices(indices, len(data), columns, f"{name}.indices")
    indptr = _pointers(indptr, rows, len(data), name)
    if _run_starts(indices, indptr, np.greater).all():
        return Csr(data, indices, indptr, (rows, columns))
    moved = _positions(indices, indptr, (rows, columns)).sorted_indices()
    data, indices = data[moved.data], moved.indices.astype(np.int32, copy=False)
    starts = np.flatnonzero(_run_starts(indices, indptr, np.not_equal))
    if len(starts) < len(data):
        data, indices = _sum_runs(data, starts, name), indices[starts]
        indptr = np.searchsorted(starts, indptr).astype(np.int64, copy=False)
    return Csr(data, indices, indptr, (rows, columns))


def csr_from_columns(data: Array, indices: Array, indptr: Array, shape: Any, name: str = "a") -> Csr:
    """Builds a `Csr` from compressed columns (CSC)."""
    rows, columns = _shape(shape, name)
    _admit_rows(rows, data.size, name)
    return transposed(csr_from_parts(data, indices, indptr, (columns, rows), name))


def csr_from_entries(data: Array, row: Array, col: Array, shape: Any, name: str = "a") -> Csr:
    """Builds a `Csr` from entries with their coordinates (COO)."""
    rows, columns = _shape(shape, name)
    _admit_rows(rows, data.size, name)
    data = _values(data, name)
    row, col = _indices(row, len(data), rows, f"{name}.row"), _indices(col, len(data), columns, f"{name}.col")
    # With each entry in a row of its own, the transpose lists the entries of every row: a counting sort.
    by_row = _positions(row, np.arange(len(data) + 1), (len(data), rows)).tocsc()
    return csr_from_parts(data[by_row.data], col[by_row.data], by_row.indptr, (rows, columns), name)


def csr_from_blocks(data: Array, indices: Array, indptr: Array, shape: Any, name: str = "a") -> Csr:
    """Builds a `Csr` from compressed rows of dense blocks (BSR)."""
    rows, columns = _shape(shape, name)
    if data.ndim != 3 or 0 in data.shape[1:] or rows % data.shape[1] or columns % data.shape[2]:
        raise InvalidRequestError(f"{name}.data must be blocks that tile the matrix; it is {data.shape}")
    count, height, width = data.shape
    left = _indices(indices, count, columns // width, f"{name}.indices") * width
    indptr = _pointers(indptr, rows // height, count, name)
    top = np.repeat(np.arange(0, rows, height), np.diff(indptr))
    block, down, across = np.indices(data.shape).reshape(3, -1)
    return csr_from_entries(data.ravel(), top[block] + down, left[block] + across, (rows, columns), name)


def csr_from_diagonals(data: Array, offsets: Array, shape: Any, name: str = "a") -> Csr:
    """Builds a `Csr` from diagonals (DIA). Their zeros are filler, as in SciPy, and are not stored."""
    rows, columns = _shape(shape, name)
    if data.ndim != 2 or offsets.shape != data.shape[:1] or offsets.dtype.kind != "i":
        raise InvalidRequestError(f"{name}.offsets must hold one signed integer for each row of {name}.data")
    diagonal, col = np.nonzero(data[:, :columns])
    row = col - offsets.astype(np.int64).clip(-rows, columns)[diagonal]
    inside = (row >= 0) & (row < rows)
    return csr_from_entries(data[diagonal, col][inside], row[inside], col[inside], (rows, columns), name)


def _shape(shape: Any, name: str) -> tuple[int, int]:
    sizes = np.asarray(shape)
    if sizes.shape != (2,) or sizes.dtype.kind not in "iu" or sizes.min() < 0 or sizes.max() > _MAX_SIZE:
        raise InvalidRequestError(f"{name}.shape must be two whole numbers from 0 to {_MAX_SIZE:,}")
    return int(sizes[0]), int(sizes[1])


def _admit_rows(rows: int, count: int, name: str) -> None:
    if rows > max(_FREE_ROWS, _ROWS_PER_ENTRY * count):
        raise TooLargeError(
            f"{name}.shape claims {rows:,} rows for {count:,} entries, and their pointers alone would take "
            f"{8 * rows:,} bytes; drop the empty rows, or give the transpose"
        )


def _values(data: Array, name: str) -> Array:
    if data.ndim != 1:
        raise InvalidRequestError(f"{name}.data must be a vector; it has shape {data.shape}")
    return np.require(data, supported_dtype(data.dtype, f"{name}.data"), ("C", "A"))


def _whole_numbers(array: Array, count: int, field: str) -> None:
    if array.shape != (count,):
        raise InvalidRequestError(f"{field} must be a vector of {count:,} values; it has shape {array.shape}")
    if count and array.dtype.kind not in "iu":
        raise InvalidRequestError(f"{field} must hold integers, not {array.dtype.name}")


def _indices(indices: Array, count: int, size: int, field: str) -> Array:
    _whole_numbers(indices, count, field)
    if not count:
        return np.empty(0, np.int32)
    for extreme in (int(indices.min()), int(indices.max())):
        if not 0 <= extreme < size:
            raise InvalidRequestError(f"{field} holds {extreme}; an index must be from 0 to below {size}")
    return np.require(indices, np.int32, ("C", "A"))


def _pointers(indptr: Array, rows: int, count: int, name: str) -> Array:
    _whole_numbers(indptr, rows + 1, f"{name}.indptr")
    if (falls := indptr[1:] < indptr[:-1]).any():
        raise InvalidRequestError(f"{name}.indptr must never fall, but does at position {falls.argmax() + 1}")
    if indptr[0] != 0 or indptr[-1] != count:
        raise InvalidRequestError(
            f"{name}.indptr must run from 0 to {count}, the length of {name}.data; "
            f"it runs from {indptr[0]} to {indptr[-1]}"
        )
    return np.require(indptr, np.int64, ("C", "A"))


def _run_starts(indices: Array, indptr: Array, compare: np.ufunc) -> Array:
    """Marks each entry that is first in its row, or for which `compare` holds against the index before."""
    starts = np.ones(len(indices) + 1, bool)
    compare(indices[1:], indices[:-1], out=starts[1:-1])
    starts[indptr] = True
    return starts[:-1]


def _sum_runs(data: Array, starts: Array, name: str) -> Array:
    """Sums each run, in the data's type if every sum fits it, and otherwise in the next that they do."""
    if is_float(data.dtype):
        with np.errstate(over="ignore", invalid="ignore"):
            sums = np.add.reduceat(data.astype(np.float64), starts)
            narrowed = (sums.astype(dtype) for dtype in (data.dtype, np.float32, np.float64))
            return next(fit for fit in narrowed if (np.isinf(fit) == np.isinf(sums)).all())
    bound = max(-int(data.min()), int(data.max())) * int(np.diff(starts, append=len(data)).max())
    sums = np.add.reduceat(data.astype(np.int64 if bound < 2**63 else object), starts)
    own = "uint8" if data.dtype.kind == "b" else data.dtype.name
    for dtype in (DTYPES[wider] for wider in (own, "int16", "int32", "int64")):
        if np.iinfo(dtype).min <= int(sums.min()) and int(sums.max()) <= np.iinfo(dtype).max:
            return sums.astype(dtype)
    raise InvalidRequestError(f"{name}.data has duplicate entries whose sum does not fit in 64 bits")


def _scipy() -> Any:
    import scipy.sparse

    return scipy.sparse


def _positions(indices: Array, indptr: Array, shape: tuple[int, int]) -> Any:
    """A SciPy matrix of this checked structure, in which each entry's value is its position."""
    width = np.int32 if len(indices) <= _MAX_SIZE else np.int64
    parts = (np.arange(len(indices), dtype=width), indices, indptr.astype(width, copy=False))
    return _scipy().csr_array(parts, shape=shape)


def _from_lists(matrix: Any, name: str) -> Csr:
    lengths = [len(row) for row in matrix.rows]
    if lengths != [len(row) for row in matrix.data]:
        raise InvalidRequestError(f"{name}.rows and {name}.data must hold lists of the same lengths")
    data = np.array(list(itertools.chain.from_iterable(matrix.data)), matrix.dtype)
    indices = np.array(list(itertools.chain.from_iterable(matrix.rows)))
    return csr_from_parts(data, indices, np.cumsum([0, *lengths]), matrix.shape, name)


def _from_keys(matrix: Any, name: str) -> Csr:
    row, col = np.array(list(matrix.keys())).reshape(-1, 2).T
    return csr_from_entries(np.array(list(matrix.values()), matrix.dtype), row, col, matrix.shape, name)


_FROM_SCIPY: dict[str, Callable[[Any, str], Csr]] = {
    "csr": lambda x, name: csr_from_parts(x.data, x.indices, x.indptr, x.shape, name),
    "csc": lambda x, name: csr_from_columns(x.data, x.indices, x.indptr, x.shape, name),
    "bsr": lambda x, name: csr_from_blocks(x.data, x.indices, x.indptr, x.shape, name),
    "coo": lambda x, name: csr_from_entries(x.data, x.row, x.col, x.shape, name),
    "dia": lambda x, name: csr_from_diagonals(x.data, x.offsets, x.shape, name),
    "lil": _from_lists,
    "dok": _from_keys,
}

"""Handles on stored matrices."""

import math
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tilemul._contract.dtypes import Array, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.records import MatrixRecord
from tilemul._http.transport import blocking
from tilemul._sdk import arguments
from tilemul._sdk.backend import Backend
from tilemul._sdk.operands import Axes, FilePath, OperandLike, Stored
from tilemul._sdk.pandas_operator import take_matmul_from_pandas
from tilemul._sdk.remote import Remote

_NO_OPTIONS: Mapping[str, Any] = {}


class _BaseMatrix(Stored):
    __iter__ = None  # or Python would fetch the rows one by one, for any library that takes it for a list

    def __init__(
        self, backend: Backend, record: MatrixRecord, transposed: bool = False, axes: Axes = ()
    ) -> None:
        self._backend, self._record, self._transposed, self._axes = backend, record, transposed, axes
        take_matmul_from_pandas(Stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (type(self), self._backend.pickled_matrix(self._record), self._transposed, self._axes)

    def __copy__(self, _: object = None) -> Self:
        """A handle never changes."""
        return self

    __deepcopy__ = __copy__

    @classmethod
    def _if_stored(cls, backend: Backend, result: Any) -> Any:
        """A product's result as the caller gets it."""
        return cls(backend, result) if isinstance(result, MatrixRecord) else result

    @property
    def id(self) -> str:
        """The content's id. The handle keeps to it, even if the name moves."""
        return self._record.id

    @property
    def name(self) -> str | None:
        return self._record.name

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._record.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed else shape

    @property
    def ndim(self) -> int:
        return len(self._record.shape)

    @property
    def dtype(self) -> DType:
        return supported_dtype(self._record.dtype)

    @property
    def sparse(self) -> bool:
        return self._record.sparse

    @property
    def bits(self) -> int | None:
        """4 or 8 for quantized weights, and otherwise None."""
        return self._record.bits

    @property
    def group_size(self) -> int | None:
        """How many quantized weights share a scale. None for a whole row."""
        return self._record.group_size

    @property
    def nbytes(self) -> int:
        return self._record.nbytes

    @property
    def nnz(self) -> int:
        """The number of stored entries, as in SciPy: zeros count if they are stored, as dense ones are."""
        if not self.sparse:
            return math.prod(self.shape)
        indptr_bytes, index_bytes = 8 * (self._record.shape[0] + 1), 4  # see `Csr`
        return (self.nbytes - indptr_bytes) // (self.dtype.itemsize + index_bytes)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader skipped in the file that this came from, such as a header row."""
        return tuple(self._record.notes)

    @property
    def T(self) -> Self:
        """A view of the matrix with its last two axes swapped. Nothing is copied or sent."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _transposed=self.ndim >= 2 and not self._transposed)
        return twin

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """A handle is always true, even without rows."""
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # SciPy's `sparse @ x` gives way to `x` only if NumPy sees it as one opaque object.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("scipy.sparse._"):
            opaque = np.empty((), object)
            opaque[()] = self
            return opaque
        raise TypeError("a stored matrix stays where it is; multiply with matmul() or @, or download() it")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BaseMatrix) and (self.id, self._transposed) == (other.id, other._transposed)

    def __hash__(self) -> int:
        return hash((self.id, self._transposed))

    def __repr__(self) -> str:
        label = repr(self.name or self.id) + (".T" if self._transposed else "")
        return f"<{type(self).__name__} {label} {self.shape} {self._record.type_text}>"


def _loaded(
    kind: type[_BaseMatrix], stored: tuple[Backend, MatrixRecord], transposed: bool, axes: Axes
) -> Any:
    return kind(*stored, transposed, axes)


class AsyncMatrix(_BaseMatrix):
    """`Matrix` for an `AsyncClient`.

    y = await (x @ w)
    """

    _backend: Remote
    __array_ufunc__ = None  # NumPy leaves `array @ matrix` to a right operand that says this

    async def __matmul__(self, other: OperandLike) -> Array:
        result: Array = await self._backend.matmul(self, other, _NO_OPTIONS, None, False)
        return result

    async def __rmatmul__(self, other: OperandLike) -> Array:
        result: Array = await self._backend.matmul(other, self, _NO_OPTIONS, None, False)
        return result

    dot = __matmul__

    async def __getitem__(self, rows: Any) -> Any:
        """Fetch some rows, by a number, a slice, numbers or bools. `w.T[columns]` fetches columns."""
        numbers = arguments.row_numbers(rows, len(self))
        if self.sparse and numbers.ndim > 1:
            raise InvalidRequestError(f"a sparse matrix takes a flat list of rows, not shape {numbers.shape}")
        taken = await self._backend.take_rows(self.id, numbers.ravel(), self._transposed)
        if numbers.ndim > 1:
            return taken.reshape(numbers.shape + taken.shape[1:])
        return taken if numbers.ndim else taken[0]

    async def diagonal(self, offset: int = 0) -> Array:
        """Fetch the entries `[i, i + offset]`, as a dense vector."""
        if not isinstance(offset, int | np.integer):
            raise InvalidRequestError(f"offset must be a whole number, not {repr(offset)[:40]}")
        return await self._backend.take_diagonal(self.id, -int(offset) if self._transposed else int(offset))

    async def download(self, out: FilePath | None = None, *, progress: bool = False) -> Any:
        """Fetch the array, SciPy matrix or `Quantized`. With `out`, stream to that path and return it."""
        return await self._backend.download(self._record, self._transposed, out, progress)

    async def delete(self) -> None:
        """Delete this name, and the content with its last name. A name that has moved on is left alone."""
        name, now = self._record.name, await self._backend.find_matrix(self.id)
        await self._backend.delete_matrix(name if name and name in now.names else self.id)


class Matrix(_BaseMatrix):
    """A stored matrix, from `put` or `matrix`.

    y = x @ w
    values, vectors = scipy.sparse.linalg.eigsh(w)
    """

    def __matmul__(self, other: OperandLike) -> Array:
        """Compute `self @ other`."""
        result: Array = self._backend.multiply(self, other, _NO_OPTIONS)
        return result

    def __rmatmul__(self, other: OperandLike) -> Array:
        result: Array = self._backend.multiply(other, self, _NO_OPTIONS)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Serves `np.matmul`, and through it `array @ matrix`."""
        if ufunc is not np.matmul or method != "__call__":
            return NotImplemented
        if not keywords:
            return self._backend.multiply(inputs[0], inputs[1], _NO_OPTIONS)
        if keywords.keys() != {"out"} or not isinstance(out := keywords["out"][0], np.ndarray):
            raise TypeError("with a stored matrix, np.matmul takes only an array as out=; use tilemul.matmul")
        result = self._backend.multiply(inputs[0], inputs[1], _NO_OPTIONS)
        if out.shape != result.shape:
            raise InvalidRequestError(f"out has shape {out.shape}, and the product has {result.shape}")
        np.copyto(out, result)
        return out

    dot = __matmul__
    __getitem__ = blocking(AsyncMatrix.__getitem__)
    diagonal = blocking(AsyncMatrix.diagonal)
    download = blocking(AsyncMatrix.download)
    delete = blocking(AsyncMatrix.delete)

    # With `shape` and `dtype`, these make SciPy's solvers take it for a LinearOperator.

    def matvec(self, x: OperandLike) -> Array:
        """Compute `self @ x`."""
        return self.dot(x)

    def rmatvec(self, x: OperandLike) -> Array:
        """Compute `self.T @ x`."""
        return self.T.dot(x)

    matmat, rmatmat = matvec, rmatvec

    def as_linear_operator(self) -> Any:
        """A SciPy `LinearOperator` whose block products are one call each, and not one a column.

        values, vectors = scipy.sparse.linalg.lobpcg(w.as_linear_operator(), start)
        """
        from scipy.sparse.linalg import LinearOperator

        if self.ndim != 2:
            raise InvalidRequestError(
                f"a linear operator needs two dimensions, and the shape is {self.shape}"
            )
        # SciPy's solvers work in the operator's type, and have none narrower than float32.
        dtype = np.promote_types(
            np.float32 if self.dtype.itemsize == 2 and is_float(self.dtype) else self.dtype, np.float32
        )
        return LinearOperator(self.shape, self.matvec, self.rmatvec, self.matmat, dtype, self.rmatmat)

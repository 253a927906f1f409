"""Handles on stored matrices."""

import sys
from typing import Any, Self

import numpy as np

from tilemul._contract.dtypes import Array, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.records import MatrixRecord
from tilemul._http.blocking import finish
from tilemul._http.channel import Channel
from tilemul._sdk.calls import matrices, products
from tilemul._sdk.operands import FilePath, OperandLike, Stored
from tilemul._sdk.pandas_operator import take_matmul_from_pandas


class _BaseMatrix(Stored):
    # NumPy leaves `array @ matrix` to a right operand that says this.
    __array_ufunc__ = None

    def __init__(self, channel: Channel, record: MatrixRecord, transposed: bool = False) -> None:
        self._channel = channel
        self._describe(record, transposed)

    def _describe(self, record: MatrixRecord, transposed: bool) -> None:
        self._record, self._transposed = record, transposed
        take_matmul_from_pandas(Stored)

    @classmethod
    def _if_stored(cls, channel: Channel, result: Any) -> Any:
        """A product's result as the caller gets it."""
        return cls(channel, result) if isinstance(result, MatrixRecord) else result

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
    def nbytes(self) -> int:
        return self._record.nbytes

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader skipped in the file that this came from, such as a header row."""
        return tuple(self._record.notes)

    @property
    def T(self) -> Self:
        """The same content with its last two axes swapped. Nothing is copied or sent."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _transposed=self.ndim >= 2 and not self._transposed)
        return twin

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
        return f"<{type(self).__name__} {label} {self.shape} {'sparse ' * self.sparse}{self.dtype.name}>"


class Matrix(_BaseMatrix):
    """A stored matrix, from `put` or `matrix`.

    y = x @ w
    values, vectors = scipy.sparse.linalg.eigsh(w)
    """

    def __matmul__(self, other: OperandLike) -> Array:
        return self._product(self, other)

    def __rmatmul__(self, other: OperandLike) -> Array:
        return self._product(other, self)

    def _product(self, a: OperandLike, b: OperandLike) -> Array:
        result: Array = self._multiply(a, b)
        return result

    def _multiply(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        out: FilePath | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """`matmul`, wherever this matrix is."""
        result = finish(products.matmul(self._channel, a, b, options, out, progress))
        return Matrix._if_stored(self._channel, result)

    # With `shape` and `dtype`, these make SciPy's solvers take it for a LinearOperator.

    def matvec(self, x: OperandLike) -> Array:
        """`self @ x`."""
        return self._product(self, x)

    def rmatvec(self, x: OperandLike) -> Array:
        """`self.T @ x`."""
        return self._product(self.T, x)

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

    def download(self, out: FilePath | None = None, *, progress: bool = False) -> Any:
        """The array, or a SciPy sparse array. With `out` it streams to that file, and gives its path."""
        return finish(matrices.download(self._channel, self._record, self._transposed, out, progress))

    def delete(self) -> None:
        """Delete this name, and the content with its last name. A name that has moved on is left alone."""
        finish(matrices.delete_pinned(self._channel, self._record))


class AsyncMatrix(_BaseMatrix):
    """`Matrix` for an `AsyncClient`.

    y = await (x @ w)
    """

    async def __matmul__(self, other: OperandLike) -> Array:
        return await self._product(self, other)

    async def __rmatmul__(self, other: OperandLike) -> Array:
        return await self._product(other, self)

    async def _product(self, a: OperandLike, b: OperandLike) -> Array:
        result: Array = await products.matmul(self._channel, a, b, {}, None, False)
        return result

    async def download(self, out: FilePath | None = None, *, progress: bool = False) -> Any:
        """As `Matrix.download`."""
        return await matrices.download(self._channel, self._record, self._transposed, out, progress)

    async def delete(self) -> None:
        """As `Matrix.delete`."""
        await matrices.delete_pinned(self._channel, self._record)

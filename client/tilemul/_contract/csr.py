"""The one form in which sparse matrices are hashed, sent, stored and multiplied."""

from dataclasses import dataclass

from tilemul._contract.dtypes import Array, DType


@dataclass(frozen=True, eq=False)
class Csr:
    """Canonical compressed sparse rows: checked, sorted within each row, and without duplicates.

    Whoever holds one may trust it, so build it only from checked parts. Stored zeros are kept.
    """

    data: Array
    indices: Array  # int32, so neither dimension may reach 2**31
    indptr: Array  # int64
    shape: tuple[int, int]

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return 2

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes

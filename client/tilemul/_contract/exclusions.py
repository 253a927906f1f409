"""The option `exclude`: a matrix of the product's shape, or a list of column numbers for each row.

Lists of equal length look like a dense matrix, and only the product's shape tells the two apart. So they stay
an array until `for_product`. Other lists become a `Csr` at once, which is as wide as any can be.
"""

import array
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import canonical, csr_from_parts

_ANY_WIDTH = 2**31 - 1


def _are_column_numbers(values: Array) -> bool:
    if values.dtype.kind not in "iuf" or values.min(initial=0) < 0:
        return False
    return bool(float(values.max(initial=0)) < _ANY_WIDTH and (values == np.trunc(values)).all())


def _pattern(indices: Array, indptr: Array, width: int) -> Csr:
    return csr_from_parts(np.ones(len(indices), bool), indices, indptr, (len(indptr) - 1, width), "exclude")


def _non_zeros(dense: Array) -> Csr:
    rows, columns = np.nonzero(dense)
    return _pattern(columns, np.searchsorted(rows, np.arange(len(dense) + 1)), dense.shape[1])


def from_lists(lists: Iterable[Any]) -> Csr:
    """Reads a list, set or array of column numbers for each row."""
    indices, indptr = array.array("q"), array.array("q", [0])
    for row, given in enumerate(lists):
        columns = np.asarray(list(given) if isinstance(given, set | frozenset) else given)
        if columns.ndim != 1 or not _are_column_numbers(columns):
            raise InvalidRequestError(
                f"row {row} of exclude must list column numbers, from 0 up, and is {repr(given)[:40]}"
            )
        indices.frombytes(columns.astype(np.int64).tobytes())
        indptr.append(len(indices))
    return _pattern(np.asarray(indices), np.asarray(indptr), _ANY_WIDTH)


def from_scipy(given: Any) -> Csr:
    """Reads a sparse matrix or vector. Bools stay bools, though duplicates are summed."""
    matrix = canonical(given if given.ndim == 2 else given.reshape(1, -1), "exclude")
    return replace(matrix, data=matrix.data != 0) if given.dtype == bool else matrix


def from_array(given: Array) -> Csr | Array:
    """Reads a matrix. One that may list column numbers stays an array; one that is mostly zeros does not."""
    is_mask = given.shape[1] > 2 and 2 * np.count_nonzero(given) < given.size
    return _non_zeros(given) if is_mask or not _are_column_numbers(given) else given.astype(np.int32)


def for_product(exclude: Csr | Array, rows: int, columns: int) -> Csr:
    """The excluded entries as a matrix of the product's shape."""
    if exclude.shape == (rows, columns):
        if isinstance(exclude, Csr):
            return exclude
        if columns > 2 and rows and (np.sort(exclude) == np.arange(columns)).all():
            raise InvalidRequestError(
                "option 'exclude' may be a matrix of the product's shape, or may list every column for each "
                "row; give bools for a matrix, or sets for column numbers"
            )
        return _non_zeros(exclude)
    if not isinstance(exclude, Csr):
        indptr = np.arange(len(exclude) + 1) * exclude.shape[1]
        exclude = _pattern(exclude.ravel(), indptr, _ANY_WIDTH)
    if exclude.shape[1] != _ANY_WIDTH:
        raise InvalidRequestError(
            f"option 'exclude' has shape {exclude.shape}, and the product has {(rows, columns)}; "
            "give a matrix of that shape, or a list of column numbers from 0 up for each row"
        )
    if exclude.shape[0] != rows:
        raise InvalidRequestError(
            f"option 'exclude' lists columns for {exclude.shape[0]:,} rows, and the product has {rows:,}; "
            "give a list for each row, or use 'allow' for columns that no row may return"
        )
    if (last := int(exclude.indices.max(initial=-1))) >= columns:
        raise InvalidRequestError(f"option 'exclude' lists column {last}, and the product has {columns:,}")
    return Csr(exclude.data, exclude.indices, exclude.indptr, (rows, columns))

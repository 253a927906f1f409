"""Which scores may be returned: `allow`, `exclude` and `pairs`, as rules for each row of a result."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array


@dataclass(frozen=True, eq=False)
class Mask:
    """A score must pass every rule that is set. `allowed` is the specification of `_c/multiply/mask.c`."""

    allow: tuple[Array | None, ...] = (None,)  # bools, one a column
    allow_of_row: Array | None = None  # which of those each row heeds; without it, the first
    exclude: Csr | None = None  # its stored entries are ruled out, but for a bool's False
    start: Array | None = None  # for each row, its first column that is not ruled out
    skip: Array | None = None  # for each row, one more column that is
    picked: Array | None = None  # if the product has only some columns: those, as `exclude` numbers them

    def part(self, rows: slice, columns: slice) -> "Mask":
        """The mask of a tile. Its `exclude` lists only what is ruled out, and perhaps columns outside it."""
        allows, own = self.allow, None if self.allow_of_row is None else self.allow_of_row[rows]
        if own is not None and 0 < len(own) < len(allows):  # a worker or a GPU is sent only those in use
            used, own = np.unique(own, return_inverse=True)
            allows = tuple(allows[at] for at in used.tolist())
        return Mask(
            tuple(None if allow is None else allow[columns] for allow in allows),
            own,
            None if self.exclude is None else self._excluded(self.exclude, rows, columns),
            None if self.start is None else self.start[rows] - columns.start,
            None if self.skip is None else self.skip[rows] - columns.start,
        )

    def whole(self, rows: int, columns: int) -> "Mask":
        """The mask of a tile that covers all of a product of this size."""
        return self if self.exclude is None else self.part(slice(0, rows), slice(0, columns))

    def _excluded(self, exclude: Csr, rows: slice, columns: slice) -> Csr:
        indptr = exclude.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        indices, indptr = exclude.indices[entries], indptr - indptr[0]
        counts = exclude.data[entries] != 0 if exclude.dtype == bool else np.ones(len(indices), bool)
        if self.picked is not None:
            indices = _positions(indices, self.picked)
            counts &= indices >= 0
        if not counts.all():
            indices, indptr = indices[counts], np.append(0, counts.cumsum())[indptr]
        shape = len(indptr) - 1, columns.stop - columns.start
        return Csr(np.ones(len(indices), bool), (indices - columns.start).astype(np.int32), indptr, shape)

    def allowed(self, rows: int, columns: int) -> Array:
        """A bool for each score of a tile's mask."""
        choices = np.array([np.ones(columns, bool) if allow is None else allow for allow in self.allow])
        allowed: Array = choices[np.zeros(rows, int) if self.allow_of_row is None else self.allow_of_row]
        if self.start is not None:
            allowed &= np.arange(columns) >= self.start[:, None]
        if self.skip is not None:
            allowed &= np.arange(columns) != self.skip[:, None]
        if self.exclude is not None:
            row, column = np.repeat(np.arange(rows), np.diff(self.exclude.indptr)), self.exclude.indices
            inside = (column >= 0) & (column < columns)
            allowed[row[inside], column[inside]] = False
        return allowed

    def rules_out(self, top: int, bottom: int, right: int) -> bool:
        """Whether these rows all begin at or after this column, so that a tile there need not run."""
        return self.start is not None and bool(self.start[top:bottom].min() >= right)

    def over(self, picked: Array) -> "Mask":
        """The mask of a product that has only these columns."""
        start = None if self.start is None else np.searchsorted(picked, self.start)
        skip = None if self.skip is None else _positions(self.skip, picked)
        return dataclasses.replace(
            self,
            allow=tuple(x if x is None else x[picked] for x in self.allow),
            start=start,
            skip=skip,
            picked=picked,
        )


def _positions(columns: Array, picked: Array) -> Array:
    """Where each column stands among the picked ones, or -1."""
    positions = np.searchsorted(picked, columns)
    return np.where(np.append(picked, -1)[positions] == columns, positions, -1)


def stacked(masks: Sequence[Mask | None], heights: Sequence[int], columns: int) -> Mask | None:
    """One mask for several requests' rows, one under another."""
    if not any(masks):
        return None
    parts = [
        (mask or Mask()).part(slice(0, rows), slice(0, columns))
        for mask, rows in zip(masks, heights, strict=True)
    ]

    def joined(arrays: Sequence[Array | None], absent: int) -> Array | None:
        if all(array is None for array in arrays):
            return None
        return np.concatenate(
            [np.full(rows, absent) if x is None else x for x, rows in zip(arrays, heights, strict=True)]
        )

    exclude = None
    counts = joined([np.diff(part.exclude.indptr) if part.exclude else None for part in parts], 0)
    if counts is not None:
        indices = np.concatenate([part.exclude.indices for part in parts if part.exclude])
        exclude = Csr(
            np.ones(len(indices), bool), indices, np.append(0, counts.cumsum()), (sum(heights), columns)
        )
    firsts = np.repeat(np.cumsum([0, *(len(part.allow) for part in parts[:-1])]), heights)
    own = joined([part.allow_of_row for part in parts], 0)
    return Mask(
        tuple(allow for part in parts for allow in part.allow),
        firsts if own is None else firsts + own,
        exclude,
        joined([part.start for part in parts], 0),
        joined([part.skip for part in parts], -1),
    )

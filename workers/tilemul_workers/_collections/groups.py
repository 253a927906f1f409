"""`group_by`: the best values of a field, each with its best rows, from rankings of rows.

A first ranking seldom holds them all. The next is over the rows that may still count, and so on. So a group's
later rows are found however far down they rank.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.fields import field_runs
from tilemul_workers._collections.keys import value_key
from tilemul_workers._collections.segment import IdIndex, LabelledRows
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._ops.mask import Mask

_MOST_FIELDS = 4  # whose codes a segment or a snapshot keeps
_CODES = 2**63 - 2  # so that a code and the next number fit an int64
_GROWTH, _MOST_DEPTH = 8, 1 << 16

Rank: TypeAlias = Callable[[int, Mask], tuple[Array, Array]]
"""Ranks one query's rows to a depth, within a mask. It gives scores and positions, padded with -1."""


def _code(value: Any) -> int:
    """A value's hash, which is 0 only for None. A list or an object is one value."""
    if value is None:
        return 0
    is_scalar = not isinstance(value, list | dict)
    return hash(value_key(value) if is_scalar else json.dumps(value, sort_keys=True)) % _CODES + 1


def _distinct(values: list[Any]) -> Any:
    """The group of a row that has several values: their one value if all are equal, or else a sorted list."""
    distinct = {_code(value): value for value in values}.values()
    return values[0] if len(distinct) == 1 else sorted(distinct, key=json.dumps)


def _index_of(rows: LabelledRows, field: str) -> IdIndex:
    if (index := rows.known_groups.get(field)) is None:
        runs = field_runs(rows, field, join=_distinct)
        codes = [np.fromiter(map(_code, run), np.int64, len(run)) for run in runs]
        index = IdIndex.of(np.concatenate(codes))
        rows.known_groups = dict([*rows.known_groups.items(), (field, index)][-_MOST_FIELDS:])
    return index


def _revised_index_of(part: Part, field: str) -> IdIndex:
    if not part.revisions.touch(field):
        return _index_of(part.segment, field)
    known = part.revisions.known_groups
    if (index := known.get(field)) is None:
        codes = _index_of(part.segment, field).by_row()
        for run in part.revisions.runs:
            codes[run.labels.offsets] = _index_of(run, field).by_row()
        if len(known) >= _MOST_FIELDS:
            known.clear()
        index = known[field] = IdIndex.of(codes)
    return index


class Grouping(NamedTuple):
    """A snapshot's rows by their value of one field."""

    codes: Array  # for each position
    has_value: Array | None  # None: all have
    indexes: list[tuple[IdIndex, int]]  # each part's, and its first position

    @classmethod
    def of(cls, snapshot: Snapshot, field: str) -> "Grouping":
        known: dict[str, Grouping] = snapshot.derived.get(cls, {})
        if (grouping := known.get(field)) is None:
            indexes = [_revised_index_of(part, field) for part in snapshot.parts]
            codes = np.concatenate([index.by_row() for index in indexes])
            grouping = cls(
                codes, None if codes.all() else codes != 0, list(zip(indexes, snapshot.edges, strict=False))
            )
            snapshot.derived[cls] = dict([*known.items(), (field, grouping)][-_MOST_FIELDS:])
        return grouping

    def within(self, mask: Mask | None) -> Mask | None:
        """The mask of one search, without the rows that have no value."""
        if self.has_value is None:
            return mask
        [allow] = (mask := mask or Mask()).allow
        return dataclasses.replace(mask, allow=(self.has_value if allow is None else allow & self.has_value,))

    def marks(self, codes: list[int]) -> Array:
        """Marks the positions that have one of these values."""
        marks, bounds = np.zeros(len(self.codes), bool), np.array([codes, [x + 1 for x in codes]], np.int64)
        for index, edge in self.indexes:
            spans = zip(*index.hashes.searchsorted(bounds).tolist(), strict=True)
            if rows := [index.rows[start:stop] for start, stop in spans if start < stop]:
                marks[edge:].put(np.concatenate(rows), True)
        return marks


class Groups:
    """One query's groups so far: `skipped` that are only counted, then `k` of up to `size` rows."""

    def __init__(self, grouping: Grouping, skipped: int, k: int, size: int) -> None:
        self._grouping, self._skipped, self._wanted, self._size = grouping, skipped, skipped + k, size
        self._rows: dict[int, list[tuple[Any, int]]] = {}
        self._open: set[int] = set()  # those that have room

    def hits(self) -> list[tuple[Any, int]]:
        """Each row's score and position, with a group's rows side by side."""
        return [hit for rows in self._rows.values() for hit in rows]

    def take(self, scores: Array, positions: Array) -> int:
        """Takes what counts from the next rows, best first. Returns how many rows there were."""
        rows, open_codes, positions = self._rows, self._open, positions[positions >= 0]
        hits = zip(scores.tolist(), positions.tolist(), strict=False)
        for code, hit in zip(self._grouping.codes[positions].tolist(), hits, strict=True):
            if code not in rows and len(rows) < self._wanted:
                if len(rows) >= self._skipped:
                    open_codes.add(code)
                rows[code] = []
            if code in open_codes:
                rows[code].append(hit)
                if len(rows[code]) == self._size:
                    open_codes.remove(code)
        return len(positions)

    def fill(self, first: tuple[Array, Array], depth: int, mask: Mask, rank: Rank) -> None:
        """Fills the groups from a first ranking of `depth` rows, and from as many more as they need."""
        ranked = first
        while self.take(*ranked) == depth and (self._open or len(self._rows) < self._wanted):
            if len(self._rows) < self._wanted:
                allow = ~self._grouping.marks([code for code in self._rows if code not in self._open])
            else:
                allow = self._grouping.marks(list(self._open))
            allow[[position for _, position in self.hits()]] = False
            if mask.allow[0] is not None:
                allow &= mask.allow[0]
            depth = max(depth, min(depth * _GROWTH, _MOST_DEPTH))
            ranked = rank(depth, dataclasses.replace(mask, allow=(allow,)))

    def fill_fused(self, first: tuple[Array, Array], depth: int, mask: Mask, rank: Rank) -> None:
        """`fill` for a fused ranking. Its scores depend on the mask, so it starts again, twice as deep."""
        ranked, existing = first, None
        while self.take(*ranked) >= depth and len(self._rows) < self._wanted:
            codes = self._grouping.codes
            existing = existing or len(np.unique(codes[mask.allowed(1, len(codes))[0]]))
            if len(self._rows) == existing:
                return
            self._rows, self._open, depth = {}, set(), 2 * depth
            ranked = rank(depth, mask)

"""The metadata of some rows, indexed so that a filter becomes a mask with no Python for each row.

The distinct keys (see `keys`) lie sorted in one buffer, and beside each are the rows that hold it. A
field's keys are adjacent, by type and then by value, and make its column. A value costs four bytes, and a
distinct one its key and about eight more. A field that a row lacks costs nothing.
"""

import bisect
import functools
import heapq
import itertools
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.filters import Filter, TextTest
from tilemul_workers._collections.keys import Field, KeyRange, index_key, meaning_keys
from tilemul_workers._machine.locks import RLock

_BUILD_ROWS = 1 << 16  # indexed at once: sorting their keys holds the GIL
_CACHE_BYTES_PER_ROW = 16  # 128 masks, at a bit a row
_LEAST_CACHE_BYTES = 64 << 10

LookUp: TypeAlias = Callable[[Filter, Array], Array]
"""Marks the rows that meet a condition on ids or long texts. Only its marks of the candidates count."""


@dataclass(frozen=True, eq=False)
class _Index:
    """An inverted index: key i is `text[bounds[i]:bounds[i + 1]]`, in `rows[starts[i]:starts[i + 1]]`."""

    length: int
    text: bytes
    bounds: memoryview
    starts: memoryview
    rows: Array

    @classmethod
    def of(cls, length: int, keys: Iterable[bytes], places: Array, rows: Array) -> Self:
        """Builds an index from sorted keys, and for each value its key's place among them and its row."""
        text, bounds = bytearray(), array("q", [0])
        for each in keys:
            text += each
            bounds.append(len(text))
        starts = np.zeros(len(bounds), np.int64)
        np.cumsum(np.bincount(places, minlength=len(bounds) - 1), out=starts[1:])
        order = np.argsort(places.astype(np.min_scalar_type(len(bounds))), kind="stable")
        return cls(
            length, bytes(text), _narrow(np.array(bounds)), _narrow(starts), rows[order].astype(np.int32)
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, place: int) -> bytes:
        return self.text[self.bounds[place] : self.bounds[place + 1]]

    def keys(self) -> Iterator[bytes]:
        return (self.text[start:stop] for start, stop in itertools.pairwise(self.bounds))

    def places(self) -> Array:
        """Finds the place of the key of each entry of `rows`."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def mask(self, where: Filter, candidates: Array, look_up: LookUp) -> Array:
        """Marks the rows that match. The marks of those that are not candidates may be wrong."""
        if where.kind in ("ids", "id"):
            return look_up(where, candidates)
        if where.kind == "not":
            return ~self.mask(where.parts[0], candidates, look_up)
        if where.kind == "keys":
            mask = self._within(where.ranges)
            if where.text:
                self._add_texts(where, where.text, mask, candidates, look_up)
            return mask
        mask = np.full(self.length, is_and := where.kind == "and")
        for part in where.parts:
            own = self.mask(part, candidates & (mask if is_and else ~mask), look_up)
            (np.logical_and if is_and else np.logical_or)(mask, own, out=mask)
        return mask

    def _within(self, ranges: Iterable[KeyRange]) -> Array:
        mask, stop = np.zeros(self.length, bool), 0
        for low, high in ranges:  # they rise
            start = bisect.bisect_left(self, low, stop)
            if start < len(self) and self[start] < high:
                stop = bisect.bisect_left(self, high, start)
                mask[self.rows[self.starts[start] : self.starts[stop]].astype(np.intp)] = True
        return mask

    def _add_texts(
        self, where: Filter, test: TextTest, mask: Array, candidates: Array, look_up: LookUp
    ) -> None:
        keys = Field(test.field)
        if test.operator == "$contains":
            assert isinstance(test.operand, str)
            low, high = keys.short_texts()
            start, stop = bisect.bisect_left(self, low), bisect.bisect_left(self, high)
            find, wanted, skipped = self.text.find, test.operand.encode(errors="surrogatepass"), len(low)
            bounds, starts = itertools.pairwise(self.bounds[start : stop + 1]), self.starts[start : stop + 1]
            passes = np.fromiter((find(wanted, at + skipped, end) >= 0 for at, end in bounds), bool)
            mask[self.rows[starts[0] : starts[-1]][passes.repeat(np.diff(starts))]] = True
        if (unread := self._within([keys.long_texts()]) & candidates & ~mask).any():
            mask |= look_up(where, unread)


def _narrow(rising: Array) -> memoryview:
    return rising.astype(np.uint32 if rising[-1] < 2**32 else np.int64).data


def _indexed(metadata: Sequence[Mapping[str, Any] | None]) -> _Index:
    # Each distinct value of a field has a code. The type is part of what is looked up, since True equals 1.
    codes: dict[tuple[Field, type, Any], int] = defaultdict(itertools.count().__next__)
    found: list[int] = []
    field_of, ends = functools.cache(Field), [0]
    for row in metadata:
        if row:
            _find_values(row, None, field_of, codes, found)
        ends.append(len(found))
    keys = [field.prefix + index_key(value) for field, _, value in codes]
    entries, rows = np.array(found, np.intp), np.repeat(np.arange(len(metadata)), np.diff(ends))
    more_keys: list[bytes] = []
    counts = np.zeros(len(codes), np.intp)
    for code, (field, kind, value) in enumerate(codes):
        if kind is str and (more := meaning_keys(value)):
            more_keys += [field.prefix + each for each in more]
            counts[code] = len(more)
    firsts, all_entries, all_rows = len(keys) + counts.cumsum() - counts, [entries], [rows]
    for step in range(counts.max(initial=0)):
        has_more = counts[entries] > step
        all_entries.append(firsts[entries[has_more]] + step)
        all_rows.append(rows[has_more])
    keys += more_keys
    place_of = {each: place for place, each in enumerate(sorted(dict.fromkeys(keys)))}  # 1 and 1.0 share one
    places = np.array([place_of[each] for each in keys], np.intp)[np.concatenate(all_entries)]
    return _Index.of(len(metadata), place_of, places, np.concatenate(all_rows))


def _find_values(
    fields: Mapping[str, Any],
    parent: Field | None,
    field_of: Callable[[str, Field | None], Field],
    codes: Mapping[tuple[Field, type, Any], int],
    found: list[int],
) -> None:
    """Adds to `found` the code of each value of an object, and of the objects within it."""
    for name, value in fields.items():
        field, kind = field_of(name, parent), type(value)
        if kind is not list and kind is not dict:
            found.append(codes[field, kind, value])
            continue
        items = value if kind is list else [value]
        scalars = [item for item in items if not isinstance(item, list | dict)]
        found += [codes[field, type(item), item] for item in scalars or [()]]
        for item in items if len(scalars) < len(items) else ():
            if type(item) is dict:
                _find_values(item, field, field_of, codes, found)


def _joined(parts: Sequence[_Index]) -> _Index:
    if len(parts) <= 1:
        return parts[0] if parts else _indexed([])
    keys: list[bytes] = []
    new_places = [array("q") for _ in parts]
    numbered = (zip(part.keys(), itertools.repeat(number)) for number, part in enumerate(parts))
    for each, number in heapq.merge(*numbered):
        if not keys or keys[-1] != each:
            keys.append(each)
        new_places[number].append(len(keys) - 1)
    *firsts, length = itertools.accumulate((part.length for part in parts), initial=0)
    places = [np.array(new)[part.places()] for part, new in zip(parts, new_places, strict=True)]
    rows = [part.rows + first for part, first in zip(parts, firsts, strict=True)]
    return _Index.of(length, keys, np.concatenate(places), np.concatenate(rows))


class Columns:
    """The typed columns of a sequence of JSON objects, where None is empty. Immutable and thread-safe."""

    def __init__(self, metadata: Sequence[Mapping[str, Any] | None] | _Index) -> None:
        if not isinstance(metadata, _Index):
            starts = range(0, len(metadata), _BUILD_ROWS)
            metadata = _joined([_indexed(metadata[start : start + _BUILD_ROWS]) for start in starts])
        self._index = metadata
        self._masks: OrderedDict[Filter, Array] = OrderedDict()  # as bits, the least recently used first
        self._cached_bytes = 0
        self._lock = RLock()

    @classmethod
    def joined(cls, parts: Iterable["Columns"]) -> Self:
        """The rows of these parts, one after another."""
        return cls(_joined([part._index for part in parts]))

    def take(self, rows: Array | Sequence[int]) -> Self:
        """Selects rows in this order, given as distinct positions or as a bool for each row."""
        index = self._index
        chosen = np.arange(index.length)[rows if len(rows) else slice(0)]
        new_row = np.full(index.length, -1)
        new_row[chosen] = np.arange(len(chosen))
        new_rows = new_row[index.rows]
        places = index.places()[new_rows >= 0]
        is_used = np.bincount(places, minlength=len(index)) > 0
        keys = itertools.compress(index.keys(), is_used.tolist())
        return type(self)(
            _Index.of(len(chosen), keys, (is_used.cumsum() - 1)[places], new_rows[new_rows >= 0])
        )

    def __len__(self) -> int:
        return self._index.length

    @property
    def nbytes(self) -> int:
        """The memory that the columns and the cached masks hold."""
        index = self._index
        arrays = index.bounds.nbytes + index.starts.nbytes + index.rows.nbytes
        return len(index.text) + arrays + self._cached_bytes

    def matches(self, where: Filter, look_up: LookUp) -> Array:
        """Marks the rows that match, in an array that the caller may change."""
        with self._lock:
            if (bits := self._masks.get(where)) is not None:
                self._masks.move_to_end(where)
                return np.unpackbits(bits, count=len(self)).view(bool)
        mask = self._index.mask(where, np.ones(len(self), bool), look_up)
        self._remember(where, np.packbits(mask))
        return mask

    def _remember(self, where: Filter, bits: Array) -> None:
        budget = max(_CACHE_BYTES_PER_ROW * len(self), _LEAST_CACHE_BYTES)
        nbytes = where.nbytes + bits.nbytes
        with self._lock:
            if nbytes > budget or where in self._masks:
                return
            self._masks[where] = bits
            self._cached_bytes += nbytes
            while self._cached_bytes > budget:
                oldest, its_bits = self._masks.popitem(last=False)
                self._cached_bytes -= oldest.nbytes + its_bits.nbytes

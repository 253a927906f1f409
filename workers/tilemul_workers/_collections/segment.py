"""A segment: rows that never change, in the order in which they were written.

Every row that is written takes the collection's next serial number, and keeps it through merges. A sealed
segment is two stored contents, its vectors and its labels. An unsealed one lies in the database's tail.
"""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.columns import Columns
from tilemul_workers._collections.filters import ID
from tilemul_workers._collections.labels import Labels, parsed
from tilemul_workers._collections.origin import split_origin
from tilemul_workers._engine.word_search import LiveLists
from tilemul_workers._machine.locks import RLock
from tilemul_workers._operands.mapping import FileMapping, checked_after, release_pages
from tilemul_workers._operands.operand import Operand
from tilemul_workers._store.contents import Content

_unsealed_numbers = itertools.count()


def hashes_of(ids: Sequence[Any]) -> Array:
    """Hashes ids with Python's `hash`, which differs between processes. So these are never stored."""
    return np.fromiter(map(hash, ids), np.int64, len(ids))


@dataclass(frozen=True, eq=False)
class IdIndex:
    """Finds rows by id in 12 bytes a row, a tenth of what a dictionary takes."""

    hashes: Array  # rising
    rows: Array

    @classmethod
    def of(cls, hashes: Array) -> "IdIndex":
        order = hashes.argsort()
        return cls(hashes[order], order.astype(np.int32))

    def by_row(self) -> Array:
        hashes = np.empty_like(self.hashes)
        hashes[self.rows] = self.hashes
        return hashes

    def matches(self, wanted: Array) -> tuple[Array, Array] | None:
        """Pairs each place in `wanted` with each row that has that hash. None if there is no pair."""
        starts = self.hashes.searchsorted(wanted)
        [places] = (self.hashes.take(starts, mode="clip") == wanted).nonzero()
        if not len(places):
            return None
        counts = self.hashes.searchsorted(wanted[places], "right") - starts[places]
        shifts = (starts[places] - (counts.cumsum() - counts)).repeat(counts)
        return places.repeat(counts), self.rows[np.arange(len(shifts)) + shifts]


@dataclass(eq=False, kw_only=True)
class LabelledRows(abc.ABC):
    """The labels of one row or more, and the indexes that are made from them on first use."""

    labels: Labels
    known_columns: Columns | None = None
    known_id_columns: Columns | None = None
    known_words: LiveLists | None = None  # see `keywords.py`. They may cover only its first rows
    known_groups: dict[str, IdIndex] = field(default_factory=dict)  # see `groups.py`
    parsing: RLock = field(default_factory=RLock)

    def __post_init__(self) -> None:
        self.rows = len(self.labels.offsets)

    @abc.abstractmethod
    def id_index(self) -> IdIndex: ...

    def restart_in_child(self) -> None:
        """Replaces the locks that another thread may have held at a fork."""
        self.parsing = RLock()
        self.known_columns = self.known_columns and Columns.joined([self.known_columns])
        self.known_id_columns = self.known_id_columns and Columns.joined([self.known_id_columns])

    def columns(self) -> Columns:
        if self.known_columns is None:
            with self.parsing:
                if self.known_columns is None:
                    self.known_columns = Columns.joined(map(Columns, self.labels.metadata.value_runs()))
        return self.known_columns

    def id_columns(self) -> Columns:
        """The ids as the values of a field, for the filters that do not look for equal ones."""
        with self.parsing:
            if self.known_id_columns is None:
                runs = self.labels.ids.value_runs()
                self.known_id_columns = Columns.joined(Columns([{ID: id} for id in run]) for run in runs)
            return self.known_id_columns

    def find(self, ids: Sequence[Any], wanted: IdIndex, live: Array | None) -> tuple[Array, Array] | None:
        """Finds the live rows with these ids, which `wanted` indexes. Returns places in `ids`, and rows."""
        if (found := self.id_index().matches(wanted.hashes)) is None:
            return None
        places, rows = wanted.rows[found[0]], found[1]
        if live is not None:
            places, rows = places[live[rows]], rows[live[rows]]
        own = parsed(self.labels.ids.texts(rows.tolist()))
        same = np.array([id == ids[place] for id, place in zip(own, places.tolist(), strict=True)], bool)
        return places[same], rows[same]


@dataclass(eq=False)
class Segment(LabelledRows):
    """An immutable run of one row or more, with their vectors."""

    first: int  # a serial: at most that of its first row, and above those of earlier segments
    vectors: Array
    index: IdIndex
    files: tuple[Content, ...] = ()  # of its vectors and labels, once it is sealed
    mappings: Sequence[FileMapping] = ()  # of those, in a data folder

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cache_id = self.files[0].id if self.files else f"unsealed:{next(_unsealed_numbers)}"
        self.operand = Operand(self.vectors, self.cache_id, mappings=self.mappings)
        self.nbytes = self.vectors.nbytes + self.labels.nbytes
        self.last = self.first + int(self.labels.offsets[-1])

    @classmethod
    def decode(
        cls,
        first: int,
        vectors: Array,
        stored_labels: Array,
        files: tuple[Content, ...] = (),
        index: IdIndex | None = None,
        mappings: Sequence[FileMapping] = (),
    ) -> "Segment":
        labels = Labels.decode(stored_labels, len(vectors))
        if index is None:
            index = IdIndex.of(np.concatenate(list(map(hashes_of, labels.ids.value_runs()))))
        return cls(first, vectors, index, files, mappings, labels=labels)

    @classmethod
    def of_files(cls, first: int, files: tuple[Content, ...], index: IdIndex | None = None) -> "Segment":
        """Reads a sealed segment from files that the caller holds. Each is checked on first use."""
        vectors, labels = (content.load() for content in files)
        assert isinstance(vectors.data, np.ndarray)
        assert isinstance(labels.data, np.ndarray)
        with checked_after(mappings := [*vectors.mappings, *labels.mappings]):
            segment = cls.decode(first, vectors.data, split_origin(labels.data)[0], files, index, mappings)
        release_pages(labels.data)
        return segment

    @classmethod
    def joined(cls, parts: Sequence["Segment"]) -> "Segment":
        """Joins unsealed neighbours into one segment, with their dead rows."""
        first = parts[0].first
        return cls(
            first,
            np.concatenate([part.vectors for part in parts]),
            IdIndex.of(np.concatenate([part.index.by_row() for part in parts])),
            labels=Labels.joined([part.labels for part in parts], [part.first - first for part in parts]),
            known_words=parts[0].known_words,
        )

    def id_index(self) -> IdIndex:
        return self.index

    def serials(self, rows: Array) -> Array:
        serials: Array = self.labels.offsets[rows] + self.first
        return serials

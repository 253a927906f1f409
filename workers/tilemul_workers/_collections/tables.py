"""A collection's rows in the database: the statements that change them, and reading them back."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul_workers._collections.merge_policy import is_full_tail
from tilemul_workers._collections.revisions import UNREVISED, Entries
from tilemul_workers._collections.segment import Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._store import dead
from tilemul_workers._store.contents import Content
from tilemul_workers._store.database import Database
from tilemul_workers._store.rows import Writer
from tilemul_workers._store.schema import AnyRow, CollectionRow, DeadRow, RevisionRow, SegmentRow, TailRow

Statement: TypeAlias = Callable[[Writer], None]


class Tables:
    """One collection's share of the tables `segments`, `tail`, `dead` and `revisions`."""

    def __init__(self, database: Database, collection: int) -> None:
        self._database, self._collection = database, collection

    def add(self, segment: Segment) -> Statement:
        where = self._collection, segment.first, segment.rows
        row = (
            SegmentRow(*where, *(content.id for content in segment.files))
            if segment.files
            else TailRow(*where, segment.vectors.tobytes(), segment.labels.encode().tobytes())
        )
        return lambda rows: rows.put(row)

    def mark_dead(self, serials: Array) -> list[Statement]:
        return [functools.partial(self._mark, *group, True) for group in dead.by_block(serials)]

    def _mark(self, block: int, places: Array | slice, is_dead: bool, rows: Writer) -> None:
        marks = dead.marks_of(rows.get(DeadRow, self._collection, block))
        marks[places] = is_dead
        if marks.any():
            rows.put(dead.row_of(self._collection, block, marks))
        else:
            rows.delete(DeadRow, "WHERE collection = ? AND block = ?", self._collection, block)

    def revise(self, segment: Segment, entries: Entries) -> list[Statement]:
        def statement(rows: Writer) -> None:
            for row, (id, text) in entries.items():
                serial = segment.first + int(segment.labels.offsets[row])
                rows.put(RevisionRow(self._collection, serial, bytes(id), bytes(text)))

        return [statement]

    def replace(self, old: Sequence[Segment], new: Sequence[Part]) -> list[Statement]:
        """Records these parts in place of some neighbouring segments."""
        statements = self._remove(old[0].first, old[-1].last)
        for part in new:
            statements += self.add(part.segment), *self.mark_dead(part.segment.serials(~part.mask()))
            statements += self.revise(part.segment, part.revisions.entries())
        return statements

    def _remove(self, first: int, last: int) -> list[Statement]:
        """Removes all that is recorded of these serials, which begin and end with whole segments."""

        def statement(rows: Writer) -> None:
            for kind in (SegmentRow, TailRow, RevisionRow):
                rows.delete(
                    kind, "WHERE collection = ? AND serial BETWEEN ? AND ?", self._collection, first, last
                )
            blocks = first // dead.BLOCK, last // dead.BLOCK
            rows.delete(
                DeadRow, "WHERE collection = ? AND block > ? AND block < ?", self._collection, *blocks
            )
            for block in set(blocks):
                start = block * dead.BLOCK
                self._mark(block, slice(max(0, first - start), last + 1 - start), False, rows)

        return [statement]

    def set_text_field(self, field: str | None, language: str | None) -> Statement:
        def statement(rows: Writer) -> None:
            row = rows.get(CollectionRow, self._collection)
            assert row is not None
            rows.put(row._replace(text_field=field, language=language))

        return statement

    def drop(self) -> list[Statement]:
        def statement(rows: Writer) -> None:
            for kind in (SegmentRow, TailRow, DeadRow, RevisionRow):
                rows.delete(kind, "WHERE collection = ?", self._collection)
            rows.delete(CollectionRow, "WHERE number = ?", self._collection)

        return [statement]

    def commit(self, statements: Sequence[Statement], *, adds: bool) -> None:
        """Runs statements in one transaction. If it `adds` no rows, it succeeds even on a full disk."""

        def change(rows: Writer) -> None:
            for statement in statements:
                statement(rows)

        (self._database.write if adds else self._database.write_removal)(change)

    def _select(self, kind: type[AnyRow], *, skip_damaged: bool = False) -> list[AnyRow]:
        return self._database.select(
            kind, "WHERE collection = ?", self._collection, skip_damaged=skip_damaged
        )

    def content_ids(self) -> list[tuple[int, str, str]]:
        """Each sealed segment's first serial, and the ids of its vectors and labels."""
        return [(row.serial, row.vectors, row.labels) for row in self._select(SegmentRow)]

    def held_bytes(self) -> tuple[int, int]:
        """The bytes of the tail, and those of the revisions."""
        tail = sum(len(x.vectors) + len(x.labels) for x in self._select(TailRow, skip_damaged=True))
        return tail, sum(len(x.id) + len(x.metadata) for x in self._select(RevisionRow, skip_damaged=True))

    def live_rows(self) -> int:
        """Counts the rows without reading a file. Damaged rows of the database are left out."""
        written = sum(row.rows for row in self._select(SegmentRow) + self._select(TailRow, skip_damaged=True))
        return max(0, written - len(dead.serials_of(self._select(DeadRow, skip_damaged=True))))

    def read(self, dtype: DType, files: Mapping[int, tuple[Content, ...]]) -> Snapshot:
        """Builds a snapshot from the tables and from `files`, which are keyed by first serial."""
        segments = [Segment.of_files(first, own) for first, own in files.items()]
        for _, first, rows, vectors, labels in self._select(TailRow):
            values = np.frombuffer(vectors, dtype).reshape(rows, len(vectors) // (rows * dtype.itemsize))
            segments.append(Segment.decode(first, values, np.frombuffer(labels, np.uint8)))
        gone, parts = dead.serials_of(self._select(DeadRow)), []
        for segment in _with_tail_joined(sorted(segments, key=lambda segment: segment.first)):
            own = gone[gone.searchsorted(segment.first) : gone.searchsorted(segment.last, "right")]
            live = np.ones(segment.rows, bool)
            live[segment.labels.offsets.searchsorted(own - segment.first)] = False
            parts.append(Part.of(segment, live, UNREVISED.with_entries(self._revised(segment), None)))
        return Snapshot(tuple(parts))

    def _revised(self, segment: Segment) -> Entries:
        clauses = "WHERE collection = ? AND serial BETWEEN ? AND ?"
        found = self._database.select(RevisionRow, clauses, self._collection, segment.first, segment.last)
        rows = segment.labels.offsets.searchsorted([each.serial - segment.first for each in found]).tolist()
        return {row: (each.id, each.metadata) for row, each in zip(rows, found, strict=True)}


def _with_tail_joined(segments: list[Segment]) -> Iterator[Segment]:
    """Joins the tail's writes, as they were joined when they came."""
    run: list[Segment] = []
    rows = nbytes = 0
    for segment in segments:
        if run and (segment.files or is_full_tail(rows, nbytes)):
            yield Segment.joined(run)
            run, rows, nbytes = [], 0, 0
        if segment.files:
            yield segment
        else:
            run.append(segment)
            rows, nbytes = rows + segment.rows, nbytes + segment.nbytes
    if run:
        yield Segment.joined(run)

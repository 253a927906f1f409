"""A collection's rows in the database: the statements that change them, and reading them back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul_workers._collections.merge_policy import is_full_tail
from tilemul_workers._collections.segment import Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._store.contents import Content
from tilemul_workers._store.database import Database

Statement: TypeAlias = tuple[str, tuple[Any, ...]]

LAST_SERIAL = 2**63 - 1


class Tables:
    """One collection's share of the tables `segments`, `tail` and `dead`."""

    def __init__(self, database: Database, collection: int) -> None:
        self._database, self._collection = database, collection

    def add(self, segment: Segment) -> Statement:
        where = self._collection, segment.first, segment.rows
        if segment.files:
            return "INSERT INTO segments VALUES (?, ?, ?, ?, ?)", (*where, *(x.id for x in segment.files))
        data = segment.vectors.tobytes(), segment.labels.encode().tobytes()
        return "INSERT INTO tail VALUES (?, ?, ?, ?, ?)", (*where, *data)

    def mark_dead(self, serials: Array) -> list[Statement]:
        # One statement for any number of rows, so that SQLite inserts them without the GIL.
        sql = "INSERT INTO dead SELECT ?, value FROM json_each(?)"
        return [(sql, (self._collection, json.dumps(np.sort(serials).tolist())))] if len(serials) else []

    def remove(self, first: int = 0, last: int = LAST_SERIAL) -> list[Statement]:
        """Removes all that is recorded of these serials, which begin and end with whole segments."""
        span = self._collection, first, last
        return [
            (f"DELETE FROM {table} WHERE collection = ? AND serial BETWEEN ? AND ?", span)
            for table in ("segments", "tail", "dead")
        ]

    def drop(self) -> list[Statement]:
        return [*self.remove(), ("DELETE FROM collections WHERE number = ?", (self._collection,))]

    def commit(self, statements: Sequence[Statement], *, adds: bool) -> None:
        """One transaction. If it `adds` no rows, it succeeds even on a full disk."""
        if adds:
            with self._database.transaction() as sql:
                for statement in statements:
                    sql.execute(*statement)
        elif statements:
            self._database.write_removal(*statements)

    def _select(self, columns: str, table: str) -> list[tuple[Any, ...]]:
        sql = f"SELECT {columns} FROM {table} WHERE collection = ? ORDER BY serial"
        return self._database.query(sql, self._collection)

    def content_ids(self) -> list[tuple[int, str, str]]:
        """Each sealed segment's first serial, and the ids of its vectors and labels."""
        return self._select("serial, vectors, labels", "segments")

    def tail_bytes(self) -> int:
        [(nbytes,)] = self._select("total(length(vectors) + length(labels))", "tail")
        return int(nbytes)

    def live_rows(self) -> int:
        counts = [("total(rows)", "segments"), ("total(rows)", "tail"), ("-count(*)", "dead")]
        return int(sum(self._select(*count)[0][0] for count in counts))

    def read(self, dtype: DType, files: Mapping[int, tuple[Content, ...]]) -> Snapshot:
        """Checks and maps the files too. They are given by their segment's first serial."""
        segments = [Segment.of_files(first, own) for first, own in files.items()]
        for first, rows, vectors, labels in self._select("serial, rows, vectors, labels", "tail"):
            values = np.frombuffer(vectors, dtype).reshape(rows, -1)
            segments.append(Segment.decode(first, values, np.frombuffer(labels, np.uint8)))
        [(listed,)] = self._select("json_group_array(serial)", "dead")
        dead, parts = np.sort(np.array(json.loads(listed), np.int64)), []
        for segment in _with_tail_joined(sorted(segments, key=lambda segment: segment.first)):
            own = dead[dead.searchsorted(segment.first) : dead.searchsorted(segment.last, "right")]
            live = np.ones(segment.rows, bool)
            live[segment.labels.offsets.searchsorted(own - segment.first)] = False
            parts.append(Part.of(segment, live))
        return Snapshot(tuple(parts))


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

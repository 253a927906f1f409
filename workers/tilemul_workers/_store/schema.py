"""The database's tables in format 3. Each is a class of rows, and each stored row starts with its checksum.

The one row of `state` holds the sum of all the other checksums, so a row can neither change nor go unnoticed.
Every time is in seconds since 1970. To change a class is to change the stored format: see `migration.py`.
"""

import json
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from blake3 import blake3

FORMAT = 3
CHECKSUMS = 2**63  # they are below this, and so are their sums


class StateRow(NamedTuple):
    folder: str  # random, and the same in the folder's witness
    commits: int
    total: int  # of the format's number and the checksums of the other tables' rows


class MatrixRow(NamedTuple):
    id: str
    shape: str  # a JSON list
    dtype: str
    sparse: int
    nbytes: int
    created: float
    used: float  # kept current only during the grace period
    kept: int  # whether it was stored without a name


class NameRow(NamedTuple):
    name: str
    id: str


class LedgerRow(NamedTuple):
    number: int
    id: str
    idempotency_key: str | None
    expires: float | None  # when its result goes; None without a result file
    finished: float | None
    record: str  # a JSON object with everything but the trace


class TraceRow(NamedTuple):
    id: str  # its job's
    trace: str


class CollectionRow(NamedTuple):
    number: int
    name: str
    dim: int  # 0 where rows have no vectors
    metric: str
    dtype: str
    created: float
    text_field: str | None = None  # format 2 lacks these
    language: str | None = None


class SegmentRow(NamedTuple):
    collection: int
    serial: int  # its labels' offsets count from this
    rows: int
    vectors: str  # the ids of two contents
    labels: str


class TailRow(NamedTuple):
    collection: int
    serial: int
    rows: int
    vectors: bytes  # the data that two contents would hold
    labels: bytes


class DeadRow(NamedTuple):
    collection: int
    block: int
    bits: bytes  # see `dead.py`


class RevisionRow(NamedTuple):
    collection: int
    serial: int
    id: bytes  # as JSON, like the metadata, which takes the place of that in the row's labels
    metadata: bytes


_OfCollection: TypeAlias = CollectionRow | SegmentRow | TailRow | DeadRow | RevisionRow
Row: TypeAlias = StateRow | MatrixRow | NameRow | LedgerRow | TraceRow | _OfCollection
AnyRow = TypeVar("AnyRow", bound=Row)


class Table(NamedTuple):
    """How a class of rows is stored."""

    name: str
    key_length: int = 1  # so many of its first columns are its key
    indexed: tuple[str, ...] = ()
    is_bulk: bool = False  # its rows are checked as they are read, and not at a start as well


TABLES: dict[type[Row], Table] = {
    StateRow: Table("state"),
    DeadRow: Table("dead", 2, is_bulk=True),
    MatrixRow: Table("matrices"),
    NameRow: Table("names", indexed=("id",)),
    CollectionRow: Table("collections"),
    SegmentRow: Table("segments", 2),
    TailRow: Table("tail", 2, is_bulk=True),
    RevisionRow: Table("revisions", 2, is_bulk=True),
    LedgerRow: Table("jobs", indexed=("id", "idempotency_key", "expires", "finished")),
    TraceRow: Table("traces", is_bulk=True),
}


def definitions() -> Iterable[str]:
    """The statements that create the tables. Columns have no types, so SQLite converts no value."""
    for kind, table in TABLES.items():
        columns, key = ", ".join(kind._fields), ", ".join(kind._fields[: table.key_length])
        yield f"CREATE TABLE {table.name} (checksum, {columns}, PRIMARY KEY ({key}))"
        for column in table.indexed:
            yield f"CREATE INDEX {table.name}_{column} ON {table.name} ({column})"


def checksum(table: str, values: Iterable[Any]) -> int:
    """63 bits of the BLAKE3 hash of a table's name and a row's values, each with its type."""
    parts = [table.encode()]
    for value in values:
        if isinstance(value, int):
            parts.append(struct.pack("<cq", b"i", value))
        elif isinstance(value, float):
            parts.append(struct.pack("<cd", b"f", value))
        elif value is None:
            parts.append(b"n")
        else:
            tag, data = (b"t", value.encode()) if isinstance(value, str) else (b"b", value)
            parts += struct.pack("<cq", tag, len(data)), data
    return int.from_bytes(blake3(b"".join(parts)).digest(8), "little") % CHECKSUMS


def content_path(id: str) -> str:
    """Where a content's file lies within the data folder."""
    return f"matrices/{id.replace(':', '-')}.safetensors"


def content_id_of(path: str) -> str | None:
    """The id of the content whose file this is. None for a job's file."""
    folder, _, name = path.partition("/")
    return name.removesuffix(".safetensors").replace("-", ":") if folder == "matrices" else None


def request_path(job_id: str) -> str:
    return f"jobs/{job_id}.request"


def result_path(job_id: str) -> str:
    return f"jobs/{job_id}.result"


def operands_of(job: LedgerRow) -> list[str]:
    """The ids of the stored matrices that a job has still to read."""
    record = {} if job.finished is not None else json.loads(job.record)["job"]
    return [id for side in ("a_id", "b_id") if (id := record.get(side))]


def files_of(row: Row) -> list[str]:
    """The files that a row lists."""
    if isinstance(row, MatrixRow):
        return [content_path(row.id)]
    if isinstance(row, SegmentRow):
        return [content_path(row.vectors), content_path(row.labels)]
    if not isinstance(row, LedgerRow):
        return []
    if row.finished is None:
        return [request_path(row.id), *map(content_path, operands_of(row))]
    return [] if row.expires is None else [result_path(row.id)]

"""Brings a database to the present format: a new one, or one of format 1 or 2.

Those had no checksums, kept each job's trace in its row, and had a row for each dead serial. Format 1 had no
collections. Their files are read as they are.
"""

import itertools
import secrets
import sqlite3
from collections.abc import Iterable, Iterator

import numpy as np

from tilemul_workers._store import dead, schema
from tilemul_workers._store.rows import Writer
from tilemul_workers._store.schema import TABLES, Row, StateRow

_OLD_TABLES = {
    0: (),
    1: ("names", "matrices", "jobs"),
    2: ("names", "matrices", "jobs", "dead", "tail", "segments", "collections"),
}


def old_rows(connection: sqlite3.Connection, format: int, prefix: str = "") -> Iterator[Row]:
    """Yields what a database of format 1 or 2 holds, as rows of the present format."""
    for kind, table in TABLES.items():
        if table.name in _OLD_TABLES[format] and kind is not schema.DeadRow:
            columns = ", ".join(name for name in kind._fields if name not in kind._field_defaults)
            yield from itertools.starmap(
                kind, connection.execute(f"SELECT {columns} FROM {prefix}{table.name}")
            )
    if format >= 1:
        traces = connection.execute(f"SELECT id, trace FROM {prefix}jobs WHERE trace IS NOT NULL")
        yield from map(schema.TraceRow._make, traces)
    if format >= 2:
        for (number,) in connection.execute(f"SELECT number FROM {prefix}collections").fetchall():
            serials = connection.execute(f"SELECT serial FROM {prefix}dead WHERE collection = ?", (number,))
            yield from dead.rows_of(number, np.fromiter((serial for (serial,) in serials), np.int64))


def create(connection: sqlite3.Connection, rows: Iterable[Row]) -> StateRow:
    """Creates the tables with these rows. The caller commits."""
    for definition in schema.definitions():
        connection.execute(definition)
    writer = Writer(connection, StateRow(secrets.token_hex(8), 0, schema.FORMAT))
    for row in rows:
        writer.put(row)
        if isinstance(row, schema.CollectionRow | schema.LedgerRow):
            writer.number = max(writer.number, row.number)
    connection.execute(f"PRAGMA user_version = {schema.FORMAT}")
    return writer.finish()


def upgrade(connection: sqlite3.Connection, format: int) -> None:
    """Takes a database from that format to the present one, in one transaction. Format 0 is an empty one."""
    with connection:
        connection.execute("BEGIN")
        for table in _OLD_TABLES[format]:
            connection.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
        create(connection, old_rows(connection, format, "old_"))
        for table in _OLD_TABLES[format]:
            connection.execute(f"DROP TABLE old_{table}")

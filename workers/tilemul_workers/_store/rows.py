"""Reads and writes the database's rows. Nothing else does, so every row has its checksum."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from tilemul._contract.errors import DamagedDataError
from tilemul_workers._store.schema import CHECKSUMS, TABLES, AnyRow, Row, StateRow, checksum

REPAIR = "restore the folder from a backup, or save what is intact with `tilemul check --repair`"

_INSERT = {
    kind: f"INSERT OR REPLACE INTO {table.name} VALUES (?{', ?' * len(kind._fields)})"
    for kind, table in TABLES.items()
}
_NAMES: dict[type, str] = {kind: table.name for kind, table in TABLES.items()}
_BY_KEY: dict[type, str] = {
    kind: "WHERE " + " AND ".join(f"{column} = ?" for column in kind._fields[: table.key_length])
    for kind, table in TABLES.items()
}


def select(
    connection: sqlite3.Connection,
    kind: type[AnyRow],
    clauses: str = "",
    *parameters: Any,
    skip_damaged: bool = False,
) -> Iterator[AnyRow]:
    """Yields the rows that the clauses pick. A damaged one raises `DamagedDataError`."""
    table = _NAMES[kind]
    try:
        for stored, *values in connection.execute(f"SELECT * FROM {table} {clauses}", parameters).fetchall():
            if stored == checksum(table, values):
                yield kind(*values)
            elif not skip_damaged:
                raise DamagedDataError(f"a row of the table `{table}` is damaged on the disk; {REPAIR}")
    except sqlite3.DatabaseError as error:
        if not skip_damaged:
            raise DamagedDataError(f"the table `{table}` cannot be read from the disk; {REPAIR}") from error


class Writer:
    """Changes rows within one transaction, and keeps the total of their checksums."""

    def __init__(self, connection: sqlite3.Connection, before: StateRow) -> None:
        self._connection, self._folder, self._total = connection, before.folder, before.total
        self.number = before.commits + 1
        """The number of this commit. No row has had it, so a new collection or job takes it."""
        self.added: list[Row] = []  # these two leave out the bulk tables, which list no files
        self.removed: list[Row] = []

    def select(self, kind: type[AnyRow], clauses: str, *parameters: Any) -> list[AnyRow]:
        return list(select(self._connection, kind, clauses, *parameters))

    def get(self, kind: type[AnyRow], *key: Any) -> AnyRow | None:
        return next(select(self._connection, kind, _BY_KEY[kind], *key), None)

    def put(self, row: Row) -> None:
        """Adds a row, in place of any that has its key."""
        kind, table = type(row), TABLES[type(row)]
        self._discount(kind, _BY_KEY[kind], row[: table.key_length])
        self._total += self._insert(row)
        if not table.is_bulk:
            self.added.append(row)

    def delete(self, kind: type[Row], clauses: str, *parameters: Any) -> None:
        if self._discount(kind, clauses, parameters):
            self._connection.execute(f"DELETE FROM {TABLES[kind].name} {clauses}", parameters)

    def finish(self) -> StateRow:
        """Writes the state that follows from these changes, and returns it."""
        state = StateRow(self._folder, self.number, self._total % CHECKSUMS)
        update = "UPDATE state SET checksum = ?, commits = ?, total = ?"  # which spares its index a write
        if not self._connection.execute(update, (checksum("state", state), *state[1:])).rowcount:
            self._insert(state)
        return state

    def _insert(self, row: Row) -> int:
        own = checksum(TABLES[type(row)].name, row)
        self._connection.execute(_INSERT[type(row)], (own, *row))
        return own

    def _discount(self, kind: type[Row], clauses: str, parameters: tuple[Any, ...]) -> int:
        """Takes the rows that are about to go out of the total, and counts them."""
        table = TABLES[kind]
        found = self._connection.execute(
            f"SELECT checksum FROM {table.name} {clauses}", parameters
        ).fetchall()
        if found and not table.is_bulk:
            self.removed += self.select(kind, clauses, *parameters)
        self._total -= sum(stored for (stored,) in found)
        return len(found)

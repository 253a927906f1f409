"""Decides whether a folder's database can be trusted, and changes no byte of the folder.

This comes before the database is opened to write. SQLite would otherwise fold a stale log into it, or remove
a damaged log, and with it what `tilemul check --repair` could save.
"""

import contextlib
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from tilemul._contract.errors import ConflictError, DamagedDataError
from tilemul_workers._store import wal, witness
from tilemul_workers._store.rows import select
from tilemul_workers._store.schema import (
    CHECKSUMS,
    FORMAT,
    TABLES,
    Row,
    SegmentRow,
    StateRow,
    definitions,
    files_of,
)

DATABASE = "tilemul.sqlite"
_OWN_FILE = re.compile(r"matrices/b3-[0-9a-f]{64}\.safetensors|jobs/\w+\.(request|result)", re.ASCII)
JOURNAL_MODE_BYTES = slice(18, 20)  # of the database's header


class UnsoundDatabaseError(Exception):
    """The database is damaged, or behind the rest of its folder. The text says how, to follow its name."""


@dataclass
class Summary:
    """What a writer must know of a database's rows."""

    state: StateRow
    listed: Counter[str] = field(default_factory=Counter)  # each file, with how many rows list it
    segment_rows: int = 0

    def count(self, rows: Iterable[Row], sign: int = 1) -> None:
        for row in rows:
            self.segment_rows += sign * row.rows if isinstance(row, SegmentRow) else 0
            for path in files_of(row):
                self.listed[path] += sign
                if not self.listed[path]:
                    del self.listed[path]


def stored_files(root: Path) -> set[str]:
    """The files of contents and jobs that lie in a folder. Other programs' files are left out."""
    parts = [part for part in ("matrices", "jobs") if (root / part).is_dir()]
    paths = (f"{part}/{name}" for part in parts for name in os.listdir(root / part))
    return set(filter(_OWN_FILE.fullmatch, paths))


@contextlib.contextmanager
def read_only(root: Path) -> Iterator[sqlite3.Connection]:
    """Opens the database of a folder whose lock the caller holds."""
    path = (root / DATABASE).absolute()
    # Even a reader removes a log that it finds no commit in, so such a log is hidden from it.
    has_log = any(frame.ends_commit and frame.is_accepted for frame in wal.frames(path))
    how = "mode=ro&vfs=unix-none" if has_log else "mode=ro&immutable=1"
    uri = f"file://{quote(os.fsencode(path))}?{how}"  # since Python 3.14, `as_uri` imports an HTTP client
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # so that it needs no file for the log's index
        yield connection


def summary_of(connection: sqlite3.Connection) -> Summary | None:
    """Checks the rows of a database in the present format. None if they do not add up to their total."""
    states, total = list(select(connection, StateRow)), FORMAT
    defined = {sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
    if len(states) != 1 or not defined.issuperset(definitions()):
        return None
    summary = Summary(states[0])
    for kind, table in TABLES.items():
        if kind is not StateRow:
            total += sum(stored for (stored,) in connection.execute(f"SELECT checksum FROM {table.name}"))
            summary.count(() if table.is_bulk else select(connection, kind))
    return summary if total % CHECKSUMS == summary.state.total else None


def has_database(root: Path) -> bool:
    return (root / DATABASE).exists() and (root / DATABASE).stat().st_size > 0


def audit(root: Path) -> Summary | None:
    """Raises unless the folder may be opened. Returns None for a new database, or one of an older format."""
    testimony = witness.testimony_of(root)
    try:
        format, summary = _examine(root) if has_database(root) else (0, None)
    except (sqlite3.DatabaseError, KeyError, TypeError, ValueError) as error:  # a value may be of any kind
        raise UnsoundDatabaseError(f"cannot be read ({error})") from error
    if summary is None:
        # A crash can tear only the last commit of a log.
        unread = sum(frame.ends_commit and not frame.is_accepted for frame in wal.frames(root / DATABASE))
        if (
            testimony
            or unread > 1
            or (format == 0 and (stored_files(root) or (root / witness.NAME).exists()))
        ):
            raise UnsoundDatabaseError("lacks changes that were made to the folder")
    elif testimony is None:
        if stored_files(root) - summary.listed.keys():
            raise UnsoundDatabaseError(f"does not list all files, and {witness.NAME} cannot be read")
    elif testimony.folder != summary.state.folder:
        raise UnsoundDatabaseError(f"does not belong with {witness.NAME}")
    elif (lost := testimony.commits - summary.state.commits) > 0:
        fault = (
            f"is behind the folder by {lost:,} of its changes: its log is damaged or missing, or it is old"
        )
        raise UnsoundDatabaseError(fault)
    return summary


def _examine(root: Path) -> tuple[int, Summary | None]:
    """Checks the database by itself. Returns its format, and in the present format its summary."""
    with (root / DATABASE).open("rb") as file:  # with another mode there, SQLite would never write again
        if set(file.read(JOURNAL_MODE_BYTES.stop)[JOURNAL_MODE_BYTES]) - {1, 2}:
            raise UnsoundDatabaseError("has a damaged header")
    with read_only(root) as connection:
        [(format,)] = connection.execute("PRAGMA user_version")
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if format > FORMAT:
            raise ConflictError(
                f"{root} has format {format}, and this release reads up to format {FORMAT}; "
                "upgrade Tilemul, or choose another folder"
            )
        if format < 0 or (format == FORMAT) != ("state" in tables) or (tables and not format):
            raise UnsoundDatabaseError("has a damaged header")
        if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise UnsoundDatabaseError("has damaged pages")
        if format < FORMAT:
            return format, None
        try:
            summary = summary_of(connection)
        except DamagedDataError as error:
            raise UnsoundDatabaseError("has a damaged row") from error
        if summary is None:
            raise UnsoundDatabaseError("does not match its checksum")
        return format, summary

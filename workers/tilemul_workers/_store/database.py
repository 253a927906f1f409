"""The store's database. In a data folder, its `user_version` is the format of the whole folder."""

import contextlib
import ctypes
import itertools
import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilemul._contract.errors import ConflictError, DamagedDataError, Error, ServerError, StorageFullError

# Script i takes a folder from format i to format i + 1. Append to the list; never edit a released script.
_MIGRATIONS = [
    """
    CREATE TABLE matrices (
        id TEXT PRIMARY KEY,
        shape TEXT NOT NULL,       -- a JSON list
        dtype TEXT NOT NULL,
        sparse INTEGER NOT NULL,
        nbytes INTEGER NOT NULL,
        created REAL NOT NULL,     -- every time is in seconds since 1970
        used REAL NOT NULL,        -- kept current only during the grace period
        kept INTEGER NOT NULL      -- whether it was stored without a name
    );
    CREATE TABLE names (
        name TEXT PRIMARY KEY,
        id TEXT NOT NULL REFERENCES matrices
    );
    CREATE INDEX names_by_id ON names (id);
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        expires REAL,              -- when its result goes; null without a result file
        finished REAL,
        record TEXT NOT NULL,      -- a JSON object with everything but the trace
        trace TEXT
    );
    CREATE INDEX jobs_by_finished ON jobs (finished);
    CREATE INDEX jobs_by_expires ON jobs (expires);
    """,
    """
    CREATE TABLE collections (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        dim INTEGER NOT NULL,
        metric TEXT NOT NULL,
        dtype TEXT NOT NULL,
        created REAL NOT NULL
    );
    CREATE TABLE segments (
        collection INTEGER NOT NULL REFERENCES collections,
        serial INTEGER NOT NULL,   -- its labels' offsets count from this
        rows INTEGER NOT NULL,
        vectors TEXT NOT NULL,     -- the ids of two contents
        labels TEXT NOT NULL,
        PRIMARY KEY (collection, serial)
    ) WITHOUT ROWID;
    CREATE TABLE tail (
        collection INTEGER NOT NULL REFERENCES collections,
        serial INTEGER NOT NULL,
        rows INTEGER NOT NULL,
        vectors BLOB NOT NULL,     -- the data that two contents would hold
        labels BLOB NOT NULL,
        PRIMARY KEY (collection, serial)
    );
    CREATE TABLE dead (
        collection INTEGER NOT NULL REFERENCES collections,
        serial INTEGER NOT NULL,
        PRIMARY KEY (collection, serial)
    ) WITHOUT ROWID;
    """,
]
FORMAT = len(_MIGRATIONS)

# The log is outside the quota, so it starts again at a quarter of SQLite's usual length, and is cut back.
_LOG_PAGES, _LOG_BYTES = 250, 1 << 20

# Even a delete must be written down. So a reserve file holds some blocks back, and on a disk that another
# program has filled, it gives them up a step at a time.
_RESERVE_BYTES = 1 << 20
_RESERVE_STEP_BYTES = 128 << 10

_in_folders: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    """One connection for all threads. Every call blocks, and a commit returns once it is on the disk."""

    def __init__(self, path: Path | None) -> None:
        """Opens the database and upgrades it. Without a path it lives in memory."""
        self.lock = threading.Lock()
        self._is_closed = self._is_inherited = False
        self._connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
        self._reserve = None if path is None else path.with_suffix(".reserve")
        if path is None:
            self._connection.executescript(f"PRAGMA temp_store = MEMORY; {' '.join(_MIGRATIONS)}")
            return
        _in_folders.add(self)
        try:
            self._upgrade(path)
        except BaseException:
            self._connection.close()
            raise
        self._fill_reserve()

    def _upgrade(self, path: Path) -> None:
        try:
            # This keeps the log's index out of a mapped file, which fails on a full disk. It must come
            # before the first read.
            self.query("PRAGMA locking_mode = EXCLUSIVE")
            [(found,)] = self.query("PRAGMA user_version")
            if found > FORMAT:
                raise ConflictError(
                    f"{path.parent} has format {found}, and this release reads up to format {FORMAT}; "
                    "upgrade Tilemul, or choose another folder"
                )
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; "
                f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}; PRAGMA journal_size_limit = {_LOG_BYTES}; "
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON"
            )
            for version, script in enumerate(_MIGRATIONS[found:], start=found + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version = {version}; COMMIT")
        except sqlite3.DatabaseError as error:
            raise DamagedDataError(f"cannot open {path}: {error}") from error

    def check_usable(self) -> None:
        if self._is_closed:
            raise Error("this client is closed")
        if self._is_inherited:
            raise ConflictError(
                "a forked process can only read what the data folder held at the fork; "
                "to write from several processes, use a server"
            )

    def query(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self.lock:
            self.check_usable()
            return self._connection.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self.lock:
                self.check_usable()
                self._fill_reserve()
                with self._connection:
                    yield self._connection
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise ServerError(f"could not write to the database: {error}") from error
            raise StorageFullError("the disk is full, so nothing was changed; free some space") from None

    def write_removal(self, *statements: tuple[str, tuple[Any, ...]]) -> None:
        """Commits statements that let files go, and so must succeed even on a full disk."""
        for attempt in itertools.count():
            try:
                with self.transaction() as sql:
                    for statement in statements:
                        sql.execute(*statement)
                return
            except StorageFullError:
                if attempt and not self._spend_reserve():
                    raise
            with contextlib.suppress(sqlite3.OperationalError):
                self.query("PRAGMA wal_checkpoint(RESTART)")  # the log then reuses the blocks that it has

    def _reserve_bytes(self) -> int:
        return self._reserve.stat().st_size if self._reserve and self._reserve.exists() else 0

    def _fill_reserve(self) -> None:
        with contextlib.suppress(OSError):
            is_spent = self._reserve_bytes() < _RESERVE_BYTES
            if (
                self._reserve
                and is_spent
                and shutil.disk_usage(self._reserve.parent).free > 2 * _RESERVE_BYTES
            ):
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # zeros might be compressed away

    def _spend_reserve(self) -> bool:
        with self.lock:
            if (held_bytes := self._reserve_bytes()) and self._reserve:
                os.truncate(self._reserve, max(0, held_bytes - _RESERVE_STEP_BYTES))
        return held_bytes > 0

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            if not self._is_inherited:
                self._connection.close()

    def abandon(self) -> None:
        """Keeps a forked child from using its parent's connection, and from ever closing it.

        SQLite would then remove the log that the parent is writing to. So the object is leaked.
        """
        self._is_inherited, self.lock = True, threading.Lock()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))


def _abandon_inherited() -> None:
    for database in _in_folders:
        database.abandon()


os.register_at_fork(after_in_child=_abandon_inherited)

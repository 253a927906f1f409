"""The store's database. In a data folder, its `user_version` is the format of the whole folder."""

import contextlib
import ctypes
import os
import resource
import sqlite3
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilemul._contract.errors import ConflictError, DamagedDataError, Error, ServerError, StorageFullError
from tilemul_workers._machine.locks import RLock
from tilemul_workers._store import migration
from tilemul_workers._store.audit import DATABASE, Summary, summary_of
from tilemul_workers._store.reserve import Reserve
from tilemul_workers._store.rows import REPAIR, Writer, select
from tilemul_workers._store.schema import FORMAT, AnyRow, files_of
from tilemul_workers._store.wal import PAGE_BYTES
from tilemul_workers._store.witness import Witness

_T = TypeVar("_T")

# The log is outside the quota, so it starts again at a quarter of SQLite's usual length, and is cut back.
_LOG_PAGES, _LOG_BYTES = 250, 1 << 20

# SQLite knows ENOSPC as a full disk. A file system's quota, or a limit on a file's size, is a failed write.
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC
_SHARE_OF_SIZE_LIMIT = 0.8

_in_folders: "weakref.WeakSet[Database]" = weakref.WeakSet()


def _no_room(cause: object) -> StorageFullError:
    return StorageFullError(
        f"the disk is full, or takes no more writes ({cause}), so nothing was changed; free some space"
    )


def _explained(error: sqlite3.Error) -> ServerError:
    if (code := getattr(error, "sqlite_errorcode", 0)) in _NO_ROOM:
        return _no_room(error)
    if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):  # the low byte has its kind
        return DamagedDataError(f"the database is damaged on the disk; {REPAIR}")
    return ServerError(f"could not write to the database: {error}")


class Database:
    """One connection for all threads. Every call blocks, and a commit returns once it is on the disk."""

    def __init__(self, root: Path | None, audited: Summary | None = None) -> None:
        """Opens the database of a folder that has passed its `audit`, or else one in memory."""
        self.lock = RLock()
        self._is_closed = self._is_inherited = False
        self._connection = sqlite3.connect(root / DATABASE if root else ":memory:", check_same_thread=False)
        self._reserve = Reserve(root) if root else None
        try:
            self.summary = self._prepare(audited)
        except BaseException as error:
            self._connection.close()
            if isinstance(error, sqlite3.Error):
                raise _explained(error) from error
            raise
        self.witness = Witness(root, self.summary.state.folder, self.summary.state.commits) if root else None
        if self._reserve:
            self._reserve.fill(self.summary.segment_rows)
            _in_folders.add(self)

    def _prepare(self, audited: Summary | None) -> Summary:
        # The first keeps the log's index out of a mapped file, which fails on a full disk. The last leaves no
        # deleted row in a free page, where a repair would find it.
        self._connection.executescript(
            f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; "
            f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}; PRAGMA journal_size_limit = {_LOG_BYTES}; "
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY; "
            "PRAGMA secure_delete = ON"
        )
        [(format,)] = self._connection.execute("PRAGMA user_version")
        if format < FORMAT:
            self._whatever_the_room(lambda: self._upgrade(format))
            self._empty_log("TRUNCATE")
        summary = audited or summary_of(self._connection)
        assert summary is not None
        return summary

    def _upgrade(self, format: int) -> None:
        try:
            migration.upgrade(self._connection, format)
        except sqlite3.Error as error:
            raise _explained(error) from error

    def check_usable(self) -> None:
        if self._is_closed:
            raise Error("this client is closed")
        if self._is_inherited:
            raise ConflictError(
                "a forked process can only read what the data folder held at the fork; "
                "to write from several processes, use a server"
            )

    def select(
        self, kind: type[AnyRow], clauses: str = "", *parameters: Any, skip_damaged: bool = False
    ) -> list[AnyRow]:
        """The rows that the clauses pick, each checked against its checksum."""
        with self.lock:
            self.check_usable()
            return list(select(self._connection, kind, clauses, *parameters, skip_damaged=skip_damaged))

    def image(self) -> bytearray:
        """The bytes of a database file that has every commit so far."""
        with self.lock:
            self.check_usable()
            try:
                return bytearray(self._connection.serialize())
            except sqlite3.Error as error:
                raise _explained(error) from error

    def write(self, change: Callable[[Writer], _T]) -> _T:
        """Commits a change, and returns what it returned."""
        with self.lock:
            self.check_usable()
            if self._reserve:
                self._reserve.fill(self.summary.segment_rows)
            return self._commit(change, adds=True)

    def write_removal(self, change: Callable[[Writer], _T]) -> _T:
        """Commits a change that lets data go, and so must succeed even on a full disk. It may run again."""
        with self.lock:
            self.check_usable()
            return self._whatever_the_room(lambda: self._commit(change, adds=False))

    def _whatever_the_room(self, commit: Callable[[], _T]) -> _T:
        """Tries a commit again and again, with more of the reserve given up each time."""
        while True:
            with contextlib.suppress(StorageFullError):
                return commit()
            self._empty_log("RESTART")  # it then reuses the blocks that it has
            try:
                return commit()
            except StorageFullError:
                if not (self._reserve and self._reserve.spend()):
                    raise

    def _commit(self, change: Callable[[Writer], _T], *, adds: bool) -> _T:
        summary, writer = self.summary, Writer(self._connection, self.summary.state)
        try:
            with self._connection:
                result = change(writer)
                if not self._connection.in_transaction:
                    return result
                state = writer.finish()
                if self.witness:
                    self._before_commit(self.witness, writer, adds=adds)
        except sqlite3.Error as error:
            raise _explained(error) from error
        summary.state = state
        if self.witness:
            summary.count(writer.added)
            summary.count(writer.removed, -1)
            self.witness.committed(state.commits, [path for row in writer.added for path in files_of(row)])
        return result

    def _before_commit(self, witness: Witness, writer: Writer, *, adds: bool) -> None:
        # Past a limit on its file's size, the log could never be emptied into it, and no delete would fit.
        if adds and (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            [(pages,)] = self._connection.execute("PRAGMA page_count")
            if pages * PAGE_BYTES > _SHARE_OF_SIZE_LIMIT * limit:
                raise _no_room(f"a file may have {limit:,} bytes")
        if writer.removed:
            dropped = Counter(path for row in writer.removed for path in files_of(row))
            dropped.subtract(path for row in writer.added for path in files_of(row))
            witness.expect_unlisted([x for x, rows in dropped.items() if rows == self.summary.listed[x]])

    def _empty_log(self, mode: str) -> None:
        """Empties the log into the database, if that fits."""
        with contextlib.suppress(sqlite3.OperationalError):
            self._connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            if not self._is_inherited:
                self._connection.close()
                if self.witness:
                    self.witness.close()

    def abandon(self) -> None:
        """Keeps a forked child from using its parent's connection, and from ever closing it.

        SQLite would then remove the log that the parent is writing to. So the object is leaked.
        """
        self._is_inherited, self.lock = True, RLock()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))


def _abandon_inherited() -> None:
    for database in _in_folders:
        database.abandon()


os.register_at_fork(after_in_child=_abandon_inherited)

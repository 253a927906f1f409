"""Opens a data folder, for one process at a time."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilemul._contract.errors import ConflictError, DamagedDataError
from tilemul._contract.files import sync
from tilemul_workers._log import log
from tilemul_workers._machine.open_files import raise_open_file_limit
from tilemul_workers._store import witness
from tilemul_workers._store.audit import (
    DATABASE,
    UnsoundDatabaseError,
    audit,
    has_database,
    read_only,
    stored_files,
)
from tilemul_workers._store.database import Database
from tilemul_workers._store.disk import Disk
from tilemul_workers._store.lock import locked, locked_to_read
from tilemul_workers._store.rows import REPAIR
from tilemul_workers._store.schema import LedgerRow, operands_of


@dataclass(frozen=True)
class Folder:
    """An open data folder."""

    root: Path
    database: Database
    disk: Disk
    post_url: Callable[[str], None]

    def job_operands(self) -> list[str]:
        """The ids of the stored matrices that a server's unfinished jobs will read."""
        unfinished = self.database.select(LedgerRow, "WHERE finished IS NULL")
        return [id for job in unfinished for id in operands_of(job)]


@contextlib.contextmanager
def open_folder(root: Path, quota_bytes: int | None = None) -> Iterator[Folder]:
    raise_open_file_limit()  # each mapped file stays open, and macOS starts with a limit of 256
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    parts = [root / name for name in ("matrices", "jobs", "scratch")]
    with locked(root) as post_url:
        if not has_database(root) and any(part.is_dir() and any(part.iterdir()) for part in parts):
            raise ConflictError(
                f"{root} holds files but no {DATABASE}; restore that, choose another folder, "
                "or save what is intact with `tilemul check --repair`"
            )
        try:
            audited = audit(root)
        except UnsoundDatabaseError as fault:
            raise DamagedDataError(f"{root / DATABASE} {fault}; {REPAIR}") from None
        with contextlib.closing(Database(root, audited)) as database:
            assert database.witness is not None
            for part in parts:
                part.mkdir(exist_ok=True)
            _close_to_others([*parts, *root.glob(f"{DATABASE}*")])
            _remove_leftovers(root, database)
            database.witness.committed(database.summary.state.commits)
            with contextlib.suppress(FileNotFoundError):  # on a full disk
                sync(root / witness.NAME)
            sync(root)
            with contextlib.suppress(PermissionError):  # of a parent that may be entered, but not listed
                sync(root.parent)
            files = [root / path for path in stored_files(root)]
            with contextlib.closing(Disk(root, files, quota_bytes, database.witness)) as disk:
                yield Folder(root, database, disk, post_url)


def _close_to_others(paths: list[Path]) -> None:
    """Keeps other users from the data, also in a folder that its user made, and that anyone may enter."""
    for path in paths:
        with contextlib.suppress(OSError):  # of a file system that has no modes, or of another owner's file
            path.chmod(path.stat().st_mode & 0o700)


def _remove_leftovers(root: Path, database: Database) -> None:
    """Removes the files that a crash caught on their way in or out. Any other that no row lists stays."""
    for draft in (root / "scratch").iterdir():
        draft.unlink()
    unlisted, testimony = stored_files(root) - database.summary.listed.keys(), witness.testimony_of(root)
    leftovers = unlisted.intersection(testimony.unlisted if testimony else ())
    for path in leftovers:
        (root / path).unlink()
    if kept := unlisted - leftovers:
        event = "the database does not list some files, which are kept; `tilemul check` says what they hold"
        log(logging.WARNING, event, data_dir=str(root), files=str(len(kept)))


def stored_names(root: Path) -> set[str]:
    """The names in a folder that no process is using. Empty if there is none to read."""
    try:
        with locked_to_read(root), read_only(root) as database:
            return (
                {name for (name,) in database.execute("SELECT name FROM names")}
                if has_database(root)
                else set()
            )
    except (ConflictError, OSError, sqlite3.Error):
        return set()

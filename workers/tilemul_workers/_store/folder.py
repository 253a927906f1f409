"""Opens a data folder, for one process at a time."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilemul._contract.errors import ConflictError
from tilemul_workers._store.database import Database
from tilemul_workers._store.disk import Disk, sync
from tilemul_workers._store.lock import locked

_DATABASE = "tilemul.sqlite"


@dataclass(frozen=True)
class Folder:
    """An open data folder."""

    database: Database
    disk: Disk
    matrices: Path
    jobs: Path
    post_url: Callable[[str], None]

    def job_operands(self) -> list[str]:
        """The ids of the stored matrices that a server's unfinished jobs will read."""
        columns = "json_extract(record, '$.job.a_id'), json_extract(record, '$.job.b_id')"
        rows = self.database.query(f"SELECT {columns} FROM jobs WHERE finished IS NULL")
        return [id for row in rows for id in row if id is not None]


@contextlib.contextmanager
def open_folder(root: Path, quota_bytes: int | None = None) -> Iterator[Folder]:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    matrices, jobs, scratch = parts = [root / name for name in ("matrices", "jobs", "scratch")]
    with locked(root) as post_url:
        # Files that the database does not list are removed as leftovers, so it must be theirs.
        database_path = root / _DATABASE
        is_new = not database_path.exists() or database_path.stat().st_size == 0
        if is_new and any(part.is_dir() and any(part.iterdir()) for part in parts):
            raise ConflictError(
                f"{root} holds files but no {_DATABASE}; restore that, or choose another folder"
            )
        with contextlib.closing(Database(database_path)) as database:
            for part in parts:
                part.mkdir(exist_ok=True)
            sync(root)
            sync(root.parent)
            for leftover in scratch.iterdir():
                leftover.unlink()
            files = [path for part in parts for path in part.iterdir()]
            with contextlib.closing(Disk(scratch, files, quota_bytes)) as disk:
                yield Folder(database, disk, matrices, jobs, post_url)


def stored_names(root: Path) -> set[str]:
    """The names in a folder that no process is using. Empty if there is none to read."""
    uri = f"{(root / _DATABASE).absolute().as_uri()}?mode=rw"  # creates nothing; reading may replay the log
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # see `Database`
            return {name for (name,) in database.execute("SELECT name FROM names")}
    except sqlite3.Error:
        return set()

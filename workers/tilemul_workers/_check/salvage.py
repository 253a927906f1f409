"""Gets the rows of a folder's database, or as many as are intact, and changes no byte of it."""

import contextlib
import dataclasses
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np

from tilemul._contract.errors import ConflictError, DamagedDataError, Error
from tilemul._contract.records import JobRecord
from tilemul_workers._check.carving import Carved, Pages, carve
from tilemul_workers._collections.catalogue import settings_of
from tilemul_workers._collections.labels import Labels
from tilemul_workers._store import migration, wal
from tilemul_workers._store.audit import DATABASE, UnsoundDatabaseError, audit, has_database, read_only
from tilemul_workers._store.rows import select
from tilemul_workers._store.schema import (
    FORMAT,
    TABLES,
    AnyRow,
    CollectionRow,
    LedgerRow,
    Row,
    StateRow,
    TailRow,
)
from tilemul_workers._store.witness import Testimony

_TYPES = {kind: tuple(get_type_hints(kind).values()) for kind in TABLES}


@dataclass
class Salvage:
    """The rows that are left of a database."""

    rows: list[Row]
    fault: str | None = None
    is_whole: bool = True  # no row of its commit is missing
    is_current: bool = True  # and no later commit
    unproven: list[list[Any]] = field(default_factory=list)  # the values of damaged rows

    def of(self, kind: type[AnyRow]) -> list[AnyRow]:
        return [row for row in self.rows if type(row) is kind]


def salvage(root: Path, testimony: Testimony | None) -> Salvage:
    found = _salvage(root, testimony)
    rows = list(filter(_is_well_formed, found.rows))
    if len(rows) < len(found.rows):
        return dataclasses.replace(found, rows=rows, fault=found.fault or "has a damaged row", is_whole=False)
    return found


def _is_well_formed(row: Row) -> bool:
    """True if a row can be used. Damage from before format 3 had no checksum to show it."""
    if not all(map(isinstance, row, _TYPES[type(row)])):
        return False
    try:
        if isinstance(row, LedgerRow):
            JobRecord.model_validate(json.loads(row.record)["job"])
        elif isinstance(row, TailRow):
            labels = Labels.decode(np.frombuffer(row.labels, np.uint8), row.rows)
            return (
                len(labels.ids.between(0, row.rows)) == len(labels.metadata.between(0, row.rows)) == row.rows
            )
        elif isinstance(row, CollectionRow):
            settings_of(row)
    except (Error, LookupError, ValueError):
        return False
    return True


def _salvage(root: Path, testimony: Testimony | None) -> Salvage:
    try:
        audit(root)
        return Salvage(list(_read(root))) if has_database(root) else Salvage([])
    except ConflictError:
        if not _best_carved(root, testimony).is_whole:
            raise  # it is of a later format indeed
        fault = "has a damaged header"
    except UnsoundDatabaseError as error:
        fault = str(error) if has_database(root) else "is missing or empty"
    except (DamagedDataError, sqlite3.DatabaseError):
        fault = "has a damaged row"
    best = _best_carved(root, testimony)
    if not (best.rows or best.state):
        return Salvage(_old_remains(root), fault, is_whole=False, is_current=False)
    return Salvage(best.rows, fault, best.is_whole, _is_current(best, testimony), best.unproven)


def _read(root: Path) -> Iterator[Row]:
    with read_only(root) as connection:
        [(format,)] = connection.execute("PRAGMA user_version")
        if format < FORMAT:
            yield from migration.old_rows(connection, format)
        for kind in TABLES.keys() - {StateRow} if format == FORMAT else ():
            yield from select(connection, kind)


def _old_remains(root: Path) -> list[Row]:
    """What SQLite still reads of a database without checksums."""
    rows: list[Row] = []
    with contextlib.suppress(DamagedDataError, sqlite3.Error, LookupError, TypeError, ValueError):
        rows.extend(_read(root))  # those before an error stay
    return rows


def _is_current(carved: Carved, testimony: Testimony | None) -> bool:
    state = carved.state
    return bool(
        state and testimony and state.folder == testimony.folder and state.commits >= testimony.commits
    )


def _with_frames(pages: Pages, frames: Iterable[wal.Frame]) -> Pages:
    """The pages after the frames' commits, with those that were written last at the end."""
    committed, pending = dict(pages), {}
    for frame in frames:
        pending[frame.page_number] = frame.page
        while frame.ends_commit and pending:
            number, page = pending.popitem()
            committed.pop(number, None)
            committed[number] = page
    return committed


def _best_carved(root: Path, testimony: Testimony | None) -> Carved:
    """Reads the database with each part of its log that may be the right one, and takes the best outcome."""
    data = memoryview((root / DATABASE).read_bytes() if has_database(root) else b"")
    starts = range(0, len(data), wal.PAGE_BYTES)
    pages = {number: data[start : start + wal.PAGE_BYTES] for number, start in enumerate(starts, 1)}
    frames = list(wal.frames(root / DATABASE))
    alone = carve(pages)
    if not frames:
        return alone
    parts = frames, [x for x in frames if x.is_intact], [x for x in frames if x.is_accepted]
    outcomes = [carve(_with_frames(pages, part)) for part in parts]
    if whole := [
        x for x in (*outcomes, alone) if x.is_whole and (not testimony or _is_current(x, testimony))
    ]:
        return max(whole, key=lambda carved: carved.state.commits if carved.state else 0)
    logged = outcomes[0]
    is_log_stale = alone.state and logged.state and logged.state.commits < alone.state.commits
    return alone if is_log_stale else logged

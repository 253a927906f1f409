"""Checks a data folder, and repairs it. A repair deletes no data: what it takes out, it sets aside."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tilemul._contract.errors import NotFoundError, StorageFullError
from tilemul._contract.files import sync
from tilemul_workers._check.collections import check_collections, origin_of
from tilemul_workers._check.jobs import check_jobs
from tilemul_workers._check.matrices import check_matrices, take_in
from tilemul_workers._check.salvage import Salvage, salvage
from tilemul_workers._check.survey import Finding, Survey
from tilemul_workers._machine.open_files import raise_open_file_limit
from tilemul_workers._store import migration, reserve, wal, witness
from tilemul_workers._store.audit import DATABASE, has_database, stored_files
from tilemul_workers._store.disk import full_disk_explained
from tilemul_workers._store.lock import locked, locked_to_read
from tilemul_workers._store.schema import content_id_of, files_of

_SET_ASIDE = "set-aside"


class Report(NamedTuple):
    """What a check found. The folder is sound if it has no findings."""

    findings: list[Finding]
    files: int
    rows: int  # the intact live rows of its collections
    set_aside: Path | None  # where a repair has put what it took out


def check_folder(root: Path, *, repair: bool = False) -> Report:
    """Reads every stored byte of a folder that is not in use. Only a `repair` changes any."""
    if not (has_database(root) or (root / witness.NAME).exists() or stored_files(root)):
        raise NotFoundError(f"{root} is not a data folder: it has no {DATABASE}, and no stored files")
    raise_open_file_limit()
    with locked(root) if repair else locked_to_read(root):
        _look(survey := Survey(root, stored_files(root)))
        set_aside = _repair(survey) if repair and survey.findings else None
    return Report(survey.findings, len(survey.files), survey.rows, set_aside)


def _database_outcome(database: Salvage) -> str:
    if database.is_whole and database.is_current:
        return "all of its rows are saved"
    what = (
        "its last changes are" if database.is_whole else "some of its rows are" if database.rows else "it is"
    )
    return f"{what} lost: names, jobs and recent rows may be missing, and deleted or replaced ones back"


def _look(survey: Survey) -> None:
    testimony = witness.testimony_of(survey.root)
    database = salvage(survey.root, testimony)
    if database.fault:
        survey.findings.append(
            Finding("database", f"{DATABASE} {database.fault}", _database_outcome(database))
        )
    if testimony is None and (survey.root / witness.NAME).exists():
        survey.findings.append(Finding("database", f"{witness.NAME} is damaged", "it is written again"))

    listed = {path for row in database.rows for path in files_of(row)}
    unlisted = sorted(survey.files - listed - set(testimony.unlisted if testimony else ()))
    ids = [id for path in unlisted if (id := content_id_of(path))]
    origins = {id: origin for id in ids if (origin := origin_of(survey, id))}
    check_matrices(survey, database)
    check_collections(survey, database, origins)
    check_jobs(survey, database)

    kept = {path for row in survey.kept for path in files_of(row)}
    take_in(
        survey,
        [id for path in unlisted if path not in kept and (id := content_id_of(path)) and id not in origins],
    )
    kept = {path for row in survey.kept for path in files_of(row)}
    survey.findings += [
        Finding(path, "the database does not list it, and it is no intact matrix", "it is set aside")
        for path in unlisted
        if path not in kept
    ]


def _repair(survey: Survey) -> Path:
    """Replaces the database with one of the kept rows. Returns the folder of what was set aside."""
    root, owner = survey.root, survey.root.stat()
    with full_disk_explained():
        (root / reserve.NAME).unlink(missing_ok=True)  # the next start makes it again
        shutil.rmtree(root / "scratch", ignore_errors=True)
        for name in ("scratch", _SET_ASIDE):
            (root / name).mkdir(exist_ok=True)
        try:
            with (
                contextlib.closing(sqlite3.connect(new := root / "scratch" / DATABASE)) as connection,
                connection,
            ):
                connection.execute("BEGIN")
                state = migration.create(connection, survey.kept)
        except sqlite3.OperationalError as error:
            raise StorageFullError(
                f"could not write the repaired database ({error}); free some space"
            ) from None
        sync(new)
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root / _SET_ASIDE))

        def move_aside(*paths: Path) -> None:
            for path in filter(Path.exists, paths):
                path.replace(aside / path.name)

        # Until the witness is replaced, a start refuses the folder, and another repair takes it up.
        move_aside(wal.log_path(root / DATABASE), root / DATABASE)
        new.replace(root / DATABASE)
        dropped = survey.files - {path for row in survey.kept for path in files_of(row)}
        move_aside(*(root / path for path in dropped), root / witness.NAME)
        with contextlib.closing(witness.Witness(root, state.folder, state.commits)) as fresh:
            fresh.committed(state.commits)
        for folder in filter(Path.exists, (aside, root / "matrices", root / "jobs", root)):
            sync(folder)
    if os.geteuid() == 0:  # root may repair a service's folder
        for path in [aside, *root.iterdir()]:
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
    return aside

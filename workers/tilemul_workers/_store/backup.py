"""A copy of the whole store at one commit, as an archive, while writes go on.

Writes wait only while the database is copied in memory. The files that it lists never change, and are held
until they have been sent. Every byte is checked on its way, so a backup holds no damage.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from tilemul._contract.errors import DamagedDataError
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul._contract.wire import archive, tensors
from tilemul_workers._operands.mapping import checked_after, passing_chunks
from tilemul_workers._store.audit import JOURNAL_MODE_BYTES, summary_of
from tilemul_workers._store.content_files import TENSOR
from tilemul_workers._store.contents import Content, Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.rows import REPAIR, select
from tilemul_workers._store.schema import (
    TABLES,
    LedgerRow,
    MatrixRow,
    Row,
    SegmentRow,
    content_id_of,
    content_path,
    files_of,
    request_path,
)
from tilemul_workers._store.witness import Testimony


def backup(database: Database, contents: Contents, root: Path | None) -> Generator[Buffer, None, None]:
    """Yields the archive of the store as it is at the first piece. Close it to let its files go."""
    with contextlib.ExitStack() as held:
        own, jobs = dict[str, Content](), list[tuple[str, BinaryIO, str]]()
        with database.lock:
            image, state = database.image(), database.summary.state
            rows: list[Row] = [*database.select(MatrixRow), *database.select(SegmentRow)]
            rows += database.select(LedgerRow)
            for row in rows:
                for path in files_of(row):
                    if id := content_id_of(path):
                        own[id] = held.enter_context(contents.hold(id))
                    elif root and isinstance(row, LedgerRow):
                        jobs.append((path, held.enter_context(_opened(root, path)), _digest_of(row, path)))
        _check_rows(image)
        witness = Testimony(state.folder, state.commits, []).encode()
        yield from archive.member(archive.WITNESS, len(witness), [witness])
        try:
            for content in own.values():
                yield from _content_member(content)
            for path, file, digest in jobs:
                yield from _job_member(path, file, digest)
        except DamagedDataError as error:
            why = f"no backup was made, since {error}; `tilemul check` says what is lost".encode()
            yield from archive.member(archive.FAILURE, len(why), [why])
            raise
    pieces = (memoryview(image)[at : at + CHUNK_BYTES] for at in range(0, len(image), CHUNK_BYTES))
    yield from archive.member(archive.DATABASE, len(image), pieces)
    yield archive.END


def _check_rows(image: bytearray) -> None:
    image[JOURNAL_MODE_BYTES] = b"\1\1"  # it has no log, and SQLite opens no other kind in memory
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(image)
        for kind in (kind for kind, table in TABLES.items() if table.is_bulk):
            for _ in select(connection, kind):
                pass
        try:
            is_sound = connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
            is_sound = is_sound and summary_of(connection) is not None
        except sqlite3.DatabaseError:
            is_sound = False
    if not is_sound:
        raise DamagedDataError(f"the database is damaged on the disk; {REPAIR}")


def _content_member(content: Content) -> Iterator[Buffer]:
    operand = content.load()
    body = tensors.encode({TENSOR: operand.data})

    def pieces() -> Iterator[Buffer]:
        yield body.header
        for array in body.arrays:
            yield from map(
                bytes, passing_chunks(array)
            )  # a copy, since the file may be cut before it is sent

    with checked_after(operand.mappings):
        yield from archive.member(content_path(content.id), body.nbytes, pieces())
    content.check_again()


def _opened(root: Path, path: str) -> BinaryIO:
    try:
        return (root / path).open("rb")
    except FileNotFoundError:
        raise DamagedDataError(f"no backup was made, since {path} is missing; delete that job") from None


def _digest_of(job: LedgerRow, path: str) -> str:
    return str(json.loads(job.record)["request_digest" if path == request_path(job.id) else "result_digest"])


def _job_member(path: str, file: BinaryIO, digest: str) -> Iterator[Buffer]:
    nbytes, hasher = os.fstat(file.fileno()).st_size, blake3()

    def pieces() -> Iterator[Buffer]:
        for start in range(0, nbytes, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, nbytes - start)
            hasher.update(piece := file.read(wanted).ljust(wanted, b"\0"))
            yield piece

    yield from archive.member(path, nbytes, pieces())
    if hasher.hexdigest() != digest:
        raise DamagedDataError(f"{path} is damaged on the disk")

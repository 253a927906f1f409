"""Checks collections, and puts each together again from its intact segments, listed or not."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._check.salvage import Salvage
from tilemul_workers._check.survey import Finding, Survey
from tilemul_workers._collections.labels import Labels
from tilemul_workers._collections.origin import Origin, split_origin
from tilemul_workers._store import dead
from tilemul_workers._store.schema import (
    CollectionRow,
    DeadRow,
    RevisionRow,
    SegmentRow,
    TailRow,
    content_path,
)


class _Piece(NamedTuple):
    """An intact segment, or a write in the tail."""

    row: SegmentRow | TailRow
    serials: Array
    is_live: Array
    revisions: list[RevisionRow]


def origin_of(survey: Survey, id: str) -> Origin | None:
    """Where a content belongs, if it is the intact labels of a segment of format 3."""
    stored = survey.content(id)
    if isinstance(stored, np.ndarray) and stored.ndim == 1 and stored.dtype == np.uint8:
        with contextlib.suppress(IndexError, TypeError, ValueError):
            return split_origin(stored)[1]
    return None


def check_collections(survey: Survey, database: Salvage, unlisted: dict[str, Origin]) -> None:
    """`unlisted` has the origin of each segment that no row lists, by the id of its labels."""
    known = {row.number: row for row in database.of(CollectionRow)}
    listed, found, marks = defaultdict(list), defaultdict(list), defaultdict(list)
    for row in database.of(SegmentRow) + database.of(TailRow):
        listed[row.collection].append(row)
    for block in database.of(DeadRow):
        marks[block.collection].append(block)
    for id, origin in unlisted.items():
        # A sound database has the last word on its collections, so what it does not list makes another.
        is_apart = database.is_whole and database.is_current
        number = origin.collection + (max(known, default=0) if is_apart else 0)
        found[number].append(SegmentRow(number, origin.serial, origin.rows, origin.vectors, id))
    names = {row.name for row in known.values()}
    for number in sorted(
        known.keys() | listed.keys() | found.keys(), reverse=True
    ):  # the newest keeps its name
        collection = known.get(number) or _described(survey, [*listed[number], *found[number]], names)
        if collection is None:
            rows = sum(row.rows for row in listed[number] + found[number])
            fault = "its settings and all its segments are lost"
            survey.findings.append(Finding(f"collection number {number}", fault, _are_lost(rows), rows))
        else:
            names.add(collection.name)
            _check(
                survey, database, collection, listed[number], found[number], dead.serials_of(marks[number])
            )


def _described(survey: Survey, rows: Iterable[SegmentRow | TailRow], taken: set[str]) -> CollectionRow | None:
    """A collection's row, from what one of its segments says. The last knows of an added text field."""
    for row in sorted(rows, key=lambda row: -row.serial):
        origin = origin_of(survey, row.labels) if isinstance(row, SegmentRow) else None
        if origin and (vectors := survey.content(origin.vectors)) is not None:
            others = (f"{origin.name[:100]}-recovered-{n}" for n in itertools.count(1))
            name = next(x for x in itertools.chain([origin.name], others) if x not in taken)
            settings = vectors.shape[1], origin.metric, vectors.dtype.name
            return CollectionRow(
                row.collection, name, *settings, time.time(), origin.text_field, origin.language
            )
    return None


def _labels(survey: Survey, row: SegmentRow | TailRow) -> Labels:
    stored = np.frombuffer(row.labels, np.uint8) if isinstance(row, TailRow) else survey.content(row.labels)
    assert isinstance(stored, np.ndarray)
    return Labels.decode(split_origin(stored)[0], row.rows)


def _damaged_files(survey: Survey, row: SegmentRow | TailRow) -> list[str]:
    ids = (row.vectors, row.labels) if isinstance(row, SegmentRow) else ()
    return [content_path(id) for id in ids if survey.content(id) is None]


def _are_lost(rows: int) -> str:
    return "1 row is lost" if rows == 1 else f"{rows:,} rows are lost"


def _check(
    survey: Survey,
    database: Salvage,
    collection: CollectionRow,
    listed: list[SegmentRow | TailRow],
    found: list[SegmentRow],
    gone: Array,
) -> None:
    def note(fault: str, outcome: str, rows_lost: int = 0) -> None:
        survey.findings.append(Finding(f"collection {collection.name}", fault, outcome, rows_lost))

    pieces, damaged, recovered = list[_Piece](), list[tuple[int, int, str]](), list[_Piece]()
    revised = {row.serial: row for row in database.of(RevisionRow) if row.collection == collection.number}
    for row in [*listed, *found]:
        if paths := _damaged_files(survey, row):
            damaged.append((row.serial, row.rows, " and ".join(map(survey.fault_of, paths))))
            continue
        labels = _labels(survey, row)
        serials, is_later = labels.offsets + row.serial, row in found and not database.is_current
        # A database that is behind knows nothing of later segments, whose serials may have been used before.
        is_live = ~np.isin(serials, gone[:0] if is_later else gone)
        pieces.append(
            _Piece(row, serials, is_live, [] if is_later else _revisions_of(labels, serials, revised))
        )
        recovered += pieces[-1:] if row in found else ()
    damaged += _damaged_tail(database, collection)
    if lost := _damaged_revisions(database, collection):
        note(f"{lost:,} of its updates are damaged", "those rows get their earlier metadata back")

    firsts = sorted({piece.row.serial for piece in pieces} | {first for first, *_ in damaged})
    for first, rows, fault in sorted(damaged):
        if not any(piece.row.serial <= first <= piece.serials[-1] for piece in recovered):  # merged into it
            following = next((each for each in firsts if each > first), math.inf)
            rows = max(0, rows - int(np.count_nonzero((gone >= first) & (gone < following))))
            note(fault, _are_lost(rows), rows)
    if recovered or not database.is_whole:
        _kill_replaced(survey, pieces)
    if recovered:
        rows = sum(int(piece.is_live.sum()) for piece in recovered)
        note(
            f"the database does not list {len(recovered):,} of its segments",
            f"{rows:,} rows are saved from them",
        )
    survey.kept += collection, *_laid_out(collection.number, pieces)
    survey.rows += sum(int(piece.is_live.sum()) for piece in pieces)


def _revisions_of(labels: Labels, serials: Array, revised: dict[int, RevisionRow]) -> list[RevisionRow]:
    """The revisions of a segment's rows. One that names another id is of an earlier use of its serial."""
    rows = np.flatnonzero(np.isin(serials, list(revised))).tolist()
    found = zip(map(revised.__getitem__, serials[rows].tolist()), labels.ids.texts(rows), strict=True)
    return [revision for revision, id in found if revision.id == id]


def _damaged_revisions(database: Salvage, collection: CollectionRow) -> int:
    unproven = [] if database.is_whole else database.unproven
    return sum(
        x[:1] == [collection.number] and list(map(type, x[1:])) == [int, bytes, bytes] for x in unproven
    )


def _damaged_tail(database: Salvage, collection: CollectionRow) -> Iterator[tuple[int, int, str]]:
    """The first serial and the length of each write in the tail that is damaged, as far as they show."""
    row_bytes = collection.dim * DTYPES[collection.dtype].itemsize
    for values in () if database.is_whole else database.unproven:
        match values:
            case [collection.number, int(serial), rows, bytes(vectors), _]:
                stated = rows if isinstance(rows, int) else 0
                yield (
                    serial,
                    len(vectors) // row_bytes if row_bytes else stated,
                    "a write in its tail is damaged",
                )


def _kill_replaced(survey: Survey, pieces: list[_Piece]) -> None:
    """Leaves only the last row that was written of each id alive, if that is alive itself."""
    last: dict[Any, tuple[int, int, int]] = {}
    for number, piece in enumerate(pieces):
        ids = _labels(survey, piece.row).ids.between(0, piece.row.rows)
        for place, (id, serial) in enumerate(zip(ids, piece.serials.tolist(), strict=True)):
            if id in last:
                older, newer = sorted([last[id], (serial, number, place)])
                pieces[older[1]].is_live[older[2]], last[id] = False, newer
            else:
                last[id] = serial, number, place


def _laid_out(
    collection: int, pieces: list[_Piece]
) -> Iterator[SegmentRow | TailRow | DeadRow | RevisionRow]:
    """The rows for these pieces, with serials moved up where they would overlap."""
    free, gone = 0, [np.empty(0, np.int64)]
    for row, serials, is_live, revisions in sorted(pieces, key=lambda piece: piece.row.serial):
        shift = max(0, free - row.serial)
        yield row._replace(serial=row.serial + shift)
        yield from (each._replace(serial=each.serial + shift) for each in revisions)
        gone.append(serials[~is_live] + shift)
        free = int(serials[-1]) + shift + 1
    yield from dead.rows_of(collection, np.concatenate(gone))

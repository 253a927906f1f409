"""Finds rows in the pages of a database that SQLite cannot be trusted to read.

It follows https://sqlite.org/fileformat2.html, but needs no header, schema or tree: any record whose checksum
fits is a row, wherever it lies. So damage costs the rows that it touches, and no others.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilemul._contract.raw import Buffer
from tilemul_workers._store.schema import CHECKSUMS, FORMAT, TABLES, Row, StateRow, checksum
from tilemul_workers._store.wal import PAGE_BYTES

Pages: TypeAlias = Mapping[int, Buffer]  # by number

_TABLE_LEAF = 0x0D
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}  # by a value's serial type
_CONSTANTS = {0: None, 8: 0, 9: 1}
_MOST_LOCAL_BYTES = PAGE_BYTES - 35  # a longer record goes on in other pages
_LEAST_LOCAL_BYTES = (PAGE_BYTES - 12) * 32 // 255 - 23
_MALFORMED = IndexError, KeyError, ValueError, struct.error
_MOST_MENDED, _MOST_MENDED_BYTES = 4, 1200  # each takes as many tries as it has bits


@dataclass
class Carved:
    """What some pages hold."""

    rows: list[Row] = field(default_factory=list)  # each passed its checksum
    state: StateRow | None = None
    unproven: list[list[Any]] = field(default_factory=list)  # the values of the records that did not

    @property
    def is_whole(self) -> bool:
        """True if these are all the rows of one commit, and no others."""
        total = FORMAT + sum(checksum(TABLES[type(row)].name, row) for row in self.rows)
        return self.state is not None and self.state.total == total % CHECKSUMS


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    """The number at a place, and the place after it. No length needs the ninth byte's own rule."""
    value = 0
    for end in range(at, at + 9):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            break
    return value, end + 1


def _record_at(pages: Pages, page: Buffer, at: int) -> bytearray:
    nbytes, at = _varint(page, at)
    _, at = _varint(page, at)  # the row's number
    local_bytes = nbytes
    if nbytes > _MOST_LOCAL_BYTES:
        local_bytes = _LEAST_LOCAL_BYTES + (nbytes - _LEAST_LOCAL_BYTES) % (PAGE_BYTES - 4)
        local_bytes = local_bytes if local_bytes <= _MOST_LOCAL_BYTES else _LEAST_LOCAL_BYTES
    record, link = bytearray(page[at : at + local_bytes]), page[at + local_bytes : at + local_bytes + 4]
    for _ in range(min(len(pages), -(-(nbytes - local_bytes) // (PAGE_BYTES - 4)))):
        following = pages.get(int.from_bytes(link, "big"), bytes(PAGE_BYTES))
        record += following[4:]
        link = following[:4]
    return record[:nbytes]


def _records(pages: Pages) -> Iterator[bytearray]:
    for page in pages.values():
        if (page[0] ^ _TABLE_LEAF).bit_count() <= 1:  # its type may be what was damaged
            for cell in range(min(int.from_bytes(page[3:5], "big"), PAGE_BYTES // 8)):
                with contextlib.suppress(*_MALFORMED):
                    yield _record_at(pages, page, int.from_bytes(page[8 + 2 * cell : 10 + 2 * cell], "big"))


def _values(record: bytearray) -> list[Any]:
    header_bytes, at = _varint(record, 0)
    start, values = header_bytes, list[Any]()
    while at < header_bytes:
        kind, at = _varint(record, at)
        nbytes = (kind - 12) // 2 if kind >= 12 else 8 if kind == 7 else _INTEGER_BYTES.get(kind, 0)
        data, start = bytes(record[start : start + nbytes]), start + nbytes
        if kind >= 12:
            values.append(data.decode(errors="replace") if kind % 2 else data)
        elif kind == 7:
            values += struct.unpack(">d", data)
        else:
            values.append(int.from_bytes(data, "big", signed=True) if nbytes else _CONSTANTS[kind])
    return values


def _row_of(record: bytearray) -> Row | None:
    with contextlib.suppress(*_MALFORMED):
        stored, *values = _values(record)
        for kind, table in TABLES.items():
            if len(values) == len(kind._fields) and stored == checksum(table.name, values):
                return kind._make(values)
    return None


def _mended(record: bytearray) -> Row | None:
    """The row that a record was before one of its bits flipped, if that is all that happened to it."""
    for bit in range(8 * len(record)):
        record[bit // 8] ^= 1 << bit % 8
        row = _row_of(record)
        record[bit // 8] ^= 1 << bit % 8
        if row:
            return row
    return None


def carve(pages: Pages) -> Carved:
    """Of several rows with one key, the one in the last of the pages counts."""
    found, by_key, tries = Carved(), dict[tuple[object, ...], Row](), _MOST_MENDED
    for record in _records(pages):
        row = _row_of(record)
        if row is None and tries and 8 < len(record) <= _MOST_MENDED_BYTES and b"CREATE " not in record:
            row, tries = _mended(record), tries - 1
        if isinstance(row, StateRow):
            found.state = row
        elif row:
            by_key[type(row), *row[: TABLES[type(row)].key_length]] = row
        else:
            with contextlib.suppress(*_MALFORMED):
                found.unproven.append(_values(record)[1:])
    found.rows = list(by_key.values())
    return found

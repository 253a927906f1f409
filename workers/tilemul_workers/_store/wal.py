"""Reads SQLite's write-ahead log, as https://sqlite.org/fileformat2.html describes it.

SQLite takes the first frame that fails its checksum for the end of the log, and says nothing. This also
shows what lies beyond that frame.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PAGE_BYTES = 4096
_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_FRAME_BYTES = _FRAME_HEADER_BYTES + PAGE_BYTES
_BYTE_ORDERS = {b"\x37\x7f\x06\x82": "<", b"\x37\x7f\x06\x83": ">"}  # by the log's first four bytes


class Frame(NamedTuple):
    """One page, as a transaction wrote it."""

    page_number: int  # from 1
    page: memoryview
    ends_commit: bool
    is_intact: bool  # whether it matches its checksum, which goes on from that of the frame before
    is_accepted: bool  # whether SQLite reads this far


def log_path(database: Path) -> Path:
    return database.with_name(database.name + "-wal")


def _summed(sums: tuple[int, int], data: memoryview, order: str) -> tuple[int, int]:
    first, second = sums
    for even, odd in struct.iter_unpack(order + "II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second


def _is_near(one: memoryview, other: memoryview) -> bool:
    """True if two salts differ in one byte at most. Those of two runs of the log differ in about five."""
    return sum(x != y for x, y in zip(one, other, strict=True)) <= 1


def frames(database: Path) -> Iterator[Frame]:
    """Yields the frames that were written since the log last started again, damaged or not."""
    try:
        log = memoryview(log_path(database).read_bytes())
    except FileNotFoundError:
        return
    starts = range(_HEADER_BYTES, len(log) - _FRAME_BYTES + 1, _FRAME_BYTES)
    if not starts:
        return
    order, salt = _BYTE_ORDERS.get(bytes(log[:4]), "<"), log[16:24]
    sums = struct.unpack(">II", log[24:32])
    is_accepted = bytes(log[:4]) in _BYTE_ORDERS and sums == _summed((0, 0), log[:24], order)
    if not is_accepted:
        salt = log[_HEADER_BYTES + 8 : _HEADER_BYTES + 16]
    for start in starts:
        header, page = log[start : start + _FRAME_HEADER_BYTES], log[start:][_FRAME_HEADER_BYTES:_FRAME_BYTES]
        before, sums = sums, struct.unpack(">II", header[16:])
        number, pages_after = struct.unpack(">II", header[:8])
        is_ours = _is_near(header[8:16], salt)
        is_intact = is_ours and sums == _summed(_summed(before, header[:8], order), page, order)
        is_accepted = is_accepted and is_intact and number > 0 and header[8:16] == salt
        if is_ours:
            yield Frame(number, page, pages_after > 0, is_intact, is_accepted)

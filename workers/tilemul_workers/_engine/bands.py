"""The packed form of a sparse side that is multiplied by vectors. `_c/multiply/bands.h` describes a band.

A shard begins with the offset of each band. Each has the room that it would need at worst, so they can be
packed side by side, and one that needs less leaves the rest unread.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.native import address, lib
from tilemul_workers._engine.rounding import ceil_div

if TYPE_CHECKING:
    from tilemul_workers._engine.forms import ForEach, PartTypes, ShardLayout

MOST_VECTORS = 8

_STRIP_LINES, _PIECE_REACH = 1024, 65_536  # as in `api_bands.h`
_HEADER = np.dtype([("kind", "u1"), ("is_uniform", "u1"), ("line", "u2"), ("index", "i4"), ("count", "i8")])
_PLACE_BYTES = 4
_FIRST_LEVEL_SUM_BYTES = 16 << 10
_MOST_SHARES, _ENTRIES_A_SHARE = 16, 1 << 15


class Piece(NamedTuple):
    """Some entries of a band, as a kernel meets them."""

    is_diagonal: bool
    lines: Array
    indices: Array
    values: Array  # only one, if all are equal


def _shares(whole: "ShardLayout") -> int:
    """Among how many threads a side is worth sharing."""
    return max(1, min(_MOST_SHARES, whole.nonzeros // _ENTRIES_A_SHARE))


def band_lines(whole: "ShardLayout", vectors: int) -> int:
    """The height of a side's bands. Each reads the vectors anew, so they are tall unless those stay cached.

    Every number of vectors above one gets the same, so that a side is packed at most twice.
    """
    line_bytes = DTYPES[whole.dtype].itemsize * (1 if vectors == 1 else MOST_VECTORS)
    room_bytes = cache_sizes().private_bytes // 2
    is_cached = whole.depth * line_bytes <= room_bytes
    tallest = min(_PIECE_REACH, (_FIRST_LEVEL_SUM_BYTES if is_cached else room_bytes) // line_bytes)
    return max(64, min(tallest, 1 << (whole.lines // _shares(whole)).bit_length()) // 64 * 64)


def least_shards(whole: "ShardLayout", line_starts: Array) -> int:
    """One thread takes a whole band. If one is crowded, shards cut it up, since they have equal entries."""
    most_entries = np.diff(line_starts[:: whole.panel_lines], append=line_starts[-1]).max()
    return _shares(whole) if most_entries * _shares(whole) > 4 * whole.nonzeros else 1


def _offsets(layout: "ShardLayout", bands: Array | int, entries: Array | int) -> Array:
    """Where a band begins that has so many bands and entries before it."""
    pieces = ceil_div(layout.panel_lines, _STRIP_LINES) + ceil_div(layout.depth, _PIECE_REACH) + 2
    words = layout.padded_lines // layout.panel_lines + bands * pieces * (_HEADER.itemsize // 8 + 1)
    return np.asarray(8 * (words + entries * (DTYPES[layout.dtype].itemsize + _PLACE_BYTES) // 8))


def bands_parts(layout: "ShardLayout") -> "PartTypes":
    nbytes = _offsets(layout, layout.padded_lines // layout.panel_lines, layout.nonzeros)
    return {"panels": ("uint8", (int(nbytes),))}


def fill_bands(layout: "ShardLayout", shard: Array, lines: tuple[Array, ...], each: "ForEach") -> None:
    data, indices, indptr = lines
    firsts, entries = np.arange(0, layout.lines, layout.panel_lines), slice(indptr[0], indptr[-1])
    values = np.require(data[entries], layout.dtype, ("C", "A"))
    indices = np.require(indices[entries], np.int32, ("C", "A"))
    indptr = indptr.astype(np.int64) - indptr[0]
    offsets = shard[: 8 * len(firsts)].view(np.int64)
    offsets[:] = _offsets(layout, np.arange(len(firsts)), indptr[firsts])

    def fill(band: int) -> None:
        own = indptr[firsts[band] :][: layout.panel_lines + 1]
        sources = address(own), address(indices), address(values)
        if lib.tm_pack_band(len(own) - 1, *sources, values.itemsize, address(shard[offsets[band] :])):
            raise MemoryError

    each(fill, range(len(firsts)))


def pieces(layout: "ShardLayout", shard: Array) -> Iterator[Piece]:
    """A shard's pieces that hold entries, in order."""
    for band, first in enumerate(range(0, layout.lines, layout.panel_lines)):
        at = int(np.frombuffer(shard, np.int64, 1, 8 * band)[0])
        while (header := np.frombuffer(shard, _HEADER, 1, at)[0])["kind"] != lib.TM_END:
            kind, is_uniform, line, index, count = header.item()
            at += _HEADER.itemsize
            if kind == lib.TM_CLEAR:
                continue
            values = np.frombuffer(shard, layout.dtype, 1 if is_uniform else count, at)
            places = np.frombuffer(shard, np.uint16, 2 * count * (kind == lib.TM_SCATTER), at + values.nbytes)
            at += ceil_div(values.nbytes + places.nbytes, 8) * 8
            lines, indices = (
                places.reshape(-1, 2).T.astype(np.int64) if places.size else [np.arange(count)] * 2
            )
            yield Piece(kind == lib.TM_DIAGONAL, first + line + lines, index + indices, values)


def read_bands(layout: "ShardLayout", shard: Array) -> tuple[Array, Array, Array]:
    """The lines' values, indices and `indptr`."""
    found = [np.broadcast_arrays(*piece[1:]) for piece in pieces(layout, shard)]
    nothing = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, layout.dtype)
    lines, indices, values = map(np.concatenate, zip(nothing, *found, strict=True))
    order = np.argsort(lines, kind="stable")
    return (
        values[order],
        indices[order].astype(np.int32),
        lines[order].searchsorted(np.arange(layout.lines + 1)),
    )

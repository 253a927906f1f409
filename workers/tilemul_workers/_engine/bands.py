"""The packed form of a sparse side that is multiplied by vectors. `_c/multiply/bands.h` describes a band.

A shard begins with the offset of each band. Each has the room that it would need at worst, so they can be
packed side by side, and one that needs less leaves the rest unread.
"""

from typing import TYPE_CHECKING

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.native import address, lib
from tilemul_workers._engine.rounding import ceil_div

if TYPE_CHECKING:
    from tilemul_workers._engine.forms import ForEach, PartTypes, ShardLayout

MOST_VECTORS = 8

_STRIP_LINES, _PIECE_REACH = 1024, 65_536  # as in `api_bands.h`
_HEADER_BYTES, _PLACE_BYTES = 16, 4
_FIRST_LEVEL_SUM_BYTES = 16 << 10
_MOST_SHARES, _ENTRIES_A_SHARE = 16, 1 << 15


def _shares(whole: "ShardLayout") -> int:
    """The number of threads that a side is worth sharing among."""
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
    """The fewest shards for a side. A band is one thread's, so shards of equal entries cut a crowded one."""
    most_entries = np.diff(line_starts[:: whole.panel_lines], append=line_starts[-1]).max()
    return _shares(whole) if most_entries * _shares(whole) > 4 * whole.nonzeros else 1


def _offsets(layout: "ShardLayout", bands: Array | int, entries: Array | int) -> Array:
    """The byte offset of a band that has so many bands and entries before it."""
    pieces = ceil_div(layout.panel_lines, _STRIP_LINES) + ceil_div(layout.depth, _PIECE_REACH) + 2
    words = layout.padded_lines // layout.panel_lines + bands * pieces * (_HEADER_BYTES // 8 + 1)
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

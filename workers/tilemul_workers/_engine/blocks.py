"""The second level of the block map: a tile's cache-sized blocks, as the table that native threads share.

Each row is a `tm_block`. The constants are empirical, from two cores of an AMD EPYC (Zen 3).
"""

import functools
import math
from itertools import pairwise

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.block_map import BlockMap, balanced_edges, block_map, cache_sizes
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import PANELS, RUN_DEPTH
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.top_k import TopK

_BLOCKS_PER_THREAD = 8
_MIN_BLOCK_COLUMNS = 64
_MIN_BLOCK_SECONDS = 7e-6  # below this, a block's start-up shows
_MIN_SHARED_SECONDS = 15e-6  # below this, even a thread that is awake costs more than it saves
_BYTES_PER_SECOND = 30e9
_COLUMNS_PER_KEPT, _MOST_SELECTED_COLUMNS, _SELECTED_ROWS = 16, 8192, 16
_REPACKED_ROWS = 64  # each block packs a search's originals anew
_LEAST_DEEP_ROWS = 16
_SCAN_ROWS = 128
_LEAST_SCAN_HEIGHT = 64  # a block's width is that of so many rows at least, to keep the screen's terms near
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_SUM_BYTES = {"float32": 4, "int32": 4, "float64": 8, "int128": 16}


def _wanted_blocks(seconds: float, threads: int) -> int:
    if threads == 1 or seconds < _MIN_SHARED_SECONDS:
        return 1
    return min(_BLOCKS_PER_THREAD * threads, int(seconds / _MIN_BLOCK_SECONDS))


def _table(extents: Array, wide: tuple[ShardLayout, ...], first_column: int) -> Array:
    """Cuts blocks at the edges of shards, and finds each one's place in its shard."""
    shard_edges = np.cumsum([0, *(shard.lines for shard in wide)]) - first_column
    # After a segment of any length, the next shard's panels begin at its own edge.
    cuts = extents[:, 2:]
    past = (cuts - shard_edges[np.searchsorted(shard_edges, cuts, side="right") - 1]) % wide[0].panel_lines
    cuts -= past * (cuts < cuts.max())
    extents = extents[cuts[:, 0] < cuts[:, 1]]
    first = np.searchsorted(shard_edges, extents[:, 2], side="right") - 1
    pieces = np.searchsorted(shard_edges, extents[:, 3]) - first
    row, row_stop, column, column_stop = np.repeat(extents, pieces, axis=0).T
    shard = np.repeat(first - np.cumsum(pieces) + pieces, pieces) + np.arange(pieces.sum())
    column, column_stop = (
        np.maximum(column, shard_edges[shard]),
        np.minimum(column_stop, shard_edges[shard + 1]),
    )
    fields = [row, row_stop - row, column, column_stop - column, shard, column - shard_edges[shard]]
    return np.stack(fields, axis=1, dtype=np.int64)


@functools.lru_cache(maxsize=512)
def _item_blocks(
    kernel: Kernel,
    wide: tuple[ShardLayout, ...],
    rows: int,
    columns: range,
    items: int,
    traversal: str,
    threads: int,
    kept: int,
) -> tuple[Array, int]:
    """`kept` is how many scores of each row are selected, if a fixed number is."""
    caches, depth, scheme = cache_sizes(), wide[0].depth, kernel.scheme
    line_bytes, sum_bytes = depth * PANELS[scheme.wide].element_bytes, _SUM_BYTES[scheme.sums]
    seconds = len(columns) * max(
        2 * rows * depth / kernel.operations_per_second, line_bytes / _BYTES_PER_SECOND
    )
    in_all = _wanted_blocks(seconds * items, threads)
    wanted = ceil_div(in_all, items)
    if rows <= 2 * kernel.rows:  # bound by memory, where the start of each block breaks the stream
        wanted = min(wanted, 2 * threads)
    # One run of the narrow side is read again for every strip of columns, so it must stay in the private
    # cache. The sums are touched once a run; with a single run they are best consumed while still there.
    max_rows = round_up(caches.private_bytes // 2 // (RUN_DEPTH * min(sum_bytes, 8)), kernel.rows)
    max_sums = caches.private_bytes * (4 if depth > 2 * RUN_DEPTH else 1) / sum_bytes
    # The wider a row's first block, the nearer the cutoff that it gives is to the last one.
    least_rows = _REPACKED_ROWS if "rows" in wide[0].parts else _SELECTED_ROWS
    least_columns = min(
        _COLUMNS_PER_KEPT * kept, _MOST_SELECTED_COLUMNS, len(columns) * rows // (wanted * least_rows)
    )
    max_sums = max(max_sums, 2 * least_rows * least_columns)

    # An unpacked side's lines are packed into the private cache, a slab of depth at a time.
    slab_bytes = max(min(depth, PANELS[scheme.wide].slab_depth), 1) * PANELS[scheme.wide].element_bytes
    max_columns = caches.private_bytes // 4 // slab_bytes if wide[0].form == "unpacked" else len(columns)
    max_columns *= 8 if rows == 1 else 1  # one row mostly needs no packing, and long runs are read fastest

    def suits(candidate: BlockMap) -> bool:
        height, width = candidate.largest
        fits = height <= max_rows and width <= max_columns and max(height, 16) * width <= max_sums
        return fits and candidate.blocks >= wanted

    # Wide blocks suit best: each block copies its rows afresh, while its panels arrive by prefetch for free.
    unit_columns = round_up(
        max(_MIN_BLOCK_COLUMNS, min(least_columns, max_columns)),
        math.lcm(kernel.columns(rows), wide[0].panel_lines),
    )
    chosen = block_map((rows, len(columns)), (kernel.rows, unit_columns), suits)
    if traversal == "auto":
        traversal = chosen.traversal(depth * np.dtype(scheme.narrow).itemsize, line_bytes, caches)
    return _table(chosen.extents(traversal), wide, columns.start), min(threads, in_all)


def is_deep(kernel: Kernel, rows: int, columns: int, depth: int) -> bool:
    """Whether threads had better share a product's depth than its result (`_c/multiply/depth.c`)."""
    scheme, lines = kernel.scheme, max(rows, columns)
    is_plain = scheme.name in ("f32", "f32_f16", "f64", "f64_f32", "f64_f16")  # a slab is one run
    fits = lines**2 * _SUM_BYTES[scheme.sums] <= cache_sizes().private_bytes
    return is_plain and fits and rows > _LEAST_DEEP_ROWS and depth >= 8 * max(lines, RUN_DEPTH)


def shares_depth(kernel: Kernel, tile: Tile) -> bool:
    is_unpacked = tile.wide[0].form == "unpacked" and tile.items == 1 and not tile.epilogue.integer_sums
    return is_unpacked and is_deep(kernel, len(tile.rows), len(tile.columns), tile.depth)


def dense_blocks(kernel: Kernel, tile: Tile, threads: int) -> tuple[Array, int]:
    """One item's blocks, whose rows and sums fit the private cache, and how many threads they are worth."""
    if shares_depth(kernel, tile):
        return np.array([[0, len(tile.rows), 0, len(tile.columns), 0, tile.columns.start]]), threads
    kind = tile.output_kind
    kept = kind.k if isinstance(kind, TopK) and not tile.transposed else 0
    return _item_blocks(
        kernel, tile.wide, len(tile.rows), tile.columns, tile.items, tile.traversal, threads, kept
    )


@functools.lru_cache(maxsize=512)
def row_major_lines(kernel: Kernel, depth: int) -> int:
    """How many row-major lines to pack at a time: whole strips, within a part of the private cache."""
    line_bytes = max(depth, 1) * PANELS[kernel.scheme.wide].element_bytes
    unit = math.lcm(kernel.columns(kernel.rows), PANELS["int8"].lines)
    return max(1, cache_sizes().private_bytes // 6 // line_bytes // unit) * unit


@functools.lru_cache(maxsize=512)
def _scan_blocks(
    kernel: Kernel, wide: tuple[ShardLayout, ...], rows: int, columns: range, threads: int
) -> tuple[Array, int]:
    row_edges = np.linspace(0, rows, 1 + ceil_div(rows, _SCAN_ROWS)).astype(np.int64)
    height, depth = int(np.diff(row_edges).max()), wide[0].depth
    seconds = len(columns) * depth * max(2 * height / kernel.operations_per_second, 1 / _BYTES_PER_SECOND)
    unit = math.lcm(_MIN_BLOCK_COLUMNS, kernel.columns(height))
    most = max(unit, cache_sizes().private_bytes // 2 // (4 * max(height, _LEAST_SCAN_HEIGHT)) // unit * unit)
    width = round_up(ceil_div(len(columns), _wanted_blocks(seconds, threads)), unit)
    width = min(width, most)
    # Neighbouring lines are often alike. Steps of the golden ratio make the first blocks a fair sample.
    starts = np.arange(0, len(columns), width)
    starts = starts[np.argsort(np.arange(len(starts)) * _GOLDEN_RATIO % 1)]
    row, column = np.meshgrid(np.arange(len(row_edges) - 1), starts, indexing="ij")
    extents = [row_edges[row], row_edges[row + 1], column, np.minimum(column + width, len(columns))]
    return _table(np.stack(extents, axis=-1).reshape(-1, 4), wide, columns.start), width


def scan_blocks(kernel: Kernel, tile: Tile, threads: int) -> tuple[Array, int]:
    """Blocks whose sums stay in the private cache, and their greatest width.

    They come a run of rows at a time, so that its cutoffs are final before its candidates pile up.
    """
    return _scan_blocks(kernel, tile.wide, len(tile.rows), tile.columns, threads)


def sparse_blocks(
    kernel: Kernel, wide: tuple[ShardLayout, ...], indptr: Array, columns: range, threads: int
) -> Array:
    """Runs of rows with equal numbers of entries, one panel after another, so that the panel stays cached."""
    rows, panel_lines = len(indptr) - 1, wide[0].panel_lines
    edges = np.cumsum([0, *(shard.lines for shard in wide)]).clip(columns.start, columns.stop) - columns.start
    starts = np.concatenate([np.arange(*shard, panel_lines) for shard in pairwise(edges)])
    seconds = 2 * (int(indptr[-1] - indptr[0]) + rows) * max(len(columns), 16) / kernel.operations_per_second
    max_rows = cache_sizes().private_bytes // 4 // (panel_lines * _SUM_BYTES[kernel.scheme.sums])
    balanced = balanced_edges(indptr, ceil_div(_wanted_blocks(seconds, threads), len(starts)))
    row_edges = np.union1d(balanced, np.arange(0, rows, max_rows))
    row, column = np.meshgrid(np.arange(len(row_edges) - 1), np.arange(len(starts)))
    extents = [row_edges[row], row_edges[row + 1], starts[column], np.append(starts[1:], edges[-1])[column]]
    return _table(np.stack(extents, axis=-1).reshape(-1, 4), wide, columns.start)

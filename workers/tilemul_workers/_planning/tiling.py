"""The first level of the block map: a product's tiles, in the order that they are handed out.

The result is first cut into regions, each with one narrow shard, one run of wide shards that share a home,
and few enough bytes to be held at once. The block map then cuts each region into tiles.
"""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilemul_workers._cache.sharding import LINE_UNIT, Sharding
from tilemul_workers._engine.block_map import BlockMap, balanced_edges, block_map, cache_sizes
from tilemul_workers._engine.rounding import round_up
from tilemul_workers._engine.tile import MOST_ENTRIES
from tilemul_workers._planning.cost import Cost
from tilemul_workers._planning.plan import TileBounds
from tilemul_workers._planning.sparse_pairs import RowWork

# A tile costs about 5 ms of CPU in Ray, measured on a Zen 3 with caches that the tile before has emptied. So
# only sharing out justifies one below the first time. The second bounds the wait for a cancel or a turn.
_MIN_TILE_SECONDS, MAX_TILE_SECONDS = 0.08, 0.2
_TILES_PER_WORKER = 4


class Limits(NamedTuple):
    """What bounds a product's tiles. The defaults are for this process, which takes a region whole."""

    workers: int = 0
    threads: int = 1
    region_bytes: float = math.inf
    wide_breaks: frozenset[int] = frozenset()  # shards that must begin a run
    tile_scores: int = 0  # the most that a tile may hold
    selects: bool = False  # tiles select from their own scores as they go
    traversal: str = "auto"


def _wide_runs(wide: Sharding, limits: Limits) -> Iterator[range]:
    start, nbytes = 0, 0
    for index, layout in enumerate(wide.layouts[0]):
        nbytes += layout.nbytes
        if index > start and (nbytes > limits.region_bytes or index in limits.wide_breaks):
            yield range(start, index)
            start, nbytes = index, layout.nbytes
    if len(wide):
        yield range(start, len(wide))


def _tile_core_seconds(total: float, limits: Limits) -> float:
    each = total / limits.workers
    # Each cut across a top-k row starts its search afresh, so top-k takes as few tiles as will share out.
    parts = 1 if limits.selects else _TILES_PER_WORKER
    return min(
        max(each / parts, min(each, _MIN_TILE_SECONDS * limits.threads)), MAX_TILE_SECONDS * limits.threads
    )


def _region_map(shape: tuple[int, int], cost: Cost, seconds: float, limits: Limits) -> BlockMap:
    kind = cost.output_kind

    def suits(candidate: BlockMap) -> bool:
        rows, columns = candidate.largest
        lines, length = (columns, rows) if cost.transposed else (rows, columns)
        scores = lines * (kind.held(length) if limits.selects else length)
        # The slack keeps a cut that is even but for rounding from being halved again.
        return scores <= limits.tile_scores and cost.core_seconds(rows, columns) <= 1.2 * seconds

    unit, columns = (16, LINE_UNIT), shape[1]
    if limits.selects and not cost.transposed:
        width = min(round_up(columns // (2 * limits.workers) + 1, LINE_UNIT), 1 << 18)
        if 64 * kind.kept(columns) >= columns and columns <= limits.tile_scores:
            unit = 1, round_up(columns, LINE_UNIT)  # joining parts of a row would cost more than sorting it
        elif 16 * kind.held(width) <= limits.tile_scores:
            unit = 16, width
    return block_map(shape, unit, suits)


def _extents(narrow: Sharding, index: int, chosen: BlockMap, traversal: str) -> list[list[int]]:
    row_edges = None
    if narrow.line_starts is not None:
        lines = narrow.lines(index)
        row_edges = balanced_edges(narrow.line_starts[lines.start : lines.stop + 1], chosen.counts[0])
    extents: list[list[int]] = chosen.extents(traversal, row_edges).tolist()
    return extents


def _panel_edge(wide: Sharding, line: int) -> int:
    """The nearest place, at or before this line, where a tile can begin. A segment may have any length."""
    edge = wide.edges[bisect.bisect(wide.edges, line) - 1]
    return line - (line - edge) % wide.layouts[0][0].panel_lines


def _cut(narrow: Sharding, wide: Sharding, cost: Cost, limits: Limits) -> tuple[tuple[TileBounds, ...], str]:
    tiles, traversal = [], "linear" if limits.traversal == "auto" else limits.traversal
    total = (
        cost.core_seconds(narrow.edges[-1], wide.edges[-1])
        * wide.groups[-1].stop
        / max(wide.groups[0].stop, 1)
    )
    for run in _wide_runs(wide, limits):
        left, width = wide.edges[run.start], wide.edges[run.stop] - wide.edges[run.start]
        for index, layout in enumerate(narrow.layouts[0]):
            top, extents = narrow.edges[index], [[0, layout.lines, 0, width]]
            if limits.workers:
                seconds = _tile_core_seconds(total or MAX_TILE_SECONDS, limits)
                chosen = _region_map((layout.lines, width), cost, seconds, limits)
                if limits.traversal == "auto":
                    traversal = chosen.traversal(layout.nbytes / layout.lines, cost.line_bytes, cache_sizes())
                extents = _extents(narrow, index, chosen, traversal)
            for group in range(len(wide.groups)):
                for row, row_stop, column, column_stop in extents:
                    rows = range(top + row, top + row_stop)
                    columns = range(_panel_edge(wide, left + column), _panel_edge(wide, left + column_stop))
                    if not columns:
                        continue
                    shards = range(
                        bisect.bisect(wide.edges, columns.start) - 1,
                        bisect.bisect_left(wide.edges, columns.stop),
                    )
                    tiles.append(
                        TileBounds(
                            rows, columns, group, index, shards, cost.core_seconds(len(rows), len(columns))
                        )
                    )
    return tuple(tiles), traversal


def _cut_by_work(narrow: Sharding, wide: Sharding, work: RowWork, limits: Limits) -> Iterator[TileBounds]:
    """For two sparse sides: a tile takes whole wide shards, and the rows that its time and room allow."""
    assert wide.line_starts is not None
    most_seconds, most_held = math.inf, limits.tile_scores or MOST_ENTRIES
    if limits.workers:
        most_seconds = _tile_core_seconds(work.seconds[-1], limits._replace(selects=False))
    for run in _wide_runs(wide, limits):
        columns = range(wide.edges[run.start], wide.edges[run.stop])
        entries = wide.line_starts[columns.stop] - wide.line_starts[columns.start]
        share = max(entries / max(wide.line_starts[-1], 1), len(columns) / wide.edges[-1])
        for index in range(len(narrow)):
            top, bottom = narrow.edges[index : index + 2]
            while top < bottom:
                in_time = work.seconds.searchsorted(work.seconds[top] + most_seconds / share)
                in_room = work.held.searchsorted(work.held[top] + most_held, "right") - 1
                stop = max(top + 1, int(min(in_time, in_room, bottom)))
                seconds = float(share * (work.seconds[stop] - work.seconds[top]))
                yield TileBounds(range(top, stop), columns, 0, index, run, seconds)
                top = stop


def cut(narrow: Sharding, wide: Sharding, cost: Cost, limits: Limits) -> tuple[tuple[TileBounds, ...], str]:
    """The tiles and their traversal."""
    if cost.row_work is not None:
        return tuple(_cut_by_work(narrow, wide, cost.row_work, limits)), "linear"
    return _cut(narrow, wide, cost, limits)

"""Cuts one side into shards. The cut follows from the side alone, so every product finds the same."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.block_map import balanced_edges, cache_sizes
from tilemul_workers._engine.forms import Form, ShardLayout
from tilemul_workers._engine.schemes import GROUP_DEPTH, PANELS, SPARSE_PANEL_LINES
from tilemul_workers._planning.packed_side import Source
from tilemul_workers._types import ceil_div, round_up

LINE_UNIT = 64
"""Shards and tiles begin at multiples of this many lines, which every panel width divides."""


@dataclass(frozen=True, eq=False)
class Sharding:
    edges: tuple[int, ...]  # along the lines
    groups: tuple[slice, ...]  # along the depth
    layouts: tuple[tuple[ShardLayout, ...], ...]  # by group, then along the lines
    line_starts: Array | None = None

    def __len__(self) -> int:
        return len(self.edges) - 1

    def lines(self, index: int) -> slice:
        return slice(self.edges[index], self.edges[index + 1])

    @functools.cached_property
    def sizes(self) -> dict[tuple[int, int], int]:
        """Each shard's bytes by group and index, with neighbours along the lines in order."""
        return {
            (group, index): self.layouts[group][index].nbytes
            for index in range(len(self))
            for group in range(len(self.groups))
        }

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


def _panel_lines(form: Form, dtype: str, lines: int, line_bytes: int, shard_bytes: int) -> int:
    if form == "columns":
        # A sparse sum cannot be split along depth, so a deep side takes narrower panels to fit a shard.
        fitting = [
            width for width in SPARSE_PANEL_LINES if width == 1 or width * line_bytes <= 4 * shard_bytes
        ]
        width = next((width for width in fitting if width >= lines), fitting[-1])
        # Entries pick from all over a panel, so a second pass is cheap if it keeps the panel cached.
        halve = (
            width == SPARSE_PANEL_LINES[-1] and 1 < width * line_bytes / cache_sizes().last_level_bytes <= 2
        )
        return width // 2 if halve else width
    return 1 if form == "rows" else PANELS["int8" if form == "scan" else dtype].lines


@functools.lru_cache(maxsize=1024)
def _dense(form: Form, dtype: str, lines: int, depth: int, group_depth: int, shard_bytes: int) -> Sharding:
    groups = tuple(
        slice(start, min(start + group_depth, depth)) for start in range(0, max(depth, 1), group_depth)
    )
    line_bytes = max(16, min(depth, group_depth) * (DTYPES[dtype].itemsize + (form == "scan")))
    panel_lines = _panel_lines(form, dtype, lines, line_bytes, shard_bytes)
    unit = LINE_UNIT if LINE_UNIT * line_bytes <= shard_bytes else panel_lines
    most = max(unit, shard_bytes // line_bytes // unit * unit)
    each = round_up(ceil_div(lines, ceil_div(lines, most)), unit) if lines else 1
    edges = (*range(0, lines, each), lines)
    layouts = tuple(
        tuple(
            ShardLayout(form, dtype, stop - start, group.stop - group.start, panel_lines)
            for start, stop in pairwise(edges)
        )
        for group in groups
    )
    return Sharding(edges, groups, layouts)


def shard(source: Source, splits_depth: bool, shard_bytes: int) -> Sharding:
    lines, depth, starts = source.side.lines, source.side.depth, source.line_starts
    if starts is None:
        return _dense(
            source.form,
            source.dtype,
            lines,
            depth,
            GROUP_DEPTH if splits_depth else max(depth, 1),
            shard_bytes,
        )
    nbytes = int(starts[-1]) * (DTYPES[source.dtype].itemsize + 4) + starts.nbytes
    edges = tuple(np.unique(balanced_edges(starts, ceil_div(nbytes, shard_bytes))).tolist())
    layouts = tuple(
        ShardLayout("csr", source.dtype, stop - start, depth, nonzeros=int(starts[stop] - starts[start]))
        for start, stop in pairwise(edges)
    )
    return Sharding(edges, (slice(0, depth),), (layouts,), starts)

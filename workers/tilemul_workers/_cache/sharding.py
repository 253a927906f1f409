"""Cuts one side into shards. The cut follows from each segment alone, so every product finds the same."""

import dataclasses
import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.bands import band_lines, least_shards
from tilemul_workers._engine.block_map import balanced_edges
from tilemul_workers._engine.forms import FORMS, ShardLayout
from tilemul_workers._engine.groups import Grouping
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._machine.cached import cached_property

LINE_UNIT = 64
"""In a segment, shards and tiles begin at multiples of this many lines, which every panel width divides."""


@dataclass(frozen=True, eq=False)
class Sharding:
    """Where a side's shards begin and end. A shard is known by its group of depth and its index."""

    edges: tuple[int, ...]  # along the lines
    groups: tuple[slice, ...]  # along the depth
    layouts: tuple[tuple[ShardLayout, ...], ...]  # by group, then by index
    origins: tuple[tuple[int, int], ...]  # by index: the shard's segment, and its first line there
    line_starts: Array | None = None  # a sparse side's `indptr`

    def __len__(self) -> int:
        return len(self.edges) - 1

    def lines(self, index: int) -> slice:
        return slice(self.edges[index], self.edges[index + 1])

    @cached_property
    def sizes(self) -> dict[tuple[int, int], int]:
        """Each shard's bytes by group and index, with neighbours along the lines in order."""
        return {
            (group, index): self.layouts[group][index].nbytes
            for index in range(len(self))
            for group in range(len(self.groups))
        }

    @cached_property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


@functools.lru_cache(maxsize=1024)
def dense_sharding(
    form: str,
    dtype: str,
    segment_lines: tuple[int, ...],
    depth: int,
    group_depth: int,
    shard_bytes: int,
    grouping: Grouping | None = None,
) -> Sharding:
    """Shards of nearly equal length within each segment, none much over `shard_bytes`."""
    groups = tuple(slice(at, min(at + group_depth, depth)) for at in range(0, max(depth, 1), group_depth))
    bits = grouping.bits if grouping else 8 * (DTYPES[dtype].itemsize + FORMS[form].copy_bytes)
    line_bytes = max(16, min(depth, group_depth) * bits // 8)
    panel_lines = FORMS[form].panel_lines(dtype, sum(segment_lines), line_bytes, shard_bytes)
    unit = LINE_UNIT if LINE_UNIT * line_bytes <= shard_bytes else panel_lines
    most = max(unit, shard_bytes // line_bytes // unit * unit)
    edges, origins = [0], []
    for segment, lines in enumerate(segment_lines):
        each = round_up(ceil_div(lines, ceil_div(lines, most)), unit) if lines else 1
        for start in range(0, lines, each):
            origins.append((segment, start))
            edges.append(edges[-1] + min(each, lines - start))
    layouts = tuple(
        tuple(
            ShardLayout(form, dtype, stop - start, group.stop - group.start, panel_lines, grouping=grouping)
            for start, stop in pairwise(edges)
        )
        for group in groups
    )
    return Sharding(tuple(edges), groups, layouts, tuple(origins))


def in_one_piece(form: str, dtype: str, lines: int, depth: int, group_depth: int = 0) -> Sharding:
    """The sharding of a dense side that is read where it lies, so that no size limits it."""
    return dense_sharding(form, dtype, (lines,), depth, group_depth or max(depth, 1), 1 << 60)


@functools.lru_cache(maxsize=256)
def with_prefixes(sharding: Sharding, prefix: int, shards: frozenset[int]) -> Sharding:
    """The same cut, with PCA prefixes of this length in these shards, and none in the others."""
    [layouts] = sharding.layouts
    changed = tuple(
        layout._replace(prefix=prefix * (index in shards)) for index, layout in enumerate(layouts)
    )
    return dataclasses.replace(sharding, layouts=(changed,))


def sparse_sharding(
    form: str, dtype: str, line_starts: Array, depth: int, shard_bytes: int, other_lines: int = 1
) -> Sharding:
    """Shards with nearly equal numbers of entries, over the whole depth. Only bands heed `other_lines`."""
    whole = ShardLayout(form, dtype, len(line_starts) - 1, depth, nonzeros=int(line_starts[-1]))
    if form == "bands":
        whole = whole._replace(panel_lines=band_lines(whole, other_lines))
        count = max(ceil_div(whole.nbytes, shard_bytes), least_shards(whole, line_starts))
    else:  # each row looks its terms up again in each shard of posting lists, so those are larger
        count = ceil_div(max(whole.nbytes // (1 if form == "csr" else 2), line_starts.nbytes), shard_bytes)
    edges = tuple(np.unique(balanced_edges(line_starts, count)).tolist())
    layouts = tuple(
        whole._replace(lines=stop - start, nonzeros=int(line_starts[stop] - line_starts[start]))
        for start, stop in pairwise(edges)
    )
    return Sharding(edges, (slice(0, depth),), (layouts,), tuple((0, at) for at in edges[:-1]), line_starts)

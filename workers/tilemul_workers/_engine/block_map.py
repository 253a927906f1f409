"""Cuts a rectangle into numbered blocks, after ruy's block map.

It serves twice: for a job's tiles, which go to workers, and for a tile's blocks, which go to threads. The
long side is cut into near-square regions, each region into a power-of-two grid, and a curve walks each grid
so that blocks close in number share operands. All sizes count units, which are kernel tiles or more.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.rounding import ceil_div

_MIN_REGION_UNITS_LOG2 = 3


@dataclass(frozen=True)
class CacheSizes:
    """The CPU caches that blocks are sized for."""

    private_bytes: int = 512 << 10
    last_level_bytes: int = 16 << 20


@functools.cache
def cache_sizes() -> CacheSizes:
    """This machine's second and last levels as Linux reports them, and common sizes elsewhere."""
    try:
        sizes = {
            int((index / "level").read_text()): int((index / "size").read_text().strip("K\n")) << 10
            for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        }
        return CacheSizes(max(sizes[2], 128 << 10), sizes[max(sizes)])
    except (OSError, ValueError, KeyError):
        return CacheSizes()


def _floor_log2(value: int) -> int:
    return max(value, 1).bit_length() - 1


def rectangularness_log2(long_units: int, short_units: int) -> int:
    """How often to halve the long side: until near square, while a thin region keeps about eight units."""
    kept_log2 = max(0, _MIN_REGION_UNITS_LOG2 - _floor_log2(short_units))
    return max(0, min(_floor_log2(long_units // short_units), _floor_log2(long_units) - kept_log2))


def _even_bits(index: Array, grid_log2: int) -> Array:
    return sum((((index >> 2 * bit) & 1) << bit for bit in range(grid_log2)), np.zeros_like(index))


def _hilbert(index: Array, grid_log2: int) -> tuple[Array, Array]:
    row, column = np.zeros_like(index), np.zeros_like(index)
    for level in range(grid_log2):
        side, quadrant = 1 << level, (index >> 2 * level) & 3
        # The first quadrant is mirrored in the diagonal, the last in the other one, so that the ends meet.
        row, column = (
            np.choose(quadrant, [column, row + side, row + side, side - 1 - column]),
            np.choose(quadrant, [row, column, column + side, 2 * side - 1 - row]),
        )
    return row, column


def walk(traversal: str, grid_log2: int) -> tuple[Array, Array]:
    """The row and the column of each block of a square grid, in order."""
    index = np.arange(4**grid_log2)
    if traversal == "linear":
        return index & (1 << grid_log2) - 1, index >> grid_log2
    if traversal == "hilbert":
        return _hilbert(index, grid_log2)
    row, column = _even_bits(index, grid_log2), _even_bits(index >> 1, grid_log2)
    return (row ^ column if traversal == "u" else row), column


def edges(length: int, unit: int, parts: int) -> Array:
    """The edges of `parts` runs of whole units. The first ones take the spare units."""
    each, spare = divmod(ceil_div(length, unit), parts)
    index = np.arange(parts + 1)
    return np.minimum((index * each + np.minimum(index, spare)) * unit, length)


@dataclass(frozen=True)
class BlockMap:
    """One cut of a rectangle: 2**regions_log2 regions along each axis, each a square grid of blocks."""

    shape: tuple[int, int]
    unit: tuple[int, int]
    regions_log2: tuple[int, int]
    grid_log2: int

    @property
    def counts(self) -> tuple[int, int]:
        return 1 << self.regions_log2[0] + self.grid_log2, 1 << self.regions_log2[1] + self.grid_log2

    @property
    def blocks(self) -> int:
        return self.counts[0] * self.counts[1]

    @property
    def largest(self) -> tuple[int, int]:
        rows, columns = (
            min(length, ceil_div(ceil_div(length, unit), count) * unit)
            for length, unit, count in zip(self.shape, self.unit, self.counts, strict=True)
        )
        return rows, columns

    def traversal(self, row_bytes: float, column_bytes: float, caches: CacheSizes) -> str:
        """The simplest walk that suits a region's operands, given the bytes of one line of each side."""
        rows, columns = (length >> log2 for length, log2 in zip(self.shape, self.regions_log2, strict=True))
        operand_bytes = rows * row_bytes + columns * column_bytes
        if operand_bytes <= caches.private_bytes:
            return "linear"
        return "u" if operand_bytes <= caches.last_level_bytes else "hilbert"

    def extents(self, traversal: str, row_edges: Array | None = None) -> Array:
        """Row start, row stop, column start and column stop of each block, in order.

        `row_edges` replaces the even cut of the rows, where rows differ in cost. Empty blocks are left out.
        """
        if row_edges is None:
            row_edges = edges(self.shape[0], self.unit[0], self.counts[0])
        column_edges = edges(self.shape[1], self.unit[1], self.counts[1])
        row, column = walk(traversal, self.grid_log2)
        region = np.arange(1 << sum(self.regions_log2))[:, None]
        row = (row + (region >> self.regions_log2[1] << self.grid_log2)).ravel()
        column = (column + (region % (1 << self.regions_log2[1]) << self.grid_log2)).ravel()
        found = np.stack([row_edges[row], row_edges[row + 1], column_edges[column], column_edges[column + 1]])
        return np.ascontiguousarray(found.T[found[0] < found[1]])


def _finer_and_finer(shape: tuple[int, int], unit: tuple[int, int]) -> Iterator[BlockMap]:
    units = [max(1, ceil_div(length, size)) for length, size in zip(shape, unit, strict=True)]
    long, short = max(units), min(units)

    def with_cuts(regions_log2: int, grid_log2: int) -> BlockMap:
        return BlockMap(
            shape, unit, (regions_log2, 0) if units[0] >= units[1] else (0, regions_log2), grid_log2
        )

    square_log2 = rectangularness_log2(long, short)
    finest_log2 = min(_floor_log2(short), _floor_log2(long) - square_log2)
    for regions_log2 in range(square_log2):
        yield with_cuts(regions_log2, 0)
    for grid_log2 in range(finest_log2 + 1):
        yield with_cuts(square_log2, grid_log2)
        # Half a step between two grids, which differ fourfold; after the finest, only the long side is left.
        last_log2 = square_log2 + 1 if grid_log2 < finest_log2 else _floor_log2(long) - grid_log2
        for regions_log2 in range(square_log2 + 1, last_log2 + 1):
            yield with_cuts(regions_log2, grid_log2)


def block_map(shape: tuple[int, int], unit: tuple[int, int], suits: Callable[[BlockMap], bool]) -> BlockMap:
    """The coarsest map that suits the caller, or else the finest. Bigger blocks amortize more."""
    for candidate in _finer_and_finer(shape, unit):
        if suits(candidate):
            break
    return candidate


def balanced_edges(indptr: Array, parts: int) -> Array:
    """Cuts a sparse matrix's rows into runs of about equal cost: one for each row and each stored entry."""
    rows = len(indptr) - 1
    candidates = np.append(np.arange(0, rows, max(1, rows // (1024 * parts))), rows)
    cost = indptr[candidates] - indptr[0] + candidates
    found: Array = candidates[np.searchsorted(cost, np.arange(parts + 1) * int(cost[-1]) // parts)]
    return found

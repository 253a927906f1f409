"""Plans a product that has a source or a sink: chooses the blocks that are read, and their order.

One side's block stays while the other side streams past it, so the larger it is, the fewer times that side is
read. Or a tile's sums stay, while both sides stream past it along the depth.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import BFLOAT16, Array
from tilemul._contract.errors import TooLargeError
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import GROUP_DEPTH, RUN_DEPTH
from tilemul_workers._operands.side import Side
from tilemul_workers._operands.source import SLAB_BYTES, SourceSide, runs
from tilemul_workers._planning.less_work import mirrored
from tilemul_workers._planning.stream_plan import (
    OPERATIONS_PER_THREAD_SECOND,
    RETURNED_BYTES,
    STEP_SECONDS,
    Bounds,
    Room,
    StreamPlan,
    Workers,
)
from tilemul_workers._product.product import Product

# Reading is weighed as on a slow network, so that fewer passes win unless the blocks get too thin.
_READ_BYTES_PER_SECOND = 100e6
_SUM_BYTES_PER_SECOND = 8e9  # of a tile's memory, in each step along the depth
_THIN_LINES = 32  # a block of so many lines runs at half speed
_COSTLY_BYTES = 8 << 30  # holding so much counts as doubling the time, so memory does not grow with the data
_WITHOUT_OVERLAP = 1.15
_MOST_KERNEL_BYTES = 256 << 20
_LEAST_KERNEL_LINES = 32  # a panel, and some rows beside it
_LEAST_READERS = 2  # one waits for the store while another decodes
_LEAST_STEP_DEPTH = 1024
_MOST_STEPS = 1 << 21


def _step_depths(product: Product) -> list[int]:
    """How deep a step may be, deepest first. A norm or a distance needs whole lines."""
    a, b, options = product.a, product.b, product.options
    bits = 8 * (a.matrix.dtype.itemsize + b.matrix.dtype.itemsize) + a.depth.bit_length()
    may_overflow = product.signature.sums == "integer" and bits >= 63  # a part, where the whole does not
    depths = set()
    if a.can_cut_depth and b.can_cut_depth and options.metric == "dot" and not may_overflow:
        depths.add(GROUP_DEPTH)
        pairs_terms = options.mode == "fast" and a.matrix.dtype == b.matrix.dtype == BFLOAT16
        if not pairs_terms and options.kernel != "cuda":  # those kernels cannot go on from a sum
            aligned = math.lcm(RUN_DEPTH, *(x.chunks[1] for x in (a, b) if isinstance(x, SourceSide)))
            depths |= {each << power for each in (RUN_DEPTH, aligned) for power in range(8)}
    most = min(GROUP_DEPTH, a.depth - 1)
    return [a.depth, *sorted((depth for depth in depths if _LEAST_STEP_DEPTH <= depth <= most), reverse=True)]


def _cut_depth(depth: int, step: int) -> list[range]:
    if step == depth:
        return [range(depth)]
    return [part for group in runs(range(depth), GROUP_DEPTH) for part in runs(group, step)]


def _waste(edges: Any, chunk: int, length: int) -> Any:
    """How many times blocks with these edges decode an axis, since they begin and end within chunks."""
    spanned = np.minimum(edges + chunk - np.gcd(edges, chunk), length)
    return np.where(edges < length, spanned / np.maximum(edges, 1), 1)


class _Axis(NamedTuple):
    """The sizes that one side's blocks may have, and what follows from each."""

    edges: Array
    counts: Array
    block_bytes: Array
    pass_bytes: Array  # to read all of the side once


def _axis(side: Side[Any], unit: int, depth: int, *, is_here: bool) -> _Axis:
    """Blocks have a multiple of `unit` lines. Those that also follow a source's chunks waste no reading."""
    length, (chunk, chunk_depth) = max(side.lines, 1), side.chunks if isinstance(side, SourceSide) else (1, 1)
    aligned, sizes = math.lcm(unit, chunk if chunk > 1 else 64), {length}
    if side.can_cut_lines:
        sizes |= {round_up(ceil_div(length, parts), aligned) for parts in range(2, 9)}
        sizes |= {each << power for each in (unit, aligned) for power in range(length.bit_length())}
    edges = np.array(sorted(size for size in sizes if size <= length))
    is_free = is_here and not isinstance(side, SourceSide)
    value_bytes = 0 if is_free else side.matrix.nbytes / max(side.lines * side.depth, 1)
    waste = _waste(edges, chunk, length) * _waste(depth, chunk_depth, side.depth)
    lines = edges.astype(float)
    return _Axis(
        lines, np.ceil(length / lines), lines * depth * value_bytes, waste * length * side.depth * value_bytes
    )


def _tile_bytes(product: Product, rows: Array, columns: Array, *, is_cut: bool) -> Any:
    """The memory for tiles: the one that is multiplied, and the one before, which is written or joined."""
    kind = product.output_kind
    if is_cut:  # exact integers are finished as Python's
        return rows * columns * (160 if product.signature.sums == "integer" else 48 if kind.selects else 32)
    if kind.selects:
        return rows * np.minimum(columns, kind.held(product.b.lines)) * 64
    return rows * columns * product.signature.dtype.itemsize * 3


class _Choice(NamedTuple):
    cost: float
    edges: tuple[int, int]
    depth: int  # of a step
    by_rows: bool  # `a`'s block stays while `b` streams
    steps_ahead: int
    block_bytes: int
    held_bytes: int  # blocks and tiles


class _Readers(NamedTuple):
    threads: int
    slab_bytes: int  # what one of them decodes at a time


def _choices(
    product: Product,
    workers: Workers,
    readers: _Readers,
    depth: int,
    unit: tuple[int, int],
    room: int,
    *,
    is_written: bool,
) -> Iterator[_Choice]:
    """For each order of steps, the cheapest blocks that fit in `room`, from a table of all pairs of sizes."""
    is_square = product.output_kind.mirrored
    is_cut, units = depth < product.a.depth, [math.lcm(*unit)] * 2 if is_square else unit
    a, b = (
        _Axis(*(column.reshape(shape) for column in _axis(side, own, depth, is_here=workers.are_here)))
        for side, own, shape in zip((product.a, product.b), units, ((-1, 1), (1, -1)), strict=True)
    )
    share = (1 + 1 / a.counts) / 2 if is_square else 1
    steps = a.counts * b.counts * share * (ceil_div(product.a.depth, depth) if is_cut else 1)
    turns = a.counts * b.counts * share * (ceil_div(product.a.depth, GROUP_DEPTH) if is_cut else 1)
    tile_bytes = _tile_bytes(product, a.edges, b.edges, is_cut=is_cut)
    is_shared = product.a.has_lines_of(product.b) & (a.counts * b.counts == 1)  # one block serves both
    fits = (steps <= _MOST_STEPS) & ((a.edges == b.edges) | (not is_square))
    if not (workers.are_here or (is_written and (not is_cut or product.a.depth <= GROUP_DEPTH))):
        fits &= tile_bytes <= 8 * RETURNED_BYTES
    seconds = product.operations * share / (OPERATIONS_PER_THREAD_SECOND * workers.threads)
    seconds = seconds * (1 + _THIN_LINES / a.edges + _THIN_LINES / b.edges)
    seconds = seconds + steps * (STEP_SECONDS + is_cut * tile_bytes / _SUM_BYTES_PER_SECOND)
    for by_rows, overlaps in itertools.product((True, False), repeat=2):
        staying, passing = (a, b) if by_rows else (b, a)
        both = np.where(is_shared, a.block_bytes, a.block_bytes + b.block_bytes)
        if is_cut:
            ahead, traffic = both, (a.pass_bytes * b.counts + b.pass_bytes * a.counts) * share
        else:
            ahead = np.where(
                passing.counts > 1, passing.block_bytes, staying.block_bytes * (staying.counts > 1)
            )
            traffic = staying.pass_bytes * np.clip(workers.number / staying.counts, 1, passing.counts)
            traffic = traffic + passing.pass_bytes * np.where(passing.counts > 1, staying.counts * share, 1)
        # Small blocks are read several at once, to give each reader a slab.
        count = np.ceil(readers.threads * readers.slab_bytes / np.maximum(ahead, 1))
        count = np.broadcast_to(np.clip(count, 1, readers.threads if overlaps else 1), steps.shape)
        blocks = both + ahead * count * overlaps
        cost = (
            (seconds + traffic / (1 + is_shared) / _READ_BYTES_PER_SECOND)
            * np.ceil(turns / workers.number)
            / turns
        )
        cost = cost * (1 + (blocks + tile_bytes) / _COSTLY_BYTES) * (1 if overlaps else _WITHOUT_OVERLAP)
        cost = np.where(fits & (blocks + tile_bytes <= room), cost, np.inf)
        if np.isfinite(cost[at := np.unravel_index(cost.argmin(), cost.shape)]):
            edges = int(a.edges[at[0], 0]), int(b.edges[0, at[1]])
            held_bytes = int((blocks + tile_bytes)[at])
            yield _Choice(cost[at], edges, depth, by_rows, int(count[at]), math.ceil(blocks[at]), held_bytes)


def _steps(product: Product, choice: _Choice, depths: list[range]) -> list[Bounds]:
    rows, columns = map(runs, (range(product.a.lines), range(product.b.lines)), choice.edges)
    tiles = itertools.product(rows, columns) if choice.by_rows else ((y, x) for x in columns for y in rows)
    mask, is_square = product.mask, product.output_kind.mirrored
    return [
        Bounds(own_rows, own_columns, depth)
        for own_rows, own_columns in tiles
        if not (is_square and own_columns.start < own_rows.start)
        and not (mask and mask.rules_out(own_rows.start, own_rows.stop, own_columns.stop))
        for depth in depths
    ]


def _kernel_bytes(product: Product, depth: int, budget: int) -> int:
    """The room for packing and converting within a step of this depth."""
    is_wide = product.signature.sums == "float64" or product.signature.dtype == np.int64
    line_bytes = min(depth, GROUP_DEPTH) * (8 if is_wide else 4)
    return max(min(budget // 4, _MOST_KERNEL_BYTES), _LEAST_KERNEL_LINES * line_bytes)


def plan_stream(
    product: Product, workers: Workers, chunks: tuple[int, int] | None, *, is_written: bool
) -> StreamPlan:
    """The plan for a result in memory, or one that `is_written` by these chunks or by any."""
    budget, unit = workers.memory_bytes, chunks or (1, 1)
    slab_bytes = min(SLAB_BYTES, budget // 64)
    decoded = max((max(reader.chunk_bytes, slab_bytes) for reader in product.readers), default=0)
    reader_bytes = 2 * decoded  # a reader holds a slab as it is stored, and again decoded
    threads = max(1, min(max(_LEAST_READERS, workers.threads), budget // 8 // max(reader_bytes, 1)))
    readers = _Readers(threads, decoded)
    fixed_bytes = {
        depth: _kernel_bytes(product, depth, budget) * 3 // 4 + threads * reader_bytes
        for depth in _step_depths(product)
    }
    for candidate in dict.fromkeys((mirrored(product), product)):
        choices = [
            choice
            for depth, fixed in fixed_bytes.items()
            for choice in _choices(
                candidate, workers, readers, depth, unit, budget - fixed, is_written=is_written
            )
        ]
        if best := min(choices, key=lambda choice: choice.cost, default=None):
            kernel_bytes = _kernel_bytes(product, best.depth, budget)
            room = Room(best.block_bytes, best.steps_ahead, kernel_bytes, threads, slab_bytes)
            depths = _cut_depth(product.a.depth, best.depth)
            memory_bytes = fixed_bytes[best.depth] + best.held_bytes
            steps = _steps(candidate, best, depths)
            return StreamPlan(candidate, workers, steps, depths, best.edges, room, memory_bytes, is_written)
    written = f" and one of the result has {unit[0]:,} x {unit[1]:,} values" if chunks else ""
    raise TooLargeError(
        f"this product cannot be cut to fit in {budget:,} bytes of memory, where reading one chunk takes "
        f"{reader_bytes:,}{written}; raise memory_bytes, or store the operands and the result "
        "in smaller chunks"
    )

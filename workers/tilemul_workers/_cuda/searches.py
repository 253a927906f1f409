"""The two ways to select on a GPU: from the plain product, and by the 8-bit scan (`_c/cuda/scan.cuh`)."""

from collections.abc import Iterator

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._cuda.arguments import TYPE_CODES, selection_of, struct
from tilemul_workers._cuda.collectors import Selector
from tilemul_workers._cuda.operands import WideRun, lines_at
from tilemul_workers._cuda.scores import Scores, byte_block_rows, cut
from tilemul_workers._cuda.workspace import Workspace
from tilemul_workers._engine.gpu_forms import fragment_depth, row_depth
from tilemul_workers._engine.gpu_shapes import BLOCK_LINES, BYTE_BLOCK_ROWS, THREADS
from tilemul_workers._engine.rounding import ceil_div

# A chunk that makes the columns so far g times as many holds about k (g - 1) that enter, and as many times
# that as the bound is loose. So slow growth rescores least, and quick growth launches least.
_GROWTH, _GROWTH_FOR_FEW_ROWS = 4, 32
_CANDIDATES_PER_K = 128
_LEAST_CAPACITY, _MOST_CAPACITY = 4096, 1 << 18
_CANDIDATE_BYTES = 12
_FACTS_BYTES = 16
_MOST_ROWS_BETWEEN = 24  # two rows that are searched again: up to this, one pass for both is the quicker


def search_plainly(scores: Scores, selector: Selector, rows: range) -> None:
    """Selects from the plain product of some narrow lines, which in a transposed tile must be all."""
    narrow, wide = scores.pieces(rows, selector.most_rows)
    if scores.tile.transposed:
        batches = [[(some, run) for some in narrow] for run in wide]
    else:
        batches = [[(some, run) for run in wide] for some in narrow]
    for pairs in batches:
        selection = None
        for pair in pairs:
            piece = scores.compute(*pair, "scores 0")
            selection = selection or struct("Selection", **selector.begin(piece.rows, len(piece.columns)))
            selection.scores, selection.capacity = piece.address, piece.pitch
            selection.first_column, selection.columns = piece.columns.start, len(piece.columns)
            selector.offer(selection)
            selection.is_fresh = False
        selector.fetch()
        selector.take()


def _centre(run: WideRun) -> int:
    parts = run.layout.parts
    return run.shard.address + parts["centre"].offset if "centre" in parts else 0


def _quantize(space: Workspace, run: WideRun) -> None:
    """Makes the int8 copy of the run's whole shard."""
    layout, whole = run.layout, run._replace(line=0)
    arguments = struct(
        "Fragmenting",
        source=lines_at(
            whole.part("rows"), DTYPES[layout.dtype], layout.lines, layout.depth, row_depth(layout.depth)
        ),
        centre=_centre(run),
        fragments=whole.part("fragments"),
        by_line=whole.part("facts"),
        padded_depth=fragment_depth(layout.depth),
    )
    space.launch("quantize", arguments, layout.padded_lines * 32 // THREADS)
    run.shard.is_quantized = True


def _chunks(blocks: int, k: int, *, has_few_rows: bool) -> Iterator[range]:
    """A threshold's bar never rises, so it takes one. Every column of a top-k's first is a candidate."""
    growth = _GROWTH_FOR_FEW_ROWS if has_few_rows else _GROWTH
    start, stop = 0, max(ceil_div(4 * k, BLOCK_LINES), 4 if has_few_rows else 1) if k else blocks
    while start < blocks:
        stop = blocks if 2 * stop > blocks else stop
        yield range(start, stop)
        start, stop = stop, stop * growth


def _runs_around(overflowed: Array) -> list[range]:
    rows = np.flatnonzero(overflowed)
    groups = np.split(rows, np.flatnonzero(np.diff(rows) > _MOST_ROWS_BETWEEN) + 1)
    return [range(group[0], group[-1] + 1) for group in groups]


def search_by_scan(scores: Scores, selector: Selector) -> None:
    """A row whose list of candidates overflows is searched again, by the plain product."""
    space, tile, k = scores.space, scores.tile, selector.k
    for wide in scores.wide.runs:
        if not wide.shard.is_quantized:
            _quantize(space, wide)
    roomy = min(space.piece_bytes // (_CANDIDATE_BYTES * len(tile.rows)), _MOST_CAPACITY)
    capacity = min(len(tile.columns), max(_LEAST_CAPACITY, _CANDIDATES_PER_K * k, roomy))
    row_bytes = max(capacity * _CANDIDATE_BYTES, tile.depth * scores.sums_dtype.itemsize)
    most, tall = max(1, min(selector.most_rows, 2 * space.piece_bytes // row_bytes)), BYTE_BLOCK_ROWS[-1]
    for rows in cut(range(len(tile.rows)), most // tall * tall or most):
        counts = _scan(scores, selector, rows, capacity)
        overflowed = selector.fetch((counts, 4 * len(rows)))[0].view(np.int32) > capacity
        if not overflowed.any():
            selector.take()
            continue
        again, wanted = _runs_around(overflowed), np.ones(len(rows), bool)
        for run in again:
            wanted[run.start : run.stop] = False
        selector.take(wanted)
        for run in again:
            search_plainly(scores, selector, rows[run.start : run.stop])


def _scan(scores: Scores, selector: Selector, rows: range, capacity: int) -> int:
    """Queues these rows' whole search, with no wait between chunks. Gives the address of their counts."""
    space, tile, count = scores.space, scores.tile, len(rows)
    shards, blocks = scores.wide.scanned
    fragments, facts = scores.fragments("quantize", rows, _FACTS_BYTES, _centre(scores.wide.runs[0]))
    lists = {
        "candidates": space.scratch("candidates", 4 * count * capacity),
        "scores": space.scratch("scores 0", tile.epilogue.out_dtype.itemsize * count * capacity),
        "counts": space.scratch("counts", 4 * count),
        "capacity": capacity,
    }
    job = struct(
        "Scan",
        selection=selector.begin(rows, 0) | lists,
        epilogue=scores.epilogue,
        shards=space.lasting_copy("shards", shards),
        shard_count=len(shards),
        queries=scores.widened(rows),
        query_fragments=fragments,
        query_facts=facts,
        aims=space.scratch("aims", _FACTS_BYTES * count),
        depth=tile.depth,
        row_depth=row_depth(tile.depth),
        fragment_depth=fragment_depth(tile.depth),
        wide_type=TYPE_CODES[DTYPES[tile.wide[0].dtype]],
    )
    selection = selection_of(job)
    height, rescoring = byte_block_rows(count), selector.blocks_a_row(capacity)
    aim, scan, rescore = f"aim_{scores.sums}", f"scan_{scores.sums}_{height}", f"rescore_{scores.variant}"
    for chunk in _chunks(blocks, selector.k, has_few_rows=height == BYTE_BLOCK_ROWS[0]):
        job.first_block, job.blocks = chunk.start, len(chunk)
        space.launch(aim, job, ceil_div(count, THREADS))
        space.launch(scan, job, space.resident_blocks(scan, len(chunk) * ceil_div(count, height)))
        space.launch(rescore, job, rescoring, count)
        selector.offer(selection)
        selection.is_fresh = False
    return lists["counts"]

"""A worker's part of a streamed product: it reads its own blocks, multiplies them, and writes its own chunks.

Each step is an ordinary product in memory, whose bits do not depend on the other rows and columns. While one
is multiplied, the next ones' blocks are read, and the last one's chunks are written.
"""

import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.rounding import ceil_div
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._machine.threads import Crew
from tilemul_workers._operands.side import Side
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.outputs import DENSE, Arrays, Result
from tilemul_workers._ops.sink import Write
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import BLANK, TopK
from tilemul_workers._planning.stream_plan import Bounds, Room, StreamPlan
from tilemul_workers._product.product import Product
from tilemul_workers._running.assembly import SplitSums, output_of
from tilemul_workers._running.read_ahead import ReadAhead
from tilemul_workers._running.run import Run

Execute = Callable[[Run], Result]


class Step(NamedTuple):
    """One block of each side. A source's block is only coordinates."""

    bounds: Bounds
    product: Product


class StepDone(NamedTuple):
    """What a step leaves for the scheduler: a tile's output, a group's sums, or nothing."""

    arrays: Arrays | None
    start: float
    stop: float


class Piece(NamedTuple):
    """A run of steps for one worker. With a list of steps, it can be pickled."""

    steps: Iterable[Step]
    depth: int  # of the whole product
    has_whole_tiles: bool  # if not, the sums of its groups go back to the scheduler
    write: Write | None
    is_mirrored: bool
    room: Room


def steps_of(plan: StreamPlan, bounds: Sequence[Bounds]) -> Iterator[Step]:
    """The steps' products. They give unrounded scores and blanks, which the whole product's joiner takes."""
    whole, kind = plan.product, plan.product.output_kind
    signature = copy.copy(whole.signature)
    signature.streams, signature.dtype = False, signature.score_dtype
    if isinstance(kind, TopK):
        kind = dataclasses.replace(kind, sparse=False)
    else:
        kind = dataclasses.replace(kind, mirrored=False) if isinstance(kind, Threshold) else DENSE

    @functools.lru_cache(maxsize=2)  # so that the block that stays is pickled once
    def cut(side: Side[Any], lines: range, depth: range) -> Side[Any]:
        if plan.workers.are_here and len(lines) == side.lines and len(plan.depths) == 1:
            return side  # a stored one stays cached
        return side.cut(slice(lines.start, lines.stop), slice(depth.start, depth.stop))

    for step in bounds:
        a, b = cut(whole.a, step.rows, step.depth), cut(whole.b, step.columns, step.depth)
        where = slice(step.rows.start, step.rows.stop), slice(step.columns.start, step.columns.stop)
        epilogue, mask = whole.epilogue.part(*where), whole.mask and whole.mask.part(*where)
        shape, most = (a.lines, b.lines), whole.max_result_bytes
        yield Step(step, Product(signature, whole.options, a, b, (), shape, epilogue, kind, mask, most))


def _sums_only(product: Product, prior: Array | None) -> Product:
    signature, is_exact = copy.copy(product.signature), product.signature.sums == "integer"
    signature.dtype = signature.score_dtype = DTYPES["int64" if is_exact else signature.sums]
    signature.selects, signature.gives_floats = False, not is_exact
    epilogue = Epilogue(signature.dtype, is_exact, prior=prior)
    return dataclasses.replace(product, signature=signature, epilogue=epilogue, output_kind=DENSE, mask=None)


def _as_tile(result: Result) -> Arrays:
    """A product's result, in the form of a tile's output."""
    if isinstance(sparse := result.get("result"), Csr):
        return {"indptr": sparse.indptr, "indices": sparse.indices, "data": sparse.data}
    arrays = {name: np.asarray(array) for name, array in result.items()}
    if "indices" in arrays:
        arrays["indices"][arrays["indices"] < 0] = BLANK
    return arrays


class Tiles:
    """Makes whole tiles of steps' outputs, and writes them if the result has a sink."""

    def __init__(self, depth: int, write: Write | None, threads: int, *, is_mirrored: bool) -> None:
        self._depth, self._write, self._is_mirrored = depth, write, is_mirrored
        self._split = SplitSums(ceil_div(depth, GROUP_DEPTH))
        self._writers, self._writing = Crew("tilemul-writer", threads), list[Future[None]]()

    def add(self, step: Step, arrays: Arrays) -> Arrays | None:
        """The tile's output, unless it lacks a group yet, or is being written."""
        product, extent = step.product, step.bounds.extent
        if len(step.bounds.depth) < self._depth:
            if (sums := self._split.add(extent, step.bounds.group, arrays["result"])) is None:
                return None
            arrays = output_of(sums, product.epilogue, product.mask, product.output_kind)
        if self._write is None:
            return arrays
        self.flush()
        (top, bottom, left, right), scores = extent, arrays["result"]
        writes = self._write(extent, scores)
        if self._is_mirrored and top != left:
            writes += self._write((left, right, top, bottom), scores.T)
        for write in writes:
            self._writing.append(self._writers.submit(write))
        return None

    def flush(self) -> None:
        """Waits for the writes in hand, and raises their first error."""
        for write in self._writing:
            write.result()
        self._writing = []

    def close(self) -> None:
        """Waits until nothing writes any more. Once a write has failed, those yet to begin are dropped."""
        self._writers.close()
        wait(self._writing, return_when=FIRST_EXCEPTION)
        wait([write for write in self._writing if not write.cancel()])


def run_piece(
    piece: Piece, execute: Execute, check: Callable[[], None] = lambda: None
) -> Generator[StepDone, None, None]:
    """Runs the steps in order. When it ends, their chunks are written. `check` may raise to stop it."""
    steps, ahead = itertools.tee(piece.steps)
    blocks = ReadAhead((step.product for step in ahead), piece.room, check)
    tiles = Tiles(piece.depth, piece.write, piece.room.readers, is_mirrored=piece.is_mirrored)
    earlier: Array | None = None  # the sums of the present group's steps so far

    def multiply(product: Product) -> Arrays:
        run = Run(product, watch=lambda _: check())
        run.flight_bytes = piece.room.kernel_bytes
        return _as_tile(execute(run))

    def add_to_group(product: Product, depth: range) -> Arrays | None:
        """The group's sums, after its last step. Floats must be added in order, so the kernel does that."""
        nonlocal earlier
        is_exact = product.signature.sums == "integer"
        sums = multiply(_sums_only(product, None if is_exact else earlier))["result"]
        if is_exact and earlier is not None:
            sums += earlier
        earlier = sums if depth.stop % GROUP_DEPTH and depth.stop < piece.depth else None
        return {"result": sums} if earlier is None else None

    def run_step(step: Step) -> Arrays | None:
        product, depth = blocks.take(), step.bounds.depth
        arrays = multiply(product) if len(depth) == piece.depth else add_to_group(product, depth)
        return tiles.add(step, arrays) if arrays and piece.has_whole_tiles else arrays

    try:
        for step in steps:
            start = time.time()
            yield StepDone(run_step(step), start, time.time())
        tiles.flush()
    finally:
        blocks.close()
        tiles.close()

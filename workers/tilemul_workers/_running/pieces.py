"""A worker's part of a streamed product: it reads its own blocks, multiplies them, and writes its own chunks.

Each step is an ordinary product in memory, whose bits do not depend on the other rows and columns. While one
is multiplied, the next one's blocks are read, and the last one's chunks are written.
"""

import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._machine.threads import start_thread
from tilemul_workers._operands.side import Side
from tilemul_workers._operands.source import Source, SourceSide
from tilemul_workers._ops.epilogue import Epilogue, finish
from tilemul_workers._ops.outputs import DENSE, Arrays, Extent, Result
from tilemul_workers._ops.sink import Write
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import BLANK, TopK
from tilemul_workers._planning.streaming import Bounds, Room, StreamPlan
from tilemul_workers._product.product import Product
from tilemul_workers._running.assembly import SplitSum
from tilemul_workers._running.run import POLL_SECONDS, Run

_T = TypeVar("_T")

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
    groups: int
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
    def cut(side: Side[Any], lines: range, group: int) -> Side[Any]:
        if plan.workers.are_here and len(lines) == side.lines and len(plan.depths) == 1:
            return side  # a stored one stays cached
        return side.cut(slice(lines.start, lines.stop), plan.depths[group])

    for step in bounds:
        a, b = cut(whole.a, step.rows, step.group), cut(whole.b, step.columns, step.group)
        where = slice(step.rows.start, step.rows.stop), slice(step.columns.start, step.columns.stop)
        epilogue, mask = whole.epilogue.part(*where), whole.mask and whole.mask.part(*where)
        shape, most = (a.lines, b.lines), whole.max_result_bytes
        yield Step(step, Product(signature, whole.options, a, b, (), shape, epilogue, kind, mask, most))


def _sums_only(product: Product) -> Product:
    signature, is_exact = copy.copy(product.signature), product.signature.sums == "integer"
    signature.dtype = signature.score_dtype = DTYPES["int64" if is_exact else signature.sums]
    signature.selects, signature.gives_floats = False, not is_exact
    epilogue = Epilogue(signature.dtype, is_exact)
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

    def __init__(self, groups: int, write: Write | None, *, is_mirrored: bool) -> None:
        self._groups, self._write, self._is_mirrored = groups, write, is_mirrored
        self._split: dict[Extent, SplitSum] = {}
        self._writing: Future[None] | None = None

    def add(self, step: Step, arrays: Arrays) -> Arrays | None:
        """The tile's output, unless it lacks a group yet, or is being written."""
        product, extent = step.product, step.bounds.extent
        if self._groups > 1:
            split = self._split.setdefault(extent, SplitSum())
            split.add(step.bounds.group, arrays["result"])
            if split.added < self._groups:
                return None
            scores = finish(np.asarray(self._split.pop(extent).total), product.epilogue)
            arrays = product.output_kind.select(
                scores, product.mask.allowed(*scores.shape) if product.mask else None
            )
        if self._write is None:
            return arrays
        self.flush()
        self._writing = _in_background(
            "tilemul-writer", functools.partial(self._store, extent, arrays["result"])
        )
        return None

    def _store(self, extent: Extent, scores: Array) -> None:
        assert self._write is not None
        top, bottom, left, right = extent
        self._write(extent, scores)
        if self._is_mirrored and top != left:
            self._write((left, right, top, bottom), scores.T)

    def flush(self) -> None:
        """Waits for the write in hand, and raises its error."""
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        """Waits until nothing writes any more."""
        if self._writing:
            wait([self._writing])


def _in_background(name: str, work: Callable[[], _T]) -> Future[_T]:
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread(name, run)
    return outcome


class _Blocks:
    """The blocks of the present step, and of the next if there is room."""

    def __init__(self, room: Room, check: Callable[[], None]) -> None:
        self._room, self._check = room, check
        self._held: dict[Source, Array] = {}
        self._ahead: Future[None] | None = None
        self._is_closed = False

    def load(self, product: Product, following: Product | None) -> Product:
        """The product with its blocks in memory. It starts to read those of the following one."""
        self._wait()
        wanted, coming = _sources(product), _sources(following) if following else []
        if sum(source.nbytes for source in {*wanted, *coming}) > self._room.block_bytes:
            coming = []
        spare = [self._held.pop(source) for source in list(self._held) if source not in wanted]
        for sources in (wanted, coming):
            self._wait()
            self._read([source for source in sources if source not in self._held], spare)
        a, b = (
            x.loaded(self._held[x.matrix]) if isinstance(x, SourceSide) else x for x in (product.a, product.b)
        )
        return dataclasses.replace(product, a=a, b=b)

    def _read(self, sources: list[Source], spare: list[Array]) -> None:
        """Starts to read them, into spare blocks where those fit, since fresh pages are slow. The rest go."""
        if not sources:
            return
        rooms = {(block.shape, block.dtype): block for block in spare}
        targets = {source: rooms.pop((source.shape, source.dtype), None) for source in sources}
        spare.clear()
        rooms.clear()

        def read() -> None:
            for source in sources:
                room, own = self._room, targets.pop(source)
                self._held[source] = source.read(room.readers, own, self._check_open, room.slab_bytes)

        self._ahead = _in_background("tilemul-reader", read)

    def _wait(self) -> None:
        while self._ahead and not wait([self._ahead], POLL_SECONDS).done:
            self._check()
        if self._ahead:
            self._ahead.result()

    def _check_open(self) -> None:
        if self._is_closed:
            raise InterruptedError

    def close(self) -> None:
        self._is_closed = True


def _sources(product: Product) -> list[Source]:
    return [*dict.fromkeys(x.matrix for x in (product.a, product.b) if isinstance(x, SourceSide))]


def run_piece(
    piece: Piece, execute: Execute, check: Callable[[], None] = lambda: None
) -> Generator[StepDone, None, None]:
    """Runs the steps in order. When it ends, their chunks are written. `check` may raise to stop it."""
    blocks = _Blocks(piece.room, check)
    tiles = Tiles(piece.groups, piece.write, is_mirrored=piece.is_mirrored)

    def multiply(step: Step, following: Step | None) -> Arrays | None:
        product = blocks.load(step.product, following.product if following else None)
        run = Run(_sums_only(product) if piece.groups > 1 else product, watch=lambda _: check())
        run.flight_bytes = piece.room.kernel_bytes
        arrays = _as_tile(execute(run))
        return tiles.add(step, arrays) if piece.has_whole_tiles else arrays

    try:
        for step, following in itertools.pairwise(itertools.chain(piece.steps, [None])):
            assert step is not None
            start = time.time()
            yield StepDone(multiply(step, following), start, time.time())
        tiles.flush()
    finally:
        blocks.close()
        tiles.close()

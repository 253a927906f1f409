"""A product on its way: its progress, its trace, and the means to stop it."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple

import numpy as np

from tilemul._contract.errors import DeadlineError, JobCancelledError, ResultOverflowError, TooLargeError
from tilemul._contract.raw import Allocate
from tilemul._contract.records import Streamed
from tilemul_workers._machine.locks import Lock
from tilemul_workers._ops.epilogue import SumOverflowError
from tilemul_workers._ops.outputs import Arrays, Extent, Result
from tilemul_workers._ops.sink import Sink
from tilemul_workers._product.product import Product
from tilemul_workers._store.journal import Journal

Stage = Literal["restart", "queue", "load", "plan", "pack", "wait", "tile", "unpack", "store"]

POLL_SECONDS = 0.05
"""How often a product that waits looks for its cancellation and its deadline."""

Watch = Callable[[float], object]
"""Is told a product's progress, from 0 to 1, now and then. It may raise to stop the product."""

_MAX_SPANS = 100_000  # a trace ends there, so that it stays a few MiB however long the product


class Span(NamedTuple):
    """A stretch of time in a trace. Its lane is a worker's name, or `service`."""

    stage: Stage
    lane: str
    start: float
    stop: float
    extent: Extent | None = None


def _overflow(product: Product) -> ResultOverflowError:
    dtype = product.signature.dtype
    if dtype.kind == "f" or dtype.itemsize != 4 or product.epilogue.rescales:
        name = "uint64 and int64" if dtype == np.uint64 else "int64"
        return ResultOverflowError(
            f"the exact result overflows {name}; convert an operand to float64 for a rounded one"
        )
    return ResultOverflowError(f'the exact result overflows {dtype}; ask for out_dtype="int64"')


def explained(error: Exception, product: Product) -> Exception:
    """The error in the user's terms, where the engine raised it in its own."""
    if isinstance(error, SumOverflowError):
        return _overflow(product)
    if isinstance(error, MemoryError):
        return TooLargeError("there is too little memory for this product; multiply fewer rows at a time")
    return error


class Run:
    """The one record of a product that changes. Any thread may cancel it, or read its progress."""

    def __init__(
        self,
        product: Product,
        out: Arrays | None = None,
        deadline_seconds: float | None = None,
        allocate: Allocate = np.empty,
        watch: Watch | None = None,
        sink: Sink | None = None,
    ) -> None:
        self.sink = sink  # takes the place of `out`
        self.streamed: Streamed | None = None
        self.journal: Journal | None = None  # a job's, for what its streamed product has finished
        self.flight_bytes: int | None = (
            None  # less room than its nodes have, for a step of a streamed product
        )
        self.product, self.out, self.allocate, self._watch = product, out, allocate, watch
        self.future: Future[Result] = Future()
        """Resolves only once nothing writes to `out` any more."""
        self.future.set_running_or_notify_cancel()  # so that only `cancel` below can end it early
        self.started = False
        self.progress = 0.0
        self.tiles: int | None = None  # how many it has in all, once it is planned
        self.spans: list[Span] = []
        self._submitted = time.time()
        self._deadline_seconds = deadline_seconds
        self._deadline = None if deadline_seconds is None else time.monotonic() + deadline_seconds
        self._stop: Exception | None = None
        self._lock = Lock()

    def cancel(self) -> None:
        self.stop(JobCancelledError("the product was cancelled"))

    def stop(self, error: Exception) -> None:
        self._stop = self._stop or error

    def check(self) -> None:
        """Raises if the product should go no further."""
        if self._deadline is not None and time.monotonic() > self._deadline:
            self.stop(
                DeadlineError(
                    f"the product did not finish within its deadline of {self._deadline_seconds:g} s"
                )
            )
        if self._watch:
            self._watch(self.progress)
        if self._stop:
            raise self._stop

    def planned(self, start: float, stop: float) -> None:
        """Notes when planning began and ended. Of a stack's steps, only the first is noted."""
        if not self.spans:
            self.spans.append(Span("queue", "service", self._submitted, start))
            self.trace(Span("plan", "service", start, stop))

    def planned_now(self) -> None:
        self.planned(self._submitted, time.time())

    def begin(self) -> None:
        """Notes that its first tile is about to run."""
        if not self.started:
            self.started = True
            if time.time() - (planned := self.spans[-1].stop) > POLL_SECONDS:
                self.record("queue", planned)

    def ran_prepared(self, start: float, product: Product) -> None:
        """Notes that it ran as one tile from then until now, after any planning."""
        self.tiles = 1
        self.planned(start, start)
        self.record(
            "tile", max(start, self.spans[-1].stop), (0, product.items * product.a.lines, 0, product.b.lines)
        )

    def record(self, stage: Stage, start: float, extent: Extent | None = None) -> None:
        """Adds a span of the service's own that ends now."""
        self.trace(Span(stage, "service", start, time.time(), extent))

    @property
    def is_trace_full(self) -> bool:
        return len(self.spans) >= _MAX_SPANS

    def trace(self, span: Span) -> None:
        if not self.is_trace_full:
            self.spans.append(span)

    def adopt(self, batch: "Run") -> None:
        """Takes the trace of the batch that this product was in."""
        self.tiles = batch.tiles
        self.spans += [span._replace(start=self._submitted) for span in batch.spans[:1]] + batch.spans[1:]

    def advance(self, share: float) -> None:
        with self._lock:
            self.progress = min(1.0, self.progress + share)

    def succeed(self, arrays: Result) -> None:
        self.started, self.progress = True, 1.0
        self.future.set_result(arrays)

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold shards, which should leave the store now
        self.future.set_exception(explained(error, self.product))

"""A product on its way: its progress, its trace, and the means to stop it."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import DeadlineError, JobCancelledError, ResultOverflowError, TooLargeError
from tilemul._contract.reports import Plan
from tilemul_workers._product.epilogue import SumOverflowError
from tilemul_workers._product.product import Product

Stage = Literal["queue", "plan", "pack", "tile", "unpack"]
Extent = tuple[int, int, int, int]

POLL_SECONDS = 0.05
"""How often a product that waits looks for its cancellation and its deadline."""

_MAX_SPANS = 100_000  # a trace ends there, so that it stays a few MiB however long the product


class Span(NamedTuple):
    stage: Stage
    lane: str
    start: float
    stop: float
    extent: Extent | None = None


def allocate(product: Product) -> dict[str, Array]:
    return {name: np.empty(*output) for name, output in product.outputs.items()}


def _overflow(product: Product) -> ResultOverflowError:
    dtype = product.epilogue.out_dtype
    if dtype.kind == "f" or dtype.itemsize != 4 or product.epilogue.rescales:
        name = "uint64 and int64" if dtype == np.uint64 else "int64"
        return ResultOverflowError(
            f"the exact result overflows {name}; convert an operand to float64 for a rounded one"
        )
    return ResultOverflowError(f'the exact result overflows {dtype}; ask for out_dtype="int64"')


class Run:
    def __init__(
        self, product: Product, out: dict[str, Array] | None, deadline_seconds: float | None
    ) -> None:
        self.product, self.out = product, out
        self.future: Future[dict[str, Array]] = Future()
        """Resolves only once nothing writes to `out` any more."""
        self.future.set_running_or_notify_cancel()  # so that only `cancel` below can end it early
        self.started = False
        self.progress = 0.0
        self.spans: list[Span] = []
        self.describe: Callable[[], Plan] | None = None
        self._submitted = time.time()
        self._deadline_seconds = deadline_seconds
        self._deadline = None if deadline_seconds is None else time.monotonic() + deadline_seconds
        self._stop: Exception | None = None
        self._lock = threading.Lock()

    def plan(self) -> Plan | None:
        return self.describe() if self.describe else None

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
        if self._stop:
            raise self._stop

    def begin(self, planning_start: float, planning_stop: float) -> None:
        if not self.started:
            self.started = True
            self.spans.append(Span("queue", "service", self._submitted, planning_start))
            self.spans.append(Span("plan", "service", planning_start, planning_stop))
            if (now := time.time()) - planning_stop > POLL_SECONDS:
                self.spans.append(Span("queue", "service", planning_stop, now))

    def record(self, stage: Stage, start: float, extent: Extent | None = None) -> None:
        """Adds a span of the service's own that ends now."""
        self.trace(Span(stage, "service", start, time.time(), extent))

    def trace(self, span: Span) -> None:
        if len(self.spans) < _MAX_SPANS:
            self.spans.append(span)

    def adopt(self, merged: "Run") -> None:
        """Takes the trace of the product that this one was merged into."""
        self.describe = merged.describe
        self.spans += [span._replace(start=self._submitted) for span in merged.spans[:1]] + merged.spans[1:]

    def advance(self, share: float) -> None:
        with self._lock:
            self.progress = min(1.0, self.progress + share)

    def succeed(self, arrays: dict[str, Array]) -> None:
        self.started, self.progress = True, 1.0
        self.future.set_result(arrays)

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold shards, which should leave the store now
        if isinstance(error, SumOverflowError):
            error = _overflow(self.product)
        elif isinstance(error, MemoryError):
            error = TooLargeError(
                "the server has too little memory for this product; multiply fewer rows at a time"
            )
        self.future.set_exception(error)

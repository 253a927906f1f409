"""The batcher: small calls take turns, and alike ones that had to wait share the next turn.

It serves a scheduler's products, and each collection's searches. A call that comes alone never waits.
"""

import logging
import queue
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tilemul._contract.errors import Error
from tilemul_workers._machine.locks import Lock
from tilemul_workers._machine.threads import start_thread
from tilemul_workers._running.counters import Counters

MOST_ROWS = 96
"""The rows of a full batch. Past this, reading the stored matrix is a small share of the time."""

_IDLE_SECONDS = 1  # then its thread ends, so a batcher that was dropped can be freed
_log = logging.getLogger(__name__)
_Call = TypeVar("_Call")
_Outcome = TypeVar("_Outcome")
_OnEnd = Callable[[_Outcome | Exception], None]


class Place(NamedTuple):
    """Which calls one may share a batch with, and how much of a batch it fills."""

    key: Hashable | None  # None: it runs alone
    share: float


class Batcher(Generic[_Call, _Outcome]):
    """A queue for each key, and a thread that serves them in turn while any call waits."""

    def __init__(
        self,
        run_one: Callable[[_Call], _Outcome],
        run_batch: Callable[[Sequence[_Call]], Sequence[_Outcome] | None],
        place_of: Callable[[_Call], Place],
        counters: Counters,
    ) -> None:
        """If `run_batch` gives None or raises, its calls run one by one, so that an error finds its own."""
        self._run_one, self._run_batch, self._place_of, self._counters = (
            run_one,
            run_batch,
            place_of,
            counters,
        )
        self._lock, self._serving, self.turn = Lock(), Lock(), Lock()
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiting: dict[Hashable, deque[tuple[_Call, float, _OnEnd[_Outcome]]]] = {}

    def call(self, call: _Call) -> _Outcome:
        """Runs it on the calling thread, or waits for its batch if others are there first."""
        if not (self._waiting or self.turn.locked()):
            with self.turn:
                return self._run_one(call)
        return self._wait_for(call)

    def _wait_for(self, call: _Call) -> _Outcome:
        answer: queue.SimpleQueue[_Outcome | Exception] = queue.SimpleQueue()
        self.submit(call, answer.put)
        if isinstance(outcome := answer.get(), Exception):
            raise outcome
        return outcome

    def submit(self, call: _Call, on_end: _OnEnd[_Outcome]) -> None:
        """Never blocks. The batcher's thread gives the outcome or error to `on_end`, which is brief."""
        key, share = self._place_of(call)
        with self._lock:
            self._waiting.setdefault(object() if key is None else key, deque()).append((call, share, on_end))
        if self._arrivals.empty():
            self._arrivals.put(None)
        if not self._serving.locked():
            start_thread("tilemul-batcher", self._serve)

    def _serve(self) -> None:
        while self._waiting and self._serving.acquire(blocking=False):
            try:
                while True:
                    while self._waiting:
                        self._serve_next()
                    self._arrivals.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                pass
            finally:
                self._serving.release()

    def _serve_next(self) -> None:
        """A function of its own, so that no operand stays alive while the thread waits."""
        with self.turn:
            batch = self._take()
            outcomes = self._together([call for call, _ in batch]) if len(batch) > 1 else None
            for index, (call, on_end) in enumerate(batch):
                try:
                    outcome = self._run_one(call) if outcomes is None else outcomes[index]
                except Exception as error:
                    on_end(error)
                else:
                    on_end(outcome)

    def _take(self) -> list[tuple[_Call, _OnEnd[_Outcome]]]:
        """The first calls of the first key. Its other calls go behind the other keys'."""
        with self._lock:
            batch: list[tuple[_Call, _OnEnd[_Outcome]]] = []
            key, filled = next(iter(self._waiting)), 0.0
            alike = self._waiting.pop(key)
            while alike and (not batch or filled + alike[0][1] <= 1 + 1e-9):
                call, share, on_end = alike.popleft()
                batch.append((call, on_end))
                filled += share
            if alike:
                self._waiting[key] = alike
        return batch

    def _together(self, calls: Sequence[_Call]) -> Sequence[_Outcome] | None:
        try:
            outcomes = self._run_batch(calls)
        except Exception as error:
            expected, outcomes = isinstance(error, Error), None
            _log.warning("a batch of %d runs apart: %r", len(calls), error, exc_info=not expected)
        self._counters["failed_merges" if outcomes is None else "merges"] += 1
        self._counters["merged_products"] += len(outcomes or ())
        return outcomes

"""Takes a product that has a source or a sink from its plan to its result, on the calling thread.

It hands out pieces, and joins what comes back. Embedded, there is one piece, which runs here.
"""

import contextlib
import queue
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait

import numpy as np

from tilemul._contract import reports
from tilemul._contract.errors import Error, JobCancelledError, ServerError, TooLargeError, UnavailableError
from tilemul._contract.records import Streamed
from tilemul_workers._operands.mapping import check_mappings
from tilemul_workers._operands.source import SourceSide
from tilemul_workers._ops.outputs import Extent, Result
from tilemul_workers._ops.sink import Sink, Write
from tilemul_workers._planning.explain import stream_report
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.stream_plan import Bounds, StreamPlan, Workers
from tilemul_workers._planning.streaming import plan_stream
from tilemul_workers._product.product import Product
from tilemul_workers._running.admission import Admission
from tilemul_workers._running.assembly import joiner_of
from tilemul_workers._running.backend import Backend, PieceDone, WorkerLost
from tilemul_workers._running.counters import Counters
from tilemul_workers._running.finished import Finished, record, replay
from tilemul_workers._running.losses import Losses
from tilemul_workers._running.pieces import Execute, Piece, StepDone, Tiles, run_piece, steps_of
from tilemul_workers._running.run import POLL_SECONDS, Run, Span

_DEFAULT_BYTES = 1 << 30
_MOST_DOUBLINGS = 6  # of the default, for an operand in huge chunks
_SLOWEST_BYTES_PER_SECOND = 50e6


class Streamer:
    """`memory_bytes` bounds each worker. `execute` runs a step in this process."""

    def __init__(
        self, backend: Backend, execute: Execute, counters: Counters, memory_bytes: int | None
    ) -> None:
        self._backend, self._execute, self._counters = backend, execute, counters
        self._memory_bytes, self._admission = memory_bytes, Admission()

    def explain(
        self, product: Product, explain: Callable[[Product], reports.PlanRecord]
    ) -> reports.PlanRecord:
        """`explain` tells how a step would run. It is shown zeros in place of the sources' values."""
        plan = self._plan(product, None, is_written=product.options.out is not None)
        first = plan.steps[0] if plan.steps else Bounds(range(0), range(0), plan.depths[0])
        [(_, step)] = steps_of(plan, [first])
        step.a, step.b = (
            x.loaded(np.broadcast_to(np.zeros((), x.matrix.dtype), x.matrix.shape))
            if isinstance(x, SourceSide)
            else x
            for x in (step.a, step.b)
        )
        return stream_report(product, plan, explain(step))

    def execute(self, run: Run) -> Result:
        product, sink = run.product, run.sink
        plan = self._plan(product, sink, is_written=sink is not None)
        attempt = _Attempt(run, plan, self._backend, self._counters)
        try:
            if plan.workers.are_here:
                self._admission.enter(plan, plan.memory_bytes, plan.workers.memory_bytes, run)
            try:
                result = attempt.compute(self._execute)
            except Error as error:
                if not isinstance(error, JobCancelledError | ServerError):  # a change looks like damage
                    _check_unchanged(product)
                raise
            _check_unchanged(product)
            if sink:
                run.check()
                sink.commit()
            return result
        except BaseException as error:
            running = attempt.cancel()
            if sink and sink.revoke(error):
                wait(running)
                attempt.tiles.close()
                sink.discard()
            raise
        finally:
            attempt.tiles.close()
            self._admission.leave(plan)

    def _plan(self, product: Product, sink: Sink | None, *, is_written: bool) -> StreamPlan:
        nodes, chunks = _hosts(self._backend, product), sink.chunks if sink else None
        count, are_here = sum(node.workers for node in nodes), nodes[0].engine is not None
        workers = Workers(max(count, 1), nodes[0].threads, self._memory_bytes or _DEFAULT_BYTES, are_here)
        for _ in range(0 if self._memory_bytes else _MOST_DOUBLINGS):
            with contextlib.suppress(TooLargeError):
                return plan_stream(product, workers, chunks, is_written=is_written)
            workers = workers._replace(memory_bytes=2 * workers.memory_bytes)
        return plan_stream(product, workers, chunks, is_written=is_written)


def _hosts(backend: Backend, product: Product) -> list[Node]:
    """The nodes whose CPUs can run the product's steps."""
    hosts, family = [node for node in backend.nodes() if not node.card], product.options.kernel
    if not hosts:
        raise UnavailableError("no worker is running; try again shortly", retry_after=1)
    return [node for node in hosts if family in node.features] or hosts


def _check_unchanged(product: Product) -> None:
    check_mappings([*product.a.operand.mappings, *product.b.operand.mappings])
    for reader in product.readers:
        reader.check_unchanged()


class _Attempt:
    """One run through a plan's steps, less those that an earlier attempt wrote."""

    def __init__(self, run: Run, plan: StreamPlan, backend: Backend, counters: Counters) -> None:
        self._run, self._plan, self._backend, self._counters = run, plan, backend, counters
        self._is_mirrored = plan.product.output_kind.mirrored
        self._set_write(None)
        self._sent: dict[Future[PieceDone], tuple[int, str]] = {}  # each one's piece and node
        self._steps_done: Counter[Extent] = Counter()  # of the tiles that are not whole yet

    def _set_write(self, write: Write | None) -> None:
        plan, self._write = self._plan, write
        self.tiles = Tiles(plan.product.a.depth, write, plan.room.readers, is_mirrored=self._is_mirrored)

    def compute(self, execute: Execute) -> Result:
        run, plan, product, steps = self._run, self._plan, self._plan.product, self._plan.steps
        run.check()
        run.planned_now()
        out = {} if run.sink else run.out or product.allocate()
        if run.sink:
            self._set_write(run.sink.begin(plan.chunks, plan.versions))
            steps = [step for step in steps if not self._is_written(run.sink, step)]
        elif product.result_bytes:
            self._joiner = joiner_of(product, out, run.allocate)
        earlier = plan.tiles - len(steps) // len(plan.depths)
        run.tiles, run.streamed = len(plan.steps), Streamed(tiles=plan.tiles, tiles_done=earlier)
        run.advance(earlier / max(plan.tiles, 1))
        run.begin()
        if steps and not plan.workers.are_here:
            self._feed(plan.pieces(self._less_journalled(steps)))
        elif steps:
            with contextlib.closing(run_piece(self._piece(steps), execute, run.check)) as answers:
                self._receive(steps, answers, "worker", has_whole_tiles=True)
        self.tiles.flush()
        return {**out} if run.sink or not product.result_bytes else {**out, **self._joiner.finish()}

    def cancel(self) -> list[Future[PieceDone]]:
        """Cancels the pieces that were sent, and returns those that have begun."""
        return [future for future in self._sent if not future.cancel()]

    def _is_written(self, sink: Sink, step: Bounds) -> bool:
        mirror = Bounds(step.columns, step.rows, step.depth)
        return sink.has(step.extent) and (not self._is_mirrored or sink.has(mirror.extent))

    def _less_journalled(self, steps: Sequence[Bounds]) -> Sequence[Bounds]:
        """Takes in what earlier attempts received, and gives the steps that are left."""
        left = dict.fromkeys(steps)
        for done, answers, is_whole in replay(self._run.journal, self._plan) if self._run.journal else ():
            wanted = {step: answer for step, answer in zip(done, answers, strict=True) if step in left}
            self._receive([*wanted], wanted.values(), None, has_whole_tiles=is_whole)
            for step in wanted:
                del left[step]
        return [*left]

    def _piece(self, steps: Sequence[Bounds]) -> Piece:
        plan, depth, is_whole = self._plan, self._plan.product.a.depth, self._plan.has_whole_tiles(steps)
        return Piece(steps_of(plan, steps), depth, is_whole, self._write, self._is_mirrored, plan.room)

    def _feed(self, pieces: Sequence[Sequence[Bounds]]) -> None:
        """Keeps every worker supplied with one piece, and sends a lost one again."""
        waiting, losses = deque(range(len(pieces))), Losses(self._counters)
        answered: queue.SimpleQueue[Future[PieceDone]] = queue.SimpleQueue()
        while waiting or self._sent:
            self._run.check()
            busy = Counter(node_id for _, node_id in self._sent.values())
            for node in _hosts(self._backend, self._plan.product):
                for _ in range(min(len(waiting), max(node.workers, 1) - busy[node.id])):
                    future = self._send(pieces[number := waiting.popleft()], node.id)
                    self._sent[future] = number, node.id
                    future.add_done_callback(answered.put)
            try:
                future = answered.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            number, _ = self._sent.pop(future)
            if isinstance(loss := future.exception(), WorkerLost):
                losses.add(number, loss)
                waiting.appendleft(number)
                continue
            steps, (answers, worker) = pieces[number], future.result()
            is_whole = self._plan.has_whole_tiles(steps)
            if self._run.journal:
                record(self._run.journal, self._plan, Finished(steps, answers, is_whole))
            self._receive(steps, answers, worker, has_whole_tiles=is_whole)

    def _send(self, steps: Sequence[Bounds], node_id: str) -> Future[PieceDone]:
        plan, piece = self._plan, self._piece(steps)
        moved = sum(plan.read_bytes(steps)) + sum(map(plan.written_bytes, steps))
        seconds = sum(map(plan.seconds, steps)) + moved / _SLOWEST_BYTES_PER_SECOND
        return self._backend.submit_piece(
            piece._replace(steps=list(piece.steps)), seconds, node_id, self._run
        )

    def _receive(
        self,
        steps: Sequence[Bounds],
        answers: Iterable[StepDone],
        worker: str | None,
        *,
        has_whole_tiles: bool,
    ) -> None:
        """Without a `worker`, the answers are those of an earlier attempt."""
        run, plan = self._run, self._plan
        for (arrays, start, stop), step, read_bytes in zip(
            answers, steps, plan.read_bytes(steps), strict=True
        ):
            if arrays is not None and not has_whole_tiles:
                arrays = self.tiles.add(next(steps_of(plan, [step])), arrays)
            if arrays is not None:
                self._joiner.add(step.extent, arrays)
            self._steps_done[step.extent] += 1
            if is_last := self._steps_done[step.extent] == len(plan.depths):
                del self._steps_done[step.extent]
            before = run.streamed
            assert before is not None
            run.streamed = Streamed(
                tiles=before.tiles,
                tiles_done=before.tiles_done + is_last,
                read_bytes=before.read_bytes + (read_bytes if worker else 0),
                written_bytes=before.written_bytes + plan.written_bytes(step) * is_last,
            )
            if worker:
                run.trace(Span("tile", worker, start, stop, step.extent))
            run.advance(1 / len(plan.steps))

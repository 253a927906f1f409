"""Takes one unfinished job to its end, and records that end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from tilemul._contract.errors import Error, JobCancelledError, ServerError, UnavailableError
from tilemul._contract.records import JobRecord, Problem
from tilemul_service._jobs.ledger import Ledger
from tilemul_service._jobs.row import JobRow
from tilemul_service._logs import log
from tilemul_service._requests.problem import explained
from tilemul_service._requests.products import AcceptedProduct, Products
from tilemul_service._requests.stages import chrome_trace, waits_between
from tilemul_workers import Result, Run, Span

# A job that brings the server down must not do so for ever.
_MAX_ATTEMPTS = 10
_FULL_DISK_RETRY_SECONDS = 1
_WORKERLESS_TRIES, _WORKERLESS_PAUSE_SECONDS = 240, 0.5
_NOTICE_SECONDS = 1  # when Ray dies, its tiles fail a moment before its death is known


@dataclass(frozen=True)
class JobContext:
    """What all job tasks share."""

    products: Products
    ledger: Ledger
    is_going_down: Callable[[], bool]  # then a failure is the server's, and the job waits for the next start


class JobTask:
    """One unfinished job, queued or running. It holds its stored operands until its end is on the disk."""

    def __init__(self, context: JobContext, row: JobRow, running: AcceptedProduct | None = None) -> None:
        """Takes over a product that is `running` already. Otherwise the job is read from the disk."""
        self.row = row
        self.ended = asyncio.Event()
        self._context = context
        self._accepted = running
        self._cancelled = False
        self._spans: list[Span] = []
        self._held = [context.products.matrices.contents.hold(id) for id in row.stored_ids]
        self._journal = context.ledger.journal(row.job.id)
        if running is not None:
            running.retain()
        if self._run is not None:
            self._run.journal = self._journal

    @property
    def _run(self) -> Run | None:
        return None if self._accepted is None else self._accepted.run

    def snapshot(self) -> JobRecord:
        job, run = self.row.job, self._run
        if job.finished is not None:
            return job
        if run is None or not (run.started or run.future.done()):
            return job.model_copy(update={"started": None})
        return job.model_copy(update={"state": "running", "progress": run.progress, "streamed": run.streamed})

    def note_restart(self) -> None:
        """Starts the trace with the time up to now. What an earlier process did in that time is lost."""
        self._spans.append(Span("restart", "service", self.row.job.created.timestamp(), time.time()))

    def trace(self, finished: datetime | None = None) -> str:
        """The job's time up to its end, or up to now."""
        job, run = self.row.job, self._run
        spans = self._spans + (run.spans if run else [])
        if not (run and run.is_trace_full):
            spans += waits_between(spans, (finished or job.finished or datetime.now(UTC)).timestamp())
        origin = min([job.created.timestamp(), *(span.start for span in spans)])
        plane = (run.product.a.lines, run.product.b.lines) if run else None
        return chrome_trace(spans, origin, f"job {job.id}", plane, run.tiles if run else None)

    def cancel(self) -> None:
        self._cancelled = True
        if self._accepted is not None:
            self._accepted.cancel()

    async def run(self) -> None:
        try:
            await self._begin()
            accepted, outputs = await self._compute_when_possible()
            with self._traced("store"):
                row = await self._keep(accepted, outputs)
            await self._finish(row)
        except Exception as error:
            if isinstance(error, ServerError) and not self._context.is_going_down():
                await asyncio.sleep(_NOTICE_SECONDS)
            if self._context.is_going_down() and not self._cancelled:
                await self._leave_for_next_start()
            else:
                await self._fail(explained(error, "job", self.row.job.id))
        finally:
            self._let_go()
            self.ended.set()

    @contextlib.contextmanager
    def _traced(self, stage: Literal["load", "store"]) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self._spans.append(Span(stage, "service", start, time.time()))

    async def _begin(self) -> None:
        self._check_cancelled()
        if self.row.attempts >= _MAX_ATTEMPTS:
            raise ServerError(f"the server died {_MAX_ATTEMPTS} times while it ran this job, so it gave up")
        now, attempts = datetime.now(UTC), self.row.attempts + 1
        self.row = self.row.with_job(started=now).model_copy(update={"attempts": attempts})
        if self._accepted is None:
            since = self._spans[-1].stop if self._spans else self.row.job.created.timestamp()
            self._spans.append(Span("queue", "service", since, now.timestamp()))
        await asyncio.to_thread(self._context.ledger.update, self.row)

    async def _compute(self) -> tuple[AcceptedProduct, Result]:
        if self._accepted is None:
            with self._traced("load"):
                asked = await asyncio.to_thread(self._context.ledger.read_request, self.row)
                self._accepted = await self._context.products.accept(asked, job_id=self.row.job.id)
            self._check_cancelled()
            await self._accepted.start(self._journal)
        await self._accepted.finished_within(None)
        if self.row.job.out is None:  # a result that has appeared cannot be called off
            self._check_cancelled()
        return self._accepted, self._accepted.outputs()

    async def _compute_when_possible(self) -> tuple[AcceptedProduct, Result]:
        """A waiting request is told that no worker is running. A job was promised, so it waits for one."""
        for _ in range(_WORKERLESS_TRIES):
            try:
                return await self._compute()
            except UnavailableError:
                if self._context.is_going_down():
                    raise
            self._let_go()
            await asyncio.sleep(_WORKERLESS_PAUSE_SECONDS)
        return await self._compute()

    def _let_go(self) -> None:
        if self._accepted is not None:
            self._accepted.release()
        self._accepted = None

    async def _keep(self, accepted: AcceptedProduct, outputs: Result) -> JobRow:
        ledger = self._context.ledger
        done = self.row.with_job(state="succeeded", progress=1.0, streamed=self.snapshot().streamed)
        if accepted.options.out is not None:
            return done
        if accepted.options.store_as is not None:
            return done.with_job(stored=await accepted.store(outputs))
        draft = await asyncio.to_thread(accepted.draft_of, outputs)
        digest = await asyncio.to_thread(ledger.publish_result, done.job.id, draft)
        kept_for = timedelta(seconds=self._context.products.settings.result_ttl_seconds)
        return done.with_job(expires=datetime.now(UTC) + kept_for).model_copy(
            update={"result_digest": digest}
        )

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise JobCancelledError("the job was cancelled, so it has no result")

    async def _finish(self, row: JobRow) -> None:
        row = row.with_job(finished=datetime.now(UTC))
        await asyncio.to_thread(lambda: self._context.ledger.update(row, self.trace(row.job.finished)))
        self.row = row
        for content in self._held:  # only now is it certain that the job will not run again
            content.release()
        self._context.products.metrics.jobs.labels(row.job.state).inc()
        level, error = logging.WARNING if row.job.state == "failed" else logging.INFO, row.job.error
        log(
            level,
            f"job {row.job.state}",
            job_id=row.job.id,
            **({"error": error.type, "detail": error.detail} if error else {}),
        )

    async def _fail(self, error: Error) -> None:
        if self._cancelled:
            error = JobCancelledError("the job was cancelled, so it has no result")
        seen = self.snapshot()
        failed = self.row.with_job(
            state="cancelled" if self._cancelled else "failed",
            error=Problem.of(error),
            progress=seen.progress,
            started=seen.started,
            streamed=seen.streamed,
        )
        while True:
            try:
                return await self._finish(failed)
            except ServerError:
                # Whoever waits is told at once. The row follows when the disk takes it.
                self.row = failed.with_job(finished=datetime.now(UTC))
                self.ended.set()
                if self._context.is_going_down():
                    return None
                await asyncio.sleep(_FULL_DISK_RETRY_SECONDS)

    async def _leave_for_next_start(self) -> None:
        self.row = self.row.with_job(started=None).model_copy(update={"attempts": 0})
        with contextlib.suppress(ServerError):  # then this stop counts as one of its attempts
            await asyncio.to_thread(self._context.ledger.update, self.row)

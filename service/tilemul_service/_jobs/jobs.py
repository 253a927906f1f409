"""The queue of jobs, and everything that can be asked about one. It lives on the event loop."""

import asyncio
import collections
import contextlib
import secrets
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tilemul._contract.errors import BusyError, ConflictError, InvalidRequestError
from tilemul._contract.locations import is_location
from tilemul._contract.records import JobRecord, Output, SparseOutput
from tilemul_service._jobs.row import JobRow, Submission
from tilemul_service._jobs.task import JobContext, JobTask
from tilemul_service._requests.products import AcceptedProduct
from tilemul_workers import FileMapping, Result

ID_LENGTH = 24

# A running job holds its mapped operands and its result's room, so only a few run at once. Short jobs have a
# lane of their own, and never wait behind long ones.
_LANE_WIDTH = 8
_SHORT_OPERATIONS = 10**10
_WATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 2


@dataclass
class _Lane:
    waiting: collections.deque[JobTask] = field(default_factory=collections.deque)
    running: set[asyncio.Task[None]] = field(default_factory=set)


class Jobs:
    """Unfinished jobs in memory, in two lanes, over the ledger that keeps all jobs on the disk."""

    def __init__(self, context: JobContext, max_jobs: int) -> None:
        """Takes up the jobs that an earlier process left. They run once `resume` is called."""
        self._context, self._ledger, self._max_jobs = context, context.ledger, max_jobs
        self._unfinished: dict[str, JobTask] = {}
        self._arriving = 0
        self._lanes = {is_short: _Lane() for is_short in (True, False)}
        self._key_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._paused = True
        for row in self._ledger.recover():
            self._enqueue(job_task := JobTask(context, row))
            job_task.note_restart()

    @property
    def waiting(self) -> int:
        return sum(len(lane.waiting) for lane in self._lanes.values())

    @property
    def running(self) -> int:
        return sum(len(lane.running) for lane in self._lanes.values())

    def unfinished(self) -> list[JobRecord]:
        """The jobs that are running or queued, oldest first."""
        jobs = (job_task.snapshot() for job_task in self._unfinished.values())
        return [job for job in jobs if job.finished is None]

    def resume(self) -> None:
        self._paused = False
        self._dispatch()

    def pause(self) -> None:
        """Stops starting jobs. Running ones carry on, and the others wait for this process or the next."""
        self._paused = True

    @contextlib.asynccontextmanager
    async def earlier(self, submission: Submission) -> AsyncIterator[JobRecord | None]:
        """The job that has this idempotency key, if any. No other request can take the key meanwhile."""
        key = submission.idempotency_key
        if key is None:
            yield None
            return
        async with self._key_locks.setdefault(key, asyncio.Lock()):
            row = await asyncio.to_thread(self._ledger.with_key, key)
            if row is not None and row.submission.fingerprint != submission.fingerprint:
                # Among those who share the read key, a job's id is what opens its result.
                job = "another job" if submission.by_read_key else f"job {row.job.id}"
                raise InvalidRequestError(
                    f"this Idempotency-Key belongs to {job}, whose request was different; "
                    "use a new key for each product"
                )
            yield None if row is None else self._current(row)

    async def submit(
        self, accepted: AcceptedProduct, submission: Submission, names: tuple[str, str] = ("", "")
    ) -> JobRecord:
        """Returns once the job is on the disk. An accepted product that was started carries on as the job.

        `names` are what the caller knows `a` and `b` as, where it gave their ids.
        """
        if accepted.options.kernel is not None:
            await accepted.explain()  # only dispatch can tell that a forced kernel does not serve
        if len(self._unfinished) + self._arriving >= self._max_jobs:
            raise BusyError(
                f"the queue is full, with {self._max_jobs:,} jobs; try again later", retry_after=1
            )
        job = JobRecord(
            id=secrets.token_hex(ID_LENGTH // 2),
            created=datetime.now(UTC),
            outputs={
                name: SparseOutput(shape=out.shape, dtype=out.dtype.name, sparse=True)
                if out.sparse
                else Output(shape=out.shape, dtype=out.dtype.name)
                for name, out in accepted.product.outputs.items()
            },
            a_id=accepted.a.stored_id,
            b_id=accepted.b.stored_id,
            a_name=self._name_of(accepted.a_ref, names[0]),
            b_name=self._name_of(accepted.b_ref, names[1]),
            out=accepted.options.out,
            transpose_a=accepted.options.transpose_a,
            transpose_b=accepted.options.transpose_b,
        )
        is_short = accepted.product.operations < _SHORT_OPERATIONS and not accepted.product.signature.streams
        row = JobRow(job=job, submission=submission, request_digest="", is_short=is_short)
        self._arriving += 1
        try:
            row = await asyncio.to_thread(self._ledger.add, row, accepted)
        finally:
            self._arriving -= 1
        job_task = JobTask(self._context, row, accepted if accepted.run else None)
        self._enqueue(job_task)
        if accepted.run:
            self._launch(job_task)
        self._dispatch()
        return job_task.snapshot()

    async def get(self, id: str) -> JobRecord:
        return (await self._row(id)).job

    async def submission_of(self, id: str) -> Submission:
        return (await self._row(id)).submission

    async def page(self, limit: int, after: int) -> tuple[list[JobRecord], str | None]:
        rows, following = await asyncio.to_thread(self._ledger.page, limit, after)
        return [self._current(row) for row in rows], following

    async def cancel(self, id: str) -> JobRecord:
        """Returns once the job has ended. A job that had finished stays as it was."""
        id = (await self.get(id)).id
        if job_task := self._unfinished.get(id):
            job_task.cancel()
            if job_task in self._lanes[job_task.row.is_short].waiting:
                self._launch(job_task)
            await job_task.ended.wait()
        return await self.get(id)

    async def watch(self, id: str) -> AsyncIterator[JobRecord | None]:
        """The job at each change until it ends, with None as a heartbeat."""
        id = (await self.get(id)).id
        shown, shown_at = None, time.monotonic()
        while (job_task := self._unfinished.get(id)) and not job_task.ended.is_set():
            if self._context.is_going_down():
                return
            job = job_task.snapshot()
            if job != shown or time.monotonic() - shown_at > _HEARTBEAT_SECONDS:
                yield job if job != shown else None
                shown, shown_at = job, time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job_task.ended.wait(), _WATCH_SECONDS)
        yield await self.get(id)

    async def trace(self, id: str) -> str:
        id = (await self.get(id)).id
        if job_task := self._unfinished.get(id):
            return await asyncio.to_thread(job_task.trace)
        return await asyncio.to_thread(self._ledger.trace, id) or '{"traceEvents":[]}'

    async def succeeded(self, id: str) -> JobRow:
        """The row of a job that has succeeded. For any other, the error says why there is no result."""
        row = await self._row(id)
        if row.job.error is not None:
            raise row.job.error.as_error()
        if row.job.finished is None:
            raise ConflictError(f"job {id} is {row.job.state}; wait for it to finish", retry_after=1)
        return row

    async def read_result(self, row: JobRow) -> tuple[Result, FileMapping]:
        return await asyncio.to_thread(self._ledger.read_result, row)

    async def drop_result(self, id: str) -> None:
        row = await self._row(id)
        if row.job.finished is None:
            raise ConflictError(f"job {id} is {row.job.state}, so it has no result yet; cancel it instead")
        await asyncio.to_thread(self._ledger.update, row.with_job(expires=None))

    async def _row(self, id: str) -> JobRow:
        """The job's row as it is now. `id` may be short."""
        if id not in self._unfinished:
            row = await asyncio.to_thread(self._ledger.get, id)
            if (id := row.job.id) not in self._unfinished:
                return row
        job_task = self._unfinished[id]
        return job_task.row.model_copy(update={"job": job_task.snapshot()})

    def _name_of(self, ref: str | None, known_as: str) -> str | None:
        return ref if is_location(ref) else self._context.products.matrices.name_of(ref, known_as)

    def _current(self, row: JobRow) -> JobRecord:
        job_task = self._unfinished.get(row.job.id)
        return job_task.snapshot() if job_task else row.job

    def _enqueue(self, job_task: JobTask) -> None:
        self._unfinished[job_task.row.job.id] = job_task
        self._lanes[job_task.row.is_short].waiting.append(job_task)

    def _dispatch(self) -> None:
        for lane in self._lanes.values():
            while lane.waiting and len(lane.running) < _LANE_WIDTH and not self._paused:
                self._launch(lane.waiting[0])

    def _launch(self, job_task: JobTask) -> None:
        lane = self._lanes[job_task.row.is_short]

        def retire(task: asyncio.Task[None]) -> None:
            lane.running.remove(task)
            del self._unfinished[job_task.row.job.id]
            self._dispatch()

        lane.waiting.remove(job_task)
        task = asyncio.create_task(job_task.run())
        lane.running.add(task)
        task.add_done_callback(retire)

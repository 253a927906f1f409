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

from tilemul._dtypes import Array
from tilemul._errors import BusyError, ConflictError, InvalidRequestError
from tilemul_service._jobs.record import Job, Output, Record, Submission
from tilemul_service._jobs.runner import Runner, Workshop
from tilemul_service._products.products import Execution

# A running job holds its mapped operands and its result's room, so only a few run at once. Short jobs have a
# lane of their own, and never wait behind long ones.
_LANE_WIDTH = 8
_SHORT_OPERATIONS = 10**10
_WATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 2


@dataclass
class _Lane:
    waiting: collections.deque[Runner] = field(default_factory=collections.deque)
    running: set[asyncio.Task[None]] = field(default_factory=set)


class Jobs:
    def __init__(self, workshop: Workshop, max_jobs: int) -> None:
        """Takes up the jobs that an earlier process left. They run once `resume` is called."""
        self._workshop, self._ledger, self._max_jobs = workshop, workshop.ledger, max_jobs
        self._unfinished: dict[str, Runner] = {}
        self._arriving = 0
        self._lanes = {is_short: _Lane() for is_short in (True, False)}
        self._key_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._paused = True
        for record in self._ledger.recover():
            self._enqueue(Runner(workshop, record))

    @property
    def waiting(self) -> int:
        return sum(len(lane.waiting) for lane in self._lanes.values())

    @property
    def running(self) -> int:
        return sum(len(lane.running) for lane in self._lanes.values())

    def resume(self) -> None:
        self._paused = False
        self._dispatch()

    def pause(self) -> None:
        """Running jobs carry on. The others wait, in this process or the next."""
        self._paused = True

    @contextlib.asynccontextmanager
    async def earlier(self, submission: Submission) -> AsyncIterator[Job | None]:
        """The job that has this idempotency key, if any. No other request can take the key meanwhile."""
        key = submission.idempotency_key
        if key is None:
            yield None
            return
        async with self._key_locks.setdefault(key, asyncio.Lock()):
            record = await asyncio.to_thread(self._ledger.with_key, key)
            if record is not None and record.submission.fingerprint != submission.fingerprint:
                raise InvalidRequestError(
                    f"this Idempotency-Key belongs to job {record.job.id}, whose request was different; "
                    "use a new key for each product"
                )
            yield None if record is None else self._current(record)

    async def submit(self, execution: Execution, submission: Submission) -> Job:
        """Returns once the job is on the disk. An execution that was started carries on as the job."""
        if execution.options.kernel is not None:
            await execution.explain()  # only dispatch can tell that a forced kernel does not serve
        if len(self._unfinished) + self._arriving >= self._max_jobs:
            raise BusyError(
                f"the queue is full, with {self._max_jobs:,} jobs; try again later", retry_after=1
            )
        job = Job(
            id=secrets.token_hex(12),
            created=datetime.now(UTC),
            outputs={
                name: Output(shape=out.shape, dtype=out.dtype.name)
                for name, out in execution.product.outputs.items()
            },
            a_id=execution.a.stored_id,
            b_id=execution.b.stored_id,
        )
        is_short = execution.product.operations < _SHORT_OPERATIONS
        record = Record(job=job, submission=submission, request_digest="", is_short=is_short)
        self._arriving += 1
        try:
            record = await asyncio.to_thread(self._ledger.add, record, execution)
        finally:
            self._arriving -= 1
        runner = Runner(self._workshop, record, execution if execution.run else None)
        self._enqueue(runner)
        if execution.run:
            self._launch(runner)
        self._dispatch()
        return runner.snapshot()

    async def get(self, id: str) -> Job:
        return (await self._record(id)).job

    async def page(self, limit: int, after: int) -> tuple[list[Job], str | None]:
        records, following = await asyncio.to_thread(self._ledger.page, limit, after)
        return [self._current(record) for record in records], following

    async def cancel(self, id: str) -> Job:
        """Returns once the job has ended. A job that had finished stays as it was."""
        if runner := self._unfinished.get(id):
            runner.cancel()
            if runner in self._lanes[runner.record.is_short].waiting:
                self._launch(runner)
            await runner.ended.wait()
        return await self.get(id)

    async def watch(self, id: str) -> AsyncIterator[Job | None]:
        """The job at each change until it ends, with None as a heartbeat."""
        shown, shown_at = None, time.monotonic()
        while (runner := self._unfinished.get(id)) and not runner.ended.is_set():
            if self._workshop.is_going_down():
                return
            job = runner.snapshot()
            if job != shown or time.monotonic() - shown_at > _HEARTBEAT_SECONDS:
                yield job if job != shown else None
                shown, shown_at = job, time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(runner.ended.wait(), _WATCH_SECONDS)
        yield await self.get(id)

    async def trace(self, id: str) -> str:
        if runner := self._unfinished.get(id):
            return await asyncio.to_thread(runner.trace)
        await self.get(id)
        return await asyncio.to_thread(self._ledger.trace, id) or '{"traceEvents":[]}'

    async def succeeded(self, id: str) -> Record:
        """The record of a job that has succeeded. For any other, the error says why there is no result."""
        record = await self._record(id)
        if record.job.error is not None:
            raise record.job.error.as_error()
        if record.job.finished is None:
            raise ConflictError(f"job {id} is {record.job.state}; wait for it to finish", retry_after=1)
        return record

    async def read_result(self, record: Record) -> dict[str, Array]:
        return await asyncio.to_thread(self._ledger.read_result, record)

    async def drop_result(self, id: str) -> None:
        record = await self._record(id)
        if record.job.finished is None:
            raise ConflictError(f"job {id} is {record.job.state}, so it has no result yet; cancel it instead")
        await asyncio.to_thread(self._ledger.update, record.with_job(expires=None))

    async def _record(self, id: str) -> Record:
        if runner := self._unfinished.get(id):
            return runner.record.model_copy(update={"job": runner.snapshot()})
        return await asyncio.to_thread(self._ledger.get, id)

    def _current(self, record: Record) -> Job:
        runner = self._unfinished.get(record.job.id)
        return runner.snapshot() if runner else record.job

    def _enqueue(self, runner: Runner) -> None:
        self._unfinished[runner.record.job.id] = runner
        self._lanes[runner.record.is_short].waiting.append(runner)

    def _dispatch(self) -> None:
        for lane in self._lanes.values():
            while lane.waiting and len(lane.running) < _LANE_WIDTH and not self._paused:
                self._launch(lane.waiting[0])

    def _launch(self, runner: Runner) -> None:
        lane = self._lanes[runner.record.is_short]

        def retire(task: asyncio.Task[None]) -> None:
            lane.running.remove(task)
            del self._unfinished[runner.record.job.id]
            self._dispatch()

        lane.waiting.remove(runner)
        task = asyncio.create_task(runner.run())
        lane.running.add(task)
        task.add_done_callback(retire)

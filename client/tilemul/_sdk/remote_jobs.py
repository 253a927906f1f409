"""Follows a job on a server, and collects its result."""

import contextlib
import math
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from tilemul._contract.errors import Error, InvalidRequestError, JobCancelledError, WaitTimeoutError
from tilemul._contract.records import JobRecord
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Channel, Meter, Reply, target
from tilemul._http.transport import Request, SilenceError, connection_failure, silence
from tilemul._sdk.bodies import Destination, destination, result_of
from tilemul._sdk.operands import FilePath

_EVENTS = "text/event-stream"
_LAST_LOOK_SECONDS = 1.0  # when its time is up, a wait still asks once whether the job has ended


async def find(channel: Channel, job_id: str) -> JobRecord:
    if not isinstance(job_id, str) or not job_id.strip(".") or "/" in job_id:
        raise InvalidRequestError(f"{repr(job_id)[:80]} is not a job's id")
    return await channel.fetch_json("GET", target("jobs", job_id), JobRecord)


async def abandon(channel: Channel, job: JobRecord) -> None:
    """Cancel a job that nobody will collect, or free its result: one try, whose failure hides nothing."""
    path = target("jobs", job.id, "result") if job.done else target("jobs", job.id)
    with contextlib.suppress(Error):
        await channel.fetch_once(Request("DELETE", path))


async def wait(
    channel: Channel,
    job: JobRecord,
    timeout: float | None,
    meter: Meter | None,
    on_change: Callable[[JobRecord], object] | None = None,
) -> JobRecord:
    """The job once it has ended. A broken connection or a restart of the server only delays that."""
    deadline = _deadline(timeout)
    backoff = channel.backoff(patient=True)

    def take(news: JobRecord) -> None:
        nonlocal job
        job = news
        backoff.reset()
        if meter:
            meter("multiply", news.progress, 1)
        if on_change:
            on_change(news)

    take(job)
    while not job.done:
        try:
            try:
                async with contextlib.aclosing(_events(channel, job.id, deadline)) as events:
                    async for news in events:
                        take(news)
            except SilenceError:  # heartbeats may be rarer than the timeout, so ask before giving up
                patience = _patience(channel, max(deadline, time.monotonic() + _LAST_LOOK_SECONDS))
                reply = await channel.fetch_once(Request("GET", target("jobs", job.id), timeout=patience))
                take(reply.parse(JobRecord))
        except Error as error:
            if not (isinstance(error, SilenceError) and time.monotonic() >= deadline):
                with contextlib.suppress(WaitTimeoutError):  # the one below says more
                    await channel.pause(backoff, error, deadline)
        if not job.done and time.monotonic() >= deadline:
            raise WaitTimeoutError(
                f"job {job.id} is still {job.state} after {timeout:g} s; wait again, or cancel() it"
            )
    return job


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _patience(channel: Channel, deadline: float) -> float | None:
    """How long the server may be silent from now. To be past the deadline counts as silence."""
    transport = channel.transport
    if (left := deadline - time.monotonic()) <= 0:
        raise silence(transport.endpoint, 0)
    return transport.timeout if left == math.inf else min(left, transport.timeout or left)


async def _events(channel: Channel, job_id: str, deadline: float) -> AsyncGenerator[JobRecord, None]:
    """The job at each change, from server-sent events, until it ends."""
    endpoint, path = channel.transport.endpoint, target("jobs", job_id, "events")
    response = await channel.open(
        Request("GET", path, {"Accept": _EVENTS}, timeout=_patience(channel, deadline))
    )

    def reply_of(text: bytes) -> Reply:
        return Reply(endpoint.url, response.status, response.headers, memoryview(text))

    try:
        headers = response.headers
        if (
            _EVENTS not in headers.get("content-type", "")
            or headers.get("content-encoding", "identity") != "identity"
        ):
            raise reply_of(await response.read_some(_patience(channel, deadline))).foreign()
        unfinished_line = b""
        while arrived := await response.read_some(_patience(channel, deadline)):
            *lines, unfinished_line = (unfinished_line + arrived).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield (job := reply_of(line[5:]).parse(JobRecord))
                    if job.done:
                        return
        raise connection_failure(endpoint, "the job's events broke off")
    finally:
        await response.close()


async def collect(
    channel: Channel, job: JobRecord, to: Destination, meter: Meter | None, deadline: float = math.inf
) -> Any:
    """The result of a job that has ended, or its error. With `store_as` it is a `MatrixRecord`."""
    if job.state == "cancelled":
        raise JobCancelledError(f"job {job.id} was cancelled, so it has no result")
    if job.error:
        raise job.error.as_error()
    if job.out is not None:
        if to.path is not None:
            raise InvalidRequestError(f"this job wrote its result to {job.out!r}, so it gives no file")
        return job.out
    if job.stored is None:
        request = Request("GET", target("jobs", job.id, "result"), {"Accept": to.accept})
        reply = await channel.fetch(request, sink=to.sink, meter=meter, patient=True, deadline=deadline)
        return result_of(reply, to)
    if to.path is not None:
        raise InvalidRequestError("a job with store_as gives a Matrix, not a file; use its download(out=)")
    return job.stored


async def see_through(channel: Channel, job: JobRecord, to: Destination, meter: Meter | None) -> Any:
    """Waits for a job that the caller never sees, and collects it. Whatever happens, nothing of it stays."""
    try:
        job = await wait(channel, job, None, meter)
        return await collect(channel, job, to, meter)
    finally:
        await abandon(channel, job)


async def result(
    channel: Channel,
    job: JobRecord,
    timeout: float | None,
    out: FilePath | None,
    progress: bool,
    on_change: Callable[[JobRecord], object],
) -> Any:
    """Wait for a job and collect it, as `Job.result` does."""
    deadline = _deadline(timeout)
    with destination(out) as to, progress_bars(progress) as meter:
        try:
            job = await wait(channel, job, timeout, meter, on_change)
        except KeyboardInterrupt:
            await abandon(channel, job)
            raise
        return await collect(channel, job, to, meter, deadline)

"""Finding, following, cancelling and collecting jobs."""

import contextlib
import json
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from tilemul._contract.errors import Error, InvalidRequestError, JobCancelledError, WaitTimeoutError
from tilemul._contract.records import JobRecord
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Channel, Meter, target
from tilemul._http.transport import Request, SilenceError, connection_failure, silence
from tilemul._sdk.calls.bodies import Destination, destination, result_of
from tilemul._sdk.operands import FilePath


async def find(channel: Channel, job_id: str) -> JobRecord:
    if not isinstance(job_id, str) or not job_id.strip(".") or "/" in job_id:
        raise InvalidRequestError(f"{repr(job_id)[:80]} is not a job's id")
    return JobRecord.model_validate(await channel.fetch_json("GET", target("jobs", job_id)))


async def find_all(channel: Channel) -> list[JobRecord]:
    return [JobRecord.model_validate(item) async for item in channel.fetch_list("jobs")]


async def cancel(channel: Channel, job_id: str) -> JobRecord:
    return JobRecord.model_validate(await channel.fetch_json("DELETE", target("jobs", job_id)))


async def trace(channel: Channel, job_id: str) -> dict[str, Any]:
    document: dict[str, Any] = await channel.fetch_json("GET", target("jobs", job_id, "trace"))
    return document


async def abandon(channel: Channel, job: JobRecord) -> None:
    """Cancel a job that nobody will collect, or free its result: one try, whose failure hides nothing."""
    path = target("jobs", job.id, "result") if job.done else target("jobs", job.id)
    with contextlib.suppress(Error):
        await (await channel.open(Request("DELETE", path))).close()


async def wait(
    channel: Channel,
    job: JobRecord,
    timeout: float | None,
    meter: Meter | None,
    on_change: Callable[[JobRecord], object] | None = None,
) -> JobRecord:
    """The job once it has ended. A broken connection or a restart of the server only delays that."""
    deadline = None if timeout is None else time.monotonic() + timeout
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
                take(await find(channel, job.id))
        except Error as error:
            await channel.pause(backoff, error)
        if not job.done and deadline is not None and time.monotonic() >= deadline:
            raise WaitTimeoutError(
                f"job {job.id} is still {job.state} after {timeout:g} s; wait again, or cancel() it"
            )
    return job


async def _events(channel: Channel, job_id: str, deadline: float | None) -> AsyncGenerator[JobRecord, None]:
    """The job at each change, from server-sent events, until it ends. Past the deadline counts as silence."""
    transport = channel.transport
    request = Request("GET", target("jobs", job_id, "events"), {"Accept": "text/event-stream"})
    response = await channel.open(request)
    try:
        unfinished_line = b""
        while True:
            patience = transport.timeout
            if deadline is not None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise silence(transport.endpoint)
                patience = min(left, patience or left)
            if not (arrived := await response.read_some(patience)):
                raise connection_failure(transport.endpoint, "the job's events broke off")
            *lines, unfinished_line = (unfinished_line + arrived).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield (job := JobRecord.model_validate(json.loads(line[5:])))
                    if job.done:
                        return
    finally:
        await response.close()


async def collect(channel: Channel, job: JobRecord, to: Destination, meter: Meter | None) -> Any:
    """The result of a job that has ended, or its error. With `store_as` it is a `MatrixRecord`."""
    if job.state == "cancelled":
        raise JobCancelledError(f"job {job.id} was cancelled, so it has no result")
    if job.error:
        raise job.error.as_error()
    if job.stored is None:
        request = Request("GET", target("jobs", job.id, "result"), {"Accept": to.accept})
        return result_of(await channel.fetch(request, sink=to.sink, meter=meter, patient=True), to)
    if to.path is not None:
        raise InvalidRequestError("a job with store_as gives a Matrix, not a file; use its download(out=)")
    return job.stored


async def result(
    channel: Channel,
    job: JobRecord,
    timeout: float | None,
    out: FilePath | None,
    progress: bool,
    on_change: Callable[[JobRecord], object],
) -> Any:
    with destination(out) as to, progress_bars(progress) as meter:
        try:
            job = await wait(channel, job, timeout, meter, on_change)
        except KeyboardInterrupt:
            await abandon(channel, job)
            raise
        return await collect(channel, job, to, meter)

"""Handles on jobs."""

from typing import Any, Self

from pydantic import BaseModel

from tilemul._contract.errors import Error
from tilemul._contract.records import JobRecord, JobState
from tilemul._http.channel import target
from tilemul._http.transport import blocking, finish
from tilemul._sdk import remote_jobs
from tilemul._sdk.matrix import AsyncMatrix, Matrix
from tilemul._sdk.operands import FilePath
from tilemul._sdk.remote import Remote


class _Trace(BaseModel, extra="allow", defer_build=True):
    traceEvents: list[Any]


class _BaseJob:
    def __init__(self, channel: Remote, record: JobRecord) -> None:
        self._channel, self._record = channel, record

    def _update(self, record: JobRecord) -> Self:
        self._record = record
        return self

    async def _ask(self, method: str) -> Self:
        return self._update(await self._channel.fetch_json(method, target("jobs", self.id), JobRecord))

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def state(self) -> JobState:
        """The job's state when the server was last asked. `refresh` asks again."""
        return self._record.state

    @property
    def progress(self) -> float:
        """The share that was done when the server was last asked, from 0 to 1."""
        return self._record.progress

    @property
    def error(self) -> Error | None:
        """The error that the job failed with, or None."""
        return self._record.error.as_error() if self._record.error else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.state} {self.progress:.0%}>"


class AsyncJob(_BaseJob):
    """`Job` for an `AsyncClient`."""

    async def refresh(self) -> Self:
        return await self._ask("GET")

    async def result(
        self, timeout: float | None = None, out: FilePath | None = None, progress: bool = False
    ) -> Any:
        """As `Job.result`. Cancelling the task that waits leaves the job running."""
        result = await remote_jobs.result(self._channel, self._record, timeout, out, progress, self._update)
        return AsyncMatrix._if_stored(self._channel, result)

    async def cancel(self) -> Self:
        """As `Job.cancel`."""
        return await self._ask("DELETE")

    async def trace(self) -> dict[str, Any]:
        """Fetch the job's stages and tiles in Chrome's trace format, which Perfetto opens as JSON."""
        return dict(await self._channel.fetch_json("GET", target("jobs", self.id, "trace"), _Trace))


class Job(_BaseJob):
    """A product that runs on without its caller, from `Client.submit` or `Client.job`.

    job = tm.submit(a, b)
    job.result(out="c.npy", progress=True)
    """

    def refresh(self) -> Self:
        return finish(self._ask("GET"))

    def result(
        self, timeout: float | None = None, out: FilePath | None = None, progress: bool = False
    ) -> Any:
        """Wait for what `Client.matmul` would give. With `out` it streams to that file, and gives its path.

        After `timeout` seconds it raises `WaitTimeoutError`, and the job carries on. Ctrl-C cancels the job.
        """
        result = finish(remote_jobs.result(self._channel, self._record, timeout, out, progress, self._update))
        return Matrix._if_stored(self._channel, result)

    def cancel(self) -> Self:
        """Stop the job. One that has ended stays as it is."""
        return finish(self._ask("DELETE"))

    trace = blocking(AsyncJob.trace)

"""Handles on jobs."""

from typing import Any, Self

from tilemul._contract.errors import Error
from tilemul._contract.records import JobRecord, JobState
from tilemul._http.transport import finish
from tilemul._sdk.calls import jobs
from tilemul._sdk.matrix import AsyncMatrix, Matrix
from tilemul._sdk.operands import FilePath
from tilemul._sdk.remote import Remote


class _BaseJob:
    def __init__(self, channel: Remote, record: JobRecord) -> None:
        self._channel, self._record = channel, record

    def _update(self, record: JobRecord) -> Self:
        self._record = record
        return self

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def state(self) -> JobState:
        """As last heard; `refresh` asks again."""
        return self._record.state

    @property
    def progress(self) -> float:
        """From 0 to 1, as last heard."""
        return self._record.progress

    @property
    def error(self) -> Error | None:
        """Why it failed, if it did."""
        return self._record.error.as_error() if self._record.error else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.state} {self.progress:.0%}>"


class Job(_BaseJob):
    """A product that runs on without its caller, from `Client.submit` or `Client.job`.

    job = tm.submit(a, b)
    job.result(out="c.npy", progress=True)
    """

    def refresh(self) -> Self:
        return self._update(finish(jobs.find(self._channel, self.id)))

    def result(
        self, timeout: float | None = None, out: FilePath | None = None, progress: bool = False
    ) -> Any:
        """Wait for what `Client.matmul` would give. With `out` it streams to that file, and gives its path.

        After `timeout` seconds it raises `WaitTimeoutError`, and the job carries on. Ctrl-C cancels the job.
        """
        result = finish(jobs.result(self._channel, self._record, timeout, out, progress, self._update))
        return Matrix._if_stored(self._channel, result)

    def cancel(self) -> Self:
        """Stop the job. One that has ended stays as it is."""
        return self._update(finish(jobs.cancel(self._channel, self.id)))

    def trace(self) -> dict[str, Any]:
        """Its stages and tiles in Chrome's trace format. Perfetto opens it, once saved as JSON."""
        return finish(jobs.trace(self._channel, self.id))


class AsyncJob(_BaseJob):
    """`Job` for an `AsyncClient`."""

    async def refresh(self) -> Self:
        return self._update(await jobs.find(self._channel, self.id))

    async def result(
        self, timeout: float | None = None, out: FilePath | None = None, progress: bool = False
    ) -> Any:
        """As `Job.result`. Cancelling the task that waits leaves the job running."""
        result = await jobs.result(self._channel, self._record, timeout, out, progress, self._update)
        return AsyncMatrix._if_stored(self._channel, result)

    async def cancel(self) -> Self:
        """As `Job.cancel`."""
        return self._update(await jobs.cancel(self._channel, self.id))

    async def trace(self) -> dict[str, Any]:
        """As `Job.trace`."""
        return await jobs.trace(self._channel, self.id)

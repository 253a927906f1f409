"""Whole exchanges with one server: a request, its retries, and a reply that arrives complete."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote, urlencode

from pydantic import BaseModel, ValidationError

from tilemul._contract.errors import ConnectionFailedError, Error, NotFoundError, WaitTimeoutError
from tilemul._http.problems import reply_error
from tilemul._http.retries import Backoff
from tilemul._http.sinks import MemorySink, Sink
from tilemul._http.transport import Body, Request

if TYPE_CHECKING:  # an embedded client does without ssl
    from tilemul._http.blocking import BlockingTransport, Exchange

Meter: TypeAlias = Callable[[str, float, float | None], None]
"""Hears of progress: the stage, how much of it is done, and out of how much."""


Model = TypeVar("Model", bound=BaseModel)


class _Page(BaseModel, Generic[Model], defer_build=True):
    items: list[Model]
    next: str | None


class Reply(NamedTuple):
    """A whole reply with a status below 300. Whoever reads its body checks that it is what was asked for."""

    url: str
    status: int
    headers: Mapping[str, str]
    body: memoryview  # empty if it went to the caller's sink

    def parse(self, kind: type[Model]) -> Model:
        """The record that the body holds as JSON."""
        try:
            return kind.model_validate_json(bytes(self.body))
        except ValidationError:
            raise self.foreign() from None

    def foreign(self, start: bytes | None = None) -> Error:
        """The error for a body that is not Tilemul's, such as a proxy's login page."""
        return reply_error(self.url, self.status, self.headers, start or bytes(self.body[:200]))


def target(*segments: str, **query: str | int | None) -> str:
    """A path under /v1 with its query. No segment can reach into another."""
    path = "/".join(quote(segment, safe=":", errors="replace") for segment in segments)
    given = {name: value for name, value in query.items() if value is not None}
    return f"/v1/{path}?{urlencode(given, errors='replace')}" if given else f"/v1/{path}"


def _metered(body: Body, meter: Meter) -> Body:
    def chunks() -> Iterator[memoryview]:
        sent = 0
        for piece in body.pieces():
            yield piece
            sent += len(piece)
            meter("upload", sent, body.nbytes)

    return Body(body.nbytes, chunks)


class Channel:
    """Sends requests through a transport, with retries. Every SDK call goes through one."""

    def __init__(self, transport: "BlockingTransport", retries: int) -> None:
        self.transport = transport
        self._url, self._retries = transport.endpoint.url, retries
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transport, self._retries)

    def backoff(self, *, patient: bool) -> Backoff:
        return Backoff(self._retries, self.transport.timeout, patient=patient)

    async def fetch(
        self,
        request: Request,
        *,
        sink: Sink | None = None,
        meter: Meter | None = None,
        patient: bool = False,
        deadline: float = math.inf,
    ) -> Reply:
        """Send until a whole reply is in. A GET that breaks off carries on from where it broke.

        Only a reply with status 200 or 206 is what the caller asked for, and goes to `sink` and `meter`.
        `deadline` is as for `pause`, and does not stop a download that gains ground.
        """
        if meter and request.body.nbytes:
            request = request._replace(body=_metered(request.body, meter))
        backoff, memory = None, MemorySink()
        wanted = sink or memory
        resume: dict[str, str] = {}
        while True:
            reached, headers = wanted.position, None
            try:
                response = await self.open(
                    request._replace(headers={**request.headers, **resume}) if resume else request
                )
                headers = response.headers
                if response.status in (200, 206):
                    await self._receive(response, wanted, meter)
                else:
                    await self._receive(response, memory, None)
                return Reply(self._url, response.status, headers, memory.body)
            except Error as error:
                if backoff and request.method == "DELETE" and isinstance(error, NotFoundError):
                    return Reply(self._url, 204, {}, memory.body)  # the try whose reply was lost did the work
                backoff = backoff or self.backoff(patient=patient)
                if headers and request.method == "GET" and headers.get("accept-ranges") == "bytes":
                    resume = {"Range": f"bytes={wanted.position}-"}
                    if "etag" in headers:
                        resume["If-Range"] = headers["etag"]
                    if wanted.position > reached:
                        backoff.reset()
                        deadline = math.inf
                elif headers:
                    resume = {}
                await self.pause(backoff, error, deadline)

    async def fetch_once(self, request: Request) -> Reply:
        """Sends a request once, for a caller that does its own retries."""
        response, memory = await self.open(request), MemorySink()
        await self._receive(response, memory, None)
        return Reply(self._url, response.status, response.headers, memory.body)

    async def fetch_json(self, method: str, path: str, kind: type[Model]) -> Model:
        return (await self.fetch(Request(method, path))).parse(kind)

    async def fetch_list(self, collection: str, kind: type[Model]) -> list[Model]:
        """The items on every page of a list."""
        items: list[Model] = []
        after = None
        while True:
            page = await self.fetch_json("GET", target(collection, after=after), _Page[kind])  # type: ignore[valid-type]
            items += page.items
            if (after := page.next) is None:
                return items

    async def delete(self, path: str) -> None:
        reply = await self.fetch(Request("DELETE", path))
        if reply.status != 204:
            raise reply.foreign()

    async def open(self, request: Request) -> "Exchange":
        """Sends a request once. Raises a refusal, or returns a response that the caller must close."""
        if self._closed:
            raise Error("this client is closed")
        response = await self.transport.send(request)
        if response.status < 300:
            return response
        refusal = MemorySink()
        with contextlib.suppress(ConnectionFailedError):  # the status alone says enough
            await self._receive(response, refusal, None)
        raise reply_error(self._url, response.status, response.headers, bytes(refusal.body))

    async def pause(self, backoff: Backoff, error: Error, deadline: float = math.inf) -> None:
        """Wait before the next try, or raise the error if there is to be none.

        If that try would come after `deadline`, on the monotonic clock, wait until then and raise
        `WaitTimeoutError`.
        """
        seconds = backoff.pause_after(error)
        if seconds is None:
            raise error
        if seconds > (left := deadline - time.monotonic()):
            await self.transport.sleep(max(left, 0))
            raise WaitTimeoutError(f"the time ran out; the last try failed: {error}") from error
        await self.transport.sleep(seconds)

    async def close(self) -> None:
        self._closed = True
        await self.transport.close()

    async def _receive(self, response: "Exchange", sink: Sink, meter: Meter | None) -> None:
        try:
            claimed = response.headers.get("content-length", "")
            length = int(claimed) if claimed.isdecimal() else None
            if response.status != 206:
                sink.restart(length)
            end = None if length is None else sink.position + length
            while sink.position != end and (count := await response.read_into(sink.window())):
                sink.advance(count)
                if meter:
                    meter("download", sink.position, end)
        finally:
            await response.close()

"""The asyncio transport, on httpx."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

import httpx

from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import (
    CONNECT_SECONDS,
    PIECE_BYTES,
    Body,
    Request,
    T,
    connection_failure,
    silence,
)


@contextlib.contextmanager
def _translated(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except (httpx.TimeoutException, TimeoutError) as error:
        raise silence(endpoint) from error
    except (httpx.TransportError, ssl.SSLError) as error:
        raise connection_failure(endpoint, error) from error


async def _stream(body: Body) -> AsyncIterator[bytes]:
    pieces = (bytes(piece) for piece in body.pieces())
    while piece := await asyncio.to_thread(next, pieces, b""):  # making one may read a disk
        yield piece


def _new_pool(endpoint: Endpoint) -> httpx.AsyncHTTPTransport:
    proxy = None
    if via := endpoint.proxy:
        proxy = httpx.Proxy(httpx.URL(scheme="http", host=via.host, port=via.port), headers=via.headers)
    # Loading certificates is slow, and a plain connection has no use for them.
    tls = ssl.create_default_context() if endpoint.secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.AsyncHTTPTransport(verify=tls, proxy=proxy)


class AsyncTransport:
    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        connect = min(timeout or CONNECT_SECONDS, CONNECT_SECONDS)
        self._timeouts = httpx.Timeout(timeout, connect=connect, pool=None).as_dict()
        # A connection works only in the process and on the event loop that opened it.
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], httpx.AsyncHTTPTransport] = {}

    def _pool(self) -> httpx.AsyncHTTPTransport:
        key = (os.getpid(), asyncio.get_running_loop())
        if key not in self._pools:
            for stale in list(self._pools):
                if stale[1].is_closed():
                    self._pools.pop(stale, None)
            self._pools[key] = _new_pool(self.endpoint)
        return self._pools[key]

    async def send(self, request: Request) -> "_Response":
        body = request.body
        headers = {**self.endpoint.headers, **request.headers}
        if body.nbytes:
            headers["Content-Length"] = str(body.nbytes)
        outgoing = httpx.Request(
            request.method,
            self.endpoint.url + request.target,
            headers=headers,
            content=b"".join(body.chunks()) if body.nbytes <= PIECE_BYTES else _stream(body),
            extensions={"timeout": self._timeouts},
        )
        with _translated(self.endpoint):
            return _Response(self.endpoint, await self._pool().handle_async_request(outgoing))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def close(self) -> None:
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.aclose()


class _Response:
    def __init__(self, endpoint: Endpoint, reply: httpx.Response) -> None:
        self.status = reply.status_code
        self.headers: Mapping[str, str] = reply.headers
        self._endpoint, self._reply = endpoint, reply
        self._chunks = reply.aiter_raw()
        self._left_over = memoryview(b"")

    async def read_into(self, window: memoryview) -> int:
        arrived = self._left_over or memoryview(await self.read_some(None))
        count = min(len(window), len(arrived))
        window[:count], self._left_over = arrived[:count], arrived[count:]
        return count

    async def read_some(self, timeout: float | None) -> bytes:
        with _translated(self._endpoint):
            async with asyncio.timeout(timeout):
                return await anext(self._chunks, b"")

    async def close(self) -> None:
        reply = self._reply
        try:
            if reply.headers.get("content-length") == str(reply.num_bytes_downloaded):
                await self.read_some(None)  # httpx keeps a connection only once it has seen the body end
        finally:
            await reply.aclose()

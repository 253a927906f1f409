"""The asyncio transport: httpx, and a thread for each large upload."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import httpx

from tilemul._http.blocking import BlockingTransport
from tilemul._http.endpoint import Endpoint
from tilemul._http.threaded_upload import ThreadedUpload
from tilemul._http.transport import Request, Response, T, connect_seconds, connection_failure, silence

_MOST_LOOP_BYTES = 32 << 10  # a body that fits a socket's buffer leaves whole, whatever the server does
_MOST_UPLOADS = 100  # as many as httpx has connections


@contextlib.contextmanager
def _translated(endpoint: Endpoint, timeout: float | None) -> Iterator[None]:
    try:
        yield
    except httpx.ConnectTimeout as error:
        raise silence(endpoint, connect_seconds(timeout), connecting=True) from error
    except (httpx.TimeoutException, TimeoutError) as error:
        raise silence(endpoint, timeout) from error
    except (httpx.TransportError, ssl.SSLError) as error:
        raise connection_failure(endpoint, error) from error


@dataclass(frozen=True)
class _Pool:
    """What one event loop sends with."""

    connections: httpx.AsyncHTTPTransport
    uploads: asyncio.Semaphore


def _new_pool(endpoint: Endpoint) -> _Pool:
    proxy = None
    if via := endpoint.proxy:
        proxy = httpx.Proxy(httpx.URL(scheme="http", host=via.host, port=via.port), headers=via.headers)
    # Loading certificates is slow, and a plain connection has no use for them.
    tls = ssl.create_default_context() if endpoint.secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return _Pool(httpx.AsyncHTTPTransport(verify=tls, proxy=proxy), asyncio.Semaphore(_MOST_UPLOADS))


class AsyncTransport:
    """The `Transport` of an `AsyncClient`. It may be used from several event loops."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self._blocking = BlockingTransport(endpoint, timeout)
        # A connection works only in the process and on the event loop that opened it.
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], _Pool] = {}

    def _pool(self) -> _Pool:
        key = (os.getpid(), asyncio.get_running_loop())
        if key not in self._pools:
            for stale in list(self._pools):
                if stale[1].is_closed():
                    self._pools.pop(stale, None)
            self._pools[key] = _new_pool(self.endpoint)
        return self._pools[key]

    async def send(self, request: Request) -> Response:
        if request.body.nbytes > _MOST_LOOP_BYTES:
            return await ThreadedUpload(self._blocking, self._pool().uploads).send(request)
        timeout = request.timeout or self.timeout
        timeouts = httpx.Timeout(timeout, connect=connect_seconds(timeout), pool=request.timeout)
        outgoing = httpx.Request(
            request.method,
            self.endpoint.url + request.target,
            headers={**self.endpoint.headers, **request.headers},
            content=b"".join(request.body.chunks()),
            extensions={"timeout": timeouts.as_dict()},
        )
        with _translated(self.endpoint, timeout):
            reply = await self._pool().connections.handle_async_request(outgoing)
        return _Response(self.endpoint, reply, timeout)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def close(self) -> None:
        await self._blocking.close()
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.connections.aclose()


class _Response(Response):
    def __init__(self, endpoint: Endpoint, reply: httpx.Response, timeout: float | None) -> None:
        self.status = reply.status_code
        self.headers: Mapping[str, str] = reply.headers
        self._endpoint, self._reply, self._timeout = endpoint, reply, timeout
        self._chunks = reply.aiter_raw()
        self._left_over = memoryview(b"")

    async def read_into(self, window: memoryview) -> int:
        arrived = self._left_over or memoryview(await self.read_some(None))
        count = min(len(window), len(arrived))
        window[:count], self._left_over = arrived[:count], arrived[count:]
        return count

    async def read_some(self, timeout: float | None) -> bytes:
        with _translated(self._endpoint, timeout or self._timeout):
            async with asyncio.timeout(timeout):
                return await anext(self._chunks, b"")

    async def close(self) -> None:
        reply = self._reply
        try:
            if reply.headers.get("content-length") == str(reply.num_bytes_downloaded):
                await self.read_some(None)  # httpx keeps a connection only once it has seen the body end
        finally:
            await reply.aclose()

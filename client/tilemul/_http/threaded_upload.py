"""Sends an `AsyncClient`'s large request on a blocking socket, in a thread.

A server that refuses an upload, with 401 or 413, may answer and hang up before the body has left. asyncio
closes a socket at its first failed write, and the answer is lost with it; a blocking socket can still be
read. The thread also keeps the body's copies and disk reads off the event loop.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tilemul._http.blocking import BlockingTransport, finish
from tilemul._http.transport import Request, Response, T


class ThreadedUpload(Response):
    """One request, and then its `Response`. It holds one of `slots`, and a thread, until it is closed."""

    status: int
    headers: Mapping[str, str]

    def __init__(self, transport: BlockingTransport, slots: asyncio.Semaphore) -> None:
        self._transport, self._slots = transport, slots
        self._thread = ThreadPoolExecutor(1, "tilemul-upload")
        self._socket: socket.socket | None = None
        self._response: Response | None = None

    async def send(self, request: Request) -> Self:
        def connect() -> socket.socket:
            self._socket = self._transport.take(request)
            return self._socket

        await self._slots.acquire()
        try:
            sock = await self._in_thread(connect)
            self._response = response = await self._in_thread(lambda: self._transport.exchange(sock, request))
        except BaseException:
            await self.close()
            raise
        self.status, self.headers = response.status, response.headers
        return self

    async def read_into(self, window: memoryview) -> int:
        return await self._read(lambda response: finish(response.read_into(window)))

    async def read_some(self, timeout: float | None) -> bytes:
        return await self._read(lambda response: finish(response.read_some(timeout)))

    async def close(self) -> None:
        if self._response is not None:
            await self._response.close()
        else:  # the thread may be at work: end its wait, and let it close the socket once it is free
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, which is in use
            self._thread.submit(self._close_socket)
        self._thread.shutdown(wait=False)
        self._slots.release()

    def _close_socket(self) -> None:
        if self._socket is not None:
            self._socket.close()

    async def _read(self, read: Callable[[Response], T]) -> T:
        """While the thread has the response, `close` does not see it."""
        response, self._response = self._response, None
        assert response is not None
        value = await self._in_thread(lambda: read(response))
        self._response = response
        return value

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

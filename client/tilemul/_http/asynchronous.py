"""The asyncio transport: the blocking one, run in threads.

A server that refuses an upload, with 401 or 413, may answer and hang up before the body has left. asyncio
closes a socket at its first failed write, and the answer is lost with it; a blocking socket can still be
read. Threads also keep a body's copies and disk reads off the event loop.
"""

import asyncio
import contextlib
import math
import socket
import threading
from collections.abc import Callable

import anyio.to_thread

from tilemul._contract.float_mode import in_default_mode
from tilemul._http.blocking import BlockingTransport, Connection, Exchange
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Request, T, silence

_MOST_CONNECTIONS = 100  # for each event loop


class AsyncTransport(BlockingTransport):
    """The transport of an `AsyncClient`. It may be used from several event loops."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        super().__init__(endpoint, timeout)
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def send(self, request: Request) -> Exchange:
        loop = asyncio.get_running_loop()
        if loop not in self._slots:
            for closed in [each for each in list(self._slots) if each.is_closed()]:
                self._slots.pop(closed, None)
            self._slots[loop] = asyncio.Semaphore(_MOST_CONNECTIONS)
        slots = self._slots[loop]
        try:
            async with asyncio.timeout(request.timeout):
                await slots.acquire()
        except TimeoutError:
            raise silence(self.endpoint, request.timeout) from None
        return await _ThreadedExchange(self, slots).start(request)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        # Unlike asyncio's threads, anyio's have no fixed number, and work after the main thread has returned.
        return await anyio.to_thread.run_sync(
            in_default_mode(work), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf)
        )


class _ThreadedExchange(Exchange):
    """An exchange that a cancelled task may close while a thread waits on its socket.

    The socket is then shut down, which ends the wait, and that thread frees the connection and the slot.
    """

    def __init__(self, transport: AsyncTransport, slots: asyncio.Semaphore) -> None:
        super().__init__(transport)
        self._slots, self._loop = slots, asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._is_busy = self._is_closed = False

    async def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._is_busy:
                self._shut_down()
            else:
                self._release()
                self._slots.release()

    async def _run(self, work: Callable[[], T]) -> T:
        def in_thread() -> T:
            with self._lock:
                if self._is_closed:
                    raise ConnectionAbortedError
                self._is_busy = True
            try:
                return work()
            finally:
                with self._lock:
                    self._is_busy = False
                    if self._is_closed:
                        self._is_reusable = False
                        self._release()
                        with contextlib.suppress(RuntimeError):  # the loop has closed
                            self._loop.call_soon_threadsafe(self._slots.release)

        return await super()._run(in_thread)

    def _connect(self, timeout: float | None) -> Connection:
        connection = super()._connect(timeout)
        with self._lock:
            if self._is_closed:
                raise ConnectionAbortedError
        return connection

    def _shut_down(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # it has no socket yet, or that has failed
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, which is in use

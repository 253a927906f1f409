"""The blocking transport: kept-alive sockets, which http.client opens.

A small product takes the server about a millisecond, so a general HTTP client's cost per request
would be a large part of the whole. Here a small request leaves in one system call, straight from
the caller's arrays, and the reply lands in the memory that becomes the result.
"""

import contextlib
import functools
import http.client
import os
import select
import socket
import ssl
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from tilemul._contract.errors import ConnectionFailedError
from tilemul._http.endpoint import Endpoint
from tilemul._http.incoming import Incoming
from tilemul._http.transport import (
    PIECE_BYTES,
    Body,
    Request,
    T,
    connect_seconds,
    connection_failure,
    silence,
)

_EVENT_BYTES = 4096
_MOST_IDLE_SOCKETS = 64
_CAN_GATHER = hasattr(socket.socket, "sendmsg")


def finish(operation: Coroutine[Any, Any, T]) -> T:
    """The value of a coroutine that runs on a `BlockingTransport`."""
    try:
        operation.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a blocking operation suspended")


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(map("%s: %s\r\n".__mod__, headers.items()))


def _is_readable(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def _early_reply(sock: socket.socket) -> bytes:
    """The start of a reply that has come already, if any. Under TLS, a readable socket may hold no data."""
    timeout = sock.gettimeout()
    sock.setblocking(False)
    try:
        return sock.recv(_EVENT_BYTES)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return b""
    finally:
        sock.settimeout(timeout)


def _close_all(sockets: deque[socket.socket]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            sockets.pop().close()


class BlockingTransport:
    """A pool of sockets, safe across threads and `fork` with no lock: each belongs to whoever popped it."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self._idle: deque[socket.socket] = deque()
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._idle)
        forwarded = endpoint.proxy if not endpoint.secure else None
        self._base = endpoint.url if forwarded else endpoint.prefix
        self._common_lines = _lines(endpoint.headers | (forwarded.headers if forwarded else {}))

    async def send(self, request: Request) -> "_Response":
        return self.exchange(self.take(request), request)

    def exchange(self, sock: socket.socket, request: Request) -> "_Response":
        """Send the request on a socket from `take`, and read the head of its reply."""
        head = f"{request.method} {self._base}{request.target} HTTP/1.1\r\n{self._common_lines}"
        head += _lines(request.headers)
        if request.method in ("POST", "PUT"):
            head += f"Content-Length: {request.body.nbytes}\r\n"
        try:
            if request.timeout:
                sock.settimeout(request.timeout)
            early = self._write(sock, f"{head}\r\n".encode(), request.body)
            reply = Incoming(sock, early or b"")
        except BaseException as error:
            sock.close()
            if isinstance(error, OSError):
                raise self.translate(error, sock) from error
            raise
        return _Response(self, sock, reply, reusable=early is None and not request.timeout)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    async def close(self) -> None:
        _close_all(self._idle)

    def translate(self, error: OSError, sock: socket.socket) -> ConnectionFailedError:
        if isinstance(error, TimeoutError):
            return silence(self.endpoint, sock.gettimeout())
        return connection_failure(self.endpoint, error)

    def keep(self, sock: socket.socket) -> None:
        if len(self._idle) < _MOST_IDLE_SOCKETS:
            self._idle.append(sock)
        else:
            sock.close()

    def take(self, request: Request) -> socket.socket:
        """An idle socket, or a new one."""
        if self._pid != os.getpid():  # these sockets are the parent's, and replies on them would mix
            _close_all(self._idle)
            self._pid = os.getpid()
        while True:
            try:
                sock = self._idle.pop()
            except IndexError:
                break
            if not _is_readable(sock):  # an idle socket has news only if it was closed
                return sock
            sock.close()
        return self._connect(connect_seconds(request.timeout or self.timeout))

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _connect(self, seconds: float) -> socket.socket:
        endpoint, proxy = self.endpoint, self.endpoint.proxy
        hop = proxy or endpoint
        connection: http.client.HTTPConnection
        if endpoint.secure:
            connection = http.client.HTTPSConnection(hop.host, hop.port, timeout=seconds, context=self._tls)
            if proxy:
                connection.set_tunnel(endpoint.host, endpoint.port, proxy.headers)
        else:
            connection = http.client.HTTPConnection(hop.host, hop.port, timeout=seconds)
        try:
            connection.connect()  # sets TCP_NODELAY
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise silence(endpoint, seconds, connecting=True) from error
            raise connection_failure(endpoint, error) from error
        sock: socket.socket = connection.sock
        sock.settimeout(self.timeout)
        return sock

    def _write(self, sock: socket.socket, head: bytes, body: Body) -> bytes | None:
        """Send a request. If the server cuts it short, give what was read of the reply that says why."""
        try:
            if body.nbytes <= PIECE_BYTES:
                buffers = [head, *body.chunks()]
                sent = sock.sendmsg(buffers) if _CAN_GATHER and not self.endpoint.secure else 0
                if sent < len(head) + body.nbytes:
                    sock.sendall(memoryview(b"".join(buffers))[sent:])
                return None
            sock.sendall(head)
            for piece in body.pieces():
                if _is_readable(sock) and (early := _early_reply(sock)):
                    return early
                sock.sendall(piece)
        except (ConnectionError, ssl.SSLError):
            return b""
        return None


class _Response:
    def __init__(
        self, owner: BlockingTransport, sock: socket.socket, reply: Incoming, reusable: bool
    ) -> None:
        self.status = reply.status
        self.headers: Mapping[str, str] = reply.headers
        self.take_whole = reply.take_whole
        self._owner, self._socket, self._reply, self._reusable = owner, sock, reply, reusable

    async def read_into(self, window: memoryview) -> int:
        try:
            return self._reply.read_into(window)
        except OSError as error:
            raise self._owner.translate(error, self._socket) from error

    async def read_some(self, timeout: float | None) -> bytes:
        self._reusable = False  # it no longer has the client's timeout
        self._socket.settimeout(timeout)
        window = memoryview(bytearray(_EVENT_BYTES))
        return bytes(window[: await self.read_into(window)])

    async def close(self) -> None:
        if self._reusable and self._reply.frees_socket:
            self._owner.keep(self._socket)
        else:
            self._socket.close()

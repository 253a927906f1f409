"""The blocking transport: a pool of `http.client` connections.

Bodies leave straight from the caller's arrays, and a reply lands in the memory that becomes the result.
urllib3 and httpx copy each reply once more, and take about twice the CPU time for a small request.
"""

import contextlib
import functools
import os
import select
import socket
import ssl
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any, Self

from tilemul._contract.errors import ConnectionFailedError
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Body, Request, T, connect_seconds, connection_failure, silence

_EVENT_BYTES = 4096
_JOINED_BYTES = 64 << 10  # copying a body up to this size is cheaper than sending its parts one by one
_READ_BYTES = 256 << 10  # a read that fails loses what it had, so a download resumes at most this far back
_MOST_IDLE_CONNECTIONS = 100


class Connection(HTTPConnection):
    """A connection that sends a small body in one write with its head, so that the server wakes only once."""

    small_body = b""

    def send(self, data: Any) -> None:
        body, self.small_body = self.small_body, b""
        super().send(data + body if body else data)


class _SecureConnection(Connection, HTTPSConnection):
    """A `Connection` over TLS."""


class BlockingTransport:
    """A pool of connections, safe across threads and `fork` with no lock: each belongs to whoever took it.

    It fails with `ConnectionFailedError`, or `SilenceError` for a timeout.
    """

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self._idle: deque[Connection] = deque()
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._idle)
        forwarder = None if endpoint.secure else endpoint.proxy
        self.base = endpoint.url if forwarder else endpoint.prefix
        self.headers = endpoint.headers | (forwarder.headers if forwarder else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.endpoint, self.timeout)

    async def send(self, request: Request) -> "Exchange":
        return await Exchange(self).start(request)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        """Does work that may be too long for an event loop."""
        return work()

    async def close(self) -> None:
        _close_all(self._idle)

    def take(self, timeout: float | None) -> Connection:
        """An idle connection, or a new one."""
        if self._pid != os.getpid():  # these sockets are the parent's, and replies on them would mix
            _close_all(self._idle)
            self._pid = os.getpid()
        with contextlib.suppress(IndexError):
            while _is_readable((connection := self._idle.pop()).sock):  # the other side has closed it
                connection.close()
            return connection
        return self._connect(connect_seconds(timeout))

    def keep(self, connection: Connection) -> None:
        if len(self._idle) < _MOST_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _connect(self, seconds: float) -> Connection:
        endpoint, proxy = self.endpoint, self.endpoint.proxy
        hop = proxy or endpoint
        connection: Connection
        if endpoint.secure:
            connection = _SecureConnection(hop.host, hop.port, timeout=seconds, context=self._tls)
            if proxy:
                connection.set_tunnel(endpoint.host, endpoint.port, proxy.headers)
        else:
            connection = Connection(hop.host, hop.port, timeout=seconds)
        try:
            connection.connect()
        except (OSError, HTTPException) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise silence(endpoint, seconds, connecting=True) from error
            raise connection_failure(endpoint, error) from error
        return connection


class Exchange:
    """One request on a connection from the pool, and then its reply. It must be closed."""

    status: int
    headers: Mapping[str, str]  # names in lower case
    _socket: socket.socket

    def __init__(self, transport: BlockingTransport) -> None:
        self._transport = transport
        self._connection: Connection | None = None
        self._reply: HTTPResponse | None = None
        self._is_reusable = False

    async def start(self, request: Request) -> Self:
        """Sends the request, and reads the head of its reply."""
        try:
            await self._run(lambda: self._start(request))
        except BaseException:
            await self.close()
            raise
        return self

    async def read_into(self, window: memoryview) -> int:
        """Fills some of `window`, and returns how much: 0 at the body's end. A body cut short raises."""
        reply = self._reply
        assert reply is not None
        count = await self._run(lambda: reply.readinto(window[:_READ_BYTES]))
        if not count and reply.length:
            raise self._failure(IncompleteRead(b""))
        return count

    async def read_some(self, timeout: float | None) -> bytes:
        """Returns the next bytes that arrive, or none at the body's end."""
        reply = self._reply
        assert reply is not None
        if reply.isclosed():
            return b""
        self._socket.settimeout(timeout)
        return await self._run(lambda: reply.read1(_EVENT_BYTES))

    async def close(self) -> None:
        self._release()

    async def _run(self, work: Callable[[], T]) -> T:
        """Does work that blocks on the socket."""
        try:
            return await self._transport.compute(work)
        except BaseException as error:
            self._is_reusable = False
            if isinstance(error, OSError | HTTPException) and not isinstance(error, ConnectionFailedError):
                raise self._failure(error) from error
            raise

    def _failure(self, error: Exception) -> ConnectionFailedError:
        endpoint = self._transport.endpoint
        if isinstance(error, TimeoutError):
            return silence(endpoint, self._socket.gettimeout())
        if isinstance(error, OSError):
            return connection_failure(endpoint, error)
        reason = "the reply broke off" if isinstance(error, IncompleteRead) else "the reply is not HTTP"
        return connection_failure(endpoint, reason)

    def _start(self, request: Request) -> None:
        transport, body = self._transport, request.body
        timeout = request.timeout or transport.timeout
        connection = self._connect(timeout)
        if self._socket.gettimeout() != timeout:
            self._socket.settimeout(timeout)
        target = transport.base + request.target
        connection.putrequest(request.method, target, skip_host=True, skip_accept_encoding=True)
        for name, value in (*transport.headers.items(), *request.headers.items()):
            connection.putheader(name, value)
        if request.method in ("POST", "PUT"):
            connection.putheader("Content-Length", str(body.nbytes))
        is_sent = False
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # it may have said why before it hung up
            self._reply = _send(connection, body)
            is_sent = self._reply is None
        self._reply = reply = self._reply or connection.getresponse()
        # http.client takes a head that was cut short for a whole one, with no length and an empty body.
        if reply.status < 300 and reply.length is None and not reply.chunked and not reply.peek(1):
            raise IncompleteRead(b"")
        self._is_reusable = is_sent and reply.status >= 200 and not reply.will_close
        self.status = reply.status
        self.headers = {name.lower(): value.strip() for name, value in reply.headers.raw_items()}

    def _connect(self, timeout: float | None) -> Connection:
        self._connection = connection = self._transport.take(timeout)
        self._socket = connection.sock
        return connection

    def _release(self) -> None:
        """Returns the connection to the pool if its reply was read to the end, and otherwise closes it."""
        connection, self._connection, reply = self._connection, None, self._reply
        is_read = reply is not None and (reply.length == 0 or (reply.chunked and reply.isclosed()))
        if reply is not None:
            reply.close()
        if connection and is_read and self._is_reusable:
            self._transport.keep(connection)
        elif connection:
            connection.close()


def _send(connection: Connection, body: Body) -> HTTPResponse | None:
    """Sends the head and the body. If the server refuses an upload midway, stops and returns that reply."""
    if body.nbytes <= _JOINED_BYTES:
        connection.small_body = b"".join(body.chunks())
        connection.endheaders()
        return None
    connection.endheaders()
    for piece in body.pieces():
        if _is_readable(connection.sock) and (refusal := _early_reply(connection.sock)):
            return refusal
        connection.send(piece)
    return None


def _early_reply(sock: socket.socket) -> HTTPResponse | None:
    """The reply that has begun to arrive, if any. Under TLS, a readable socket may hold no data."""
    timeout, reply = sock.gettimeout(), HTTPResponse(sock)
    sock.setblocking(False)
    try:
        reply.fp.peek(1)
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
        reply.close()
        return None
    finally:
        sock.settimeout(timeout)
    reply.begin()
    return reply


def _is_readable(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def _close_all(connections: deque[Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            connections.pop().close()

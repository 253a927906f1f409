"""The HTTP connection. It handles a client that is slow, asks for another protocol, or does not speak HTTP.

One rule covers headers, bodies, replies and idle connections. Whenever the server is waiting for the client,
the client has `timeout_keep_alive` seconds to finish that step or to move another 16 KiB.
"""

import asyncio
import http
from email.utils import formatdate

import httptools
from starlette.requests import ClientDisconnect
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from tilemul._contract.errors import Error, InvalidRequestError, TooLargeError
from tilemul._contract.records import Problem
from tilemul_service._http.filler import Filler
from tilemul_service._service import Service

_STEP_BYTES = 16 << 10
_MAX_HEAD_BYTES = 128 << 10
_MAX_URL_BYTES = (64 << 10) - 1  # the most that httptools can split
# After an early refusal, long enough for most clients to finish sending, and so to read why.
_LINGER_SECONDS = 5


class _ReplyWriter:
    """The transport as one reply uses it. Head and body leave in one write, so the client wakes only once."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.close, self.is_closing = transport, transport.close, transport.is_closing
        self._pending: list[bytes] = []
        self._has_started = False

    def write(self, data: bytes) -> None:
        self._pending.append(data)
        if self._has_started or b"\r\ncontent-length: " not in data:  # without one, the body may come late
            self._transport.writelines(self._pending)
            self._pending = []
        self._has_started = True


class Connection(HttpToolsProtocol):
    """uvicorn's connection, with our limits, and with problem documents for its refusals."""

    reusable = True  # whether it may stay open after a reply
    is_own_user = False  # whether the client is known to run as the server's user
    _head_bytes: int | None = None  # None outside a request's line and headers
    _fed_bytes = 0  # of the data that is being parsed
    _refused = False
    _running: RequestResponseCycle | None = None  # the request being answered, if others wait behind it
    _receiving = False
    _received_bytes = 0
    _unsent_bytes = 0
    _unparsed_bytes = 0  # the rest of a body that goes past the parser

    def __init__(self, service: Service, config: Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._service = service

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_clock()
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self.scope:
            self.scope.pop("fill", None)  # type: ignore[typeddict-item]
        if self._running is not None:  # uvicorn tells only the newest request
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._fed_bytes = len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as failure:
            cause = failure.__context__  # what one of the parser's callbacks raised
            not_http = InvalidRequestError("the request is not valid HTTP/1.1", status=400)
            self._refuse(cause if isinstance(cause, Error) else not_http)
            return
        self._received_bytes += len(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if error := self._too_long(self._head_bytes):
                self._refuse(error)
        elif self._received_bytes >= _STEP_BYTES and self._is_answering():
            self._restart_clock()

    async def _fill(self, scope: object, window: memoryview, left_bytes: int) -> bool:
        """Fills the window with the next of the bytes that are left of a body. False: `receive` has them."""
        if scope is not self.scope or self.cycle.body or not self._receiving or self.transport.is_closing():
            return False
        self._unparsed_bytes = left_bytes
        if not await Filler(self, window, self._count_filled).fill() or self.transport.is_closing():
            raise ClientDisconnect
        if not self._unparsed_bytes:
            self._end_unparsed_body()
            self.flow.resume_reading()
        return True

    def _count_filled(self, nbytes: int) -> None:
        self._unparsed_bytes -= nbytes
        self._received_bytes += nbytes
        self._service.metrics.filled_bytes.inc(nbytes)
        if self._received_bytes >= _STEP_BYTES:
            self._restart_clock()

    def _end_unparsed_body(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.on_message_complete()

    def _parse(self, data: bytes) -> None:
        """Feeds the parser. It drops the body of an `Upgrade`, so that request is fed again without one."""
        if self._unparsed_bytes:
            body, data = data[: self._unparsed_bytes], data[self._unparsed_bytes :]
            self._unparsed_bytes -= len(body)
            self.on_body(body)
            if self._unparsed_bytes:
                return None
            self._end_unparsed_body()
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                version = self.parser.get_http_version().encode()
                lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _too_long(self, head_bytes: int) -> TooLargeError | None:
        if len(self.url) > _MAX_URL_BYTES:
            advice = "send long options, such as vectors, in the body"
            return TooLargeError(
                f"the path and query take over {_MAX_URL_BYTES:,} bytes; {advice}", status=414
            )
        if head_bytes > _MAX_HEAD_BYTES:
            return TooLargeError(f"the headers take over {_MAX_HEAD_BYTES:,} bytes", status=431)
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes, self._receiving = 0, True
        self.scope["fill"] = self._fill  # type: ignore[typeddict-unknown-key]
        self.scope["state"]["is_own_user"] = self.is_own_user
        self._restart_clock()

    def on_headers_complete(self) -> None:
        if (self._head_bytes or 0) + self._fed_bytes > _MAX_URL_BYTES:  # most heads need no measuring
            head_bytes = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if error := self._too_long(head_bytes):
                raise error
        self._head_bytes = None
        if not self.parser.should_upgrade():
            if self._running is None and self._is_answering():
                self._running = self.cycle
            super().on_headers_complete()
            if self.scope["method"] != "HEAD":  # no body would follow its head
                self.cycle.transport = _ReplyWriter(self.transport)  # type: ignore[assignment]
            if not self.reusable:
                self.cycle.keep_alive = False
        elif self.parser.get_method() == b"CONNECT":
            raise InvalidRequestError("this server is not a proxy, so it takes no CONNECT", status=400)

    def on_message_complete(self) -> None:
        self._receiving = False
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._running = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        self._restart_clock()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart_clock()

    def timeout_keep_alive_handler(self) -> None:
        """Disables uvicorn's timeout, which would cut off a reply that is still being read. See `_check`."""

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _restart_clock(self) -> None:
        self._since = self.loop.time()
        self._received_bytes = 0

    def _check(self) -> None:
        patience = float(self.timeout_keep_alive)
        self._timer: asyncio.TimerHandle = self.loop.call_later(
            min(patience / 4, _LINGER_SECONDS), self._check
        )
        unsent_bytes, before = self.transport.get_write_buffer_size(), self._unsent_bytes
        self._unsent_bytes = unsent_bytes
        awaits_request = self._receiving and not self.flow.read_paused
        is_our_turn = self._is_answering() and not awaits_request and not unsent_bytes
        if is_our_turn or before - unsent_bytes >= _STEP_BYTES:
            self._restart_clock()
        answered_early = self._receiving and self._head_bytes is None and not self._is_answering()
        was_refused = self._refused or answered_early
        if self.loop.time() - self._since <= (min(patience, _LINGER_SECONDS) if was_refused else patience):
            return
        if awaits_request and not was_refused and not unsent_bytes:
            self._refuse(InvalidRequestError(f"the request stalled for {patience:g} seconds", status=408))
            self.transport.close()
        else:
            self.transport.abort()

    def _refuse(self, error: Error) -> None:
        is_mid_reply = self._is_answering() and self.cycle.response_started
        if not is_mid_reply and not self.transport.is_closing():
            problem = Problem.of(error)
            body = problem.model_dump_json().encode()
            self.transport.write(
                f"HTTP/1.1 {problem.status} {http.HTTPStatus(problem.status).phrase}\r\n"
                f"date: {formatdate(usegmt=True)}\r\ncontent-type: application/problem+json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode()
                + body
            )
        if self._is_answering() or self.transport.is_closing():
            self.transport.close()
        else:  # closing with input unread would reset the connection, and the client might lose the reply
            self._refused = True
            self.transport.write_eof()
            self._restart_clock()

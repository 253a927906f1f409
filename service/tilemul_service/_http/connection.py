"""The limits that apply below ASGI: a client that is slow, or whose request is not HTTP.

One rule covers headers, bodies, replies and idle connections. Whenever the server is waiting for the client,
the client has `timeout_keep_alive` seconds to finish that step or to move another 16 KiB.
"""

import asyncio
import http

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tilemul._contract.errors import Error, InvalidRequestError, TooLargeError
from tilemul._contract.records import Problem

_STEP_BYTES = 16 << 10
_MAX_HEAD_BYTES = 128 << 10
# After an early refusal, long enough for most clients to finish sending, and so to read why.
_LINGER_SECONDS = 5


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = None  # None outside a request's line and headers
    _receiving = False
    _received_bytes = 0
    _unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_clock()
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._received_bytes += len(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._refuse(TooLargeError(f"the headers take over {_MAX_HEAD_BYTES:,} bytes", status=431))
        elif self._received_bytes >= _STEP_BYTES and self._is_answering():
            self._restart_clock()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes, self._receiving = 0, True
        self._restart_clock()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._receiving = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `_check` does its work
        self._restart_clock()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart_clock()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidRequestError("the request is not valid HTTP/1.1", status=400))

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
        was_refused = self._receiving and self._head_bytes is None and not self._is_answering()
        if self.loop.time() - self._since <= (min(patience, _LINGER_SECONDS) if was_refused else patience):
            return
        if awaits_request and not was_refused and not unsent_bytes:
            self._refuse(InvalidRequestError(f"the request stalled for {patience:g} seconds", status=408))
        else:
            self.transport.abort()

    def _refuse(self, error: Error) -> None:
        is_mid_reply = self._is_answering() and self.cycle.response_started
        if not is_mid_reply and not self.transport.is_closing():
            problem = Problem.of(error)
            body = problem.model_dump_json().encode()
            self.transport.write(
                f"HTTP/1.1 {problem.status} {http.HTTPStatus(problem.status).phrase}\r\n"
                "content-type: application/problem+json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode()
                + body
            )
        self.transport.close()

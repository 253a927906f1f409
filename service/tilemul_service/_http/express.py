"""Answers a request that its connection has just sent before, without the parser, a task or the gate.

Those take several times as long as a replay's own Python. If a request differs from an earlier one only in
its Idempotency-Key and its values, then it is well-formed, has the same rights, and goes to the same route.
The route says how to answer it, by an `Offer`. Whatever is not a plain success takes the usual way after all.
"""

import asyncio
import re
import time
from collections.abc import Iterable
from hmac import compare_digest
from typing import NamedTuple

from tilemul_service._http.exchange import Answer, Exchange, Offer, Outcome, new_request_id
from tilemul_service._http.gate import record_request
from tilemul_service._http.waiting import server_timing
from tilemul_service._process.service import Service

_MOST_KNOWN = 4  # on one connection
_MOST_HEAD_BYTES = 4096
_KEY = re.compile(rb"\r\nidempotency-key: *([0-9a-z]*)", re.IGNORECASE)


class Known(NamedTuple):
    """A request's bytes, up to its values."""

    nbytes: int  # in all
    key: slice
    before_key: slice
    after_key: slice
    fixed: bytes  # what stands before and after the key
    body_start: int
    path: str
    offer: Offer


class Held(NamedTuple):
    """A known request that has come again, and has been neither answered nor parsed yet."""

    known: Known
    data: bytes
    began: float


class Express:
    """The requests that one connection may repeat, newest first."""

    def __init__(self, service: Service) -> None:
        self._service, self._known = service, list[Known]()
        self._loop = asyncio.get_running_loop()

    def learn(self, data: bytes, exchange: Exchange, path: str) -> None:
        """`data` began with the request of this exchange, which has been answered."""
        offer, body_start = exchange.offer, data.find(b"\r\n\r\n", 0, _MOST_HEAD_BYTES) + 4
        if offer is None or body_start + offer.body_bytes != len(data) or b"x-request-id" in exchange.headers:
            return
        start, stop = match.span(1) if (match := _KEY.search(data, 0, body_start)) else (0, 0)
        before, after = slice(start), slice(stop, body_start + offer.header_bytes)
        fixed = data[before] + data[after]
        others = [known for known in self._known if known.fixed != fixed][: _MOST_KNOWN - 1]
        self._known = [
            Known(len(data), slice(start, stop), before, after, fixed, body_start, path, offer),
            *others,
        ]

    def find(self, data: bytes) -> Known | None:
        for known in self._known:
            if (
                known.nbytes == len(data)
                and compare_digest(data[known.before_key] + data[known.after_key], known.fixed)  # the API key
                and (not (key := data[known.key]) or key.isalnum())
            ):
                return known
        return None

    def ask(self, known: Known, data: bytes) -> Outcome:
        service = self._service
        if service.draining or service.requests_in_progress >= service.settings.max_requests:
            return None
        try:
            return known.offer.answer(data[known.body_start :])
        except Exception:  # the usual way meets it again, and reports it
            return None

    def reply(self, held: Held, answer: Answer, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
        """The whole reply, with these headers too. It is counted and logged once it has left."""
        id, seconds, stages = new_request_id(), time.perf_counter() - held.began, answer.stage_seconds
        timing = f"server-timing: {server_timing(stages, seconds)}\r\n" if stages else ""
        self._loop.call_soon(self._record, held.known, id, seconds, answer)
        return b"HTTP/1.1 200 OK\r\n%b%b%b%b" % (
            b"".join(map(b"%b: %b\r\n".__mod__, headers)),
            answer.header_lines,
            f"{timing}content-length: {len(answer.body)}\r\nx-request-id: {id}\r\n\r\n".encode(),
            answer.body,
        )

    def _record(self, known: Known, id: str, seconds: float, answer: Answer) -> None:
        metrics = self._service.metrics
        metrics.count_stages(answer.stage_seconds)
        metrics.express_requests += 1
        record_request(self._service, id, "POST", known.path, known.offer.route, 200, seconds, {})

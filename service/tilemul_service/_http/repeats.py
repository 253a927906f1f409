"""Requests that come again with only new inline values: what they ask for is read and checked only once.

A request's signature is all of it but those values. Decoding, checking and the hops to a thread and back cost
more than a small product, and more still after a search, which leaves none of their code in the caches. So a
known request goes straight to its replay, on the event loop. In any doubt it takes the usual way.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from starlette.responses import Response
from starlette.types import Scope

from tilemul._contract.options import ARRAY_OPTIONS
from tilemul._contract.wire.places import Place, arrays_at, find_places, short_header
from tilemul._contract.wire.raw import Body, Buffer
from tilemul_service._http.exchange import Answer, Exchange, Offer, Outcome
from tilemul_service._http.negotiation import JSON
from tilemul_service._http.replies import array_response, binary_body, body_response
from tilemul_service._http.waiting import ON_LOOP_SECONDS, UNWATCHED_SECONDS, timing_header
from tilemul_service._process.service import Service
from tilemul_service._requests.products import AcceptedProduct
from tilemul_workers._product.outputs import Result
from tilemul_workers._product.request import Operand, ProductRequest
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.replay import Matrices

_T = TypeVar("_T")

_MOST_REPEATS = 256
_MOST_TEXT_BYTES = 2048
_MOST_RESULT_BYTES = 256 << 10  # what the memory budget always grants
_TINY_OPERATIONS = 200_000  # quicker than the hop to a thread, so it need not be alone

Signature = tuple[bytes, bytes, bytes, bytes, int]


def signature_of(scope: Scope, headers: dict[bytes, bytes], body: Buffer) -> Signature | None:
    """None unless the body may be a short header, of .npy or safetensors, and then values."""
    header, query = short_header(body), scope["query_string"]
    accept, prefer = headers.get(b"accept", b""), headers.get(b"prefer", b"")
    if header is None or len(query) + len(accept) + len(prefer) > _MOST_TEXT_BYTES:
        return None
    return header, query, accept, prefer, len(body)


def _stored(accepted: AcceptedProduct) -> list[tuple[str, str]]:
    """Each stored operand's name or id as it was given, and its content's id."""
    sides = (accepted.a_ref, accepted.a.stored_id), (accepted.b_ref, accepted.b.stored_id)
    return [(reference, id) for reference, id in sides if reference and id]


class Repeat:
    """What a request that succeeded asked for. It keeps no operand alive."""

    def __init__(
        self,
        service: Service,
        accepted: AcceptedProduct,
        places: list[Place],
        form: str,
        headers: dict[str, str],
    ) -> None:
        self._service, self._places, self._form, self._headers = service, places, form, headers
        product, self._options = accepted.product, accepted.options
        self._references = {"a": accepted.a_ref, "b": accepted.b_ref}
        self._stored = _stored(accepted)
        may_replay = product.mask is None and product.result_bytes <= _MOST_RESULT_BYTES
        self._key: Hashable | None = replay_key(product, merge_key(product)) if may_replay else None
        self._on_workers = accepted.options.placement == "workers"
        self._is_tiny = product.operations <= _TINY_OPERATIONS and not self._on_workers

    def is_for(self, accepted: AcceptedProduct) -> bool:
        """Whether its names still stand for the same contents."""
        return self._stored == _stored(accepted)

    def request(self, body: Buffer) -> ProductRequest:
        """What decoding this body would give."""
        arrays = arrays_at(self._places, body)
        a, b = (self._references[name] or Operand(arrays[name]) for name in "ab")
        return ProductRequest(a, b, self._options)

    async def respond(self, exchange: Exchange, body: Buffer) -> Response | None:
        """The reply, if a replay can give it at once."""
        if (matrices := self._matrices(body)) is None:
            return None
        service, start = self._service, time.perf_counter()
        outcome = self._replay(matrices, lambda result: result)
        outputs = await outcome if isinstance(outcome, asyncio.Future) else outcome
        if outputs is None:
            return None
        stage_seconds = {"queue": 0.0, "plan": 0.0, "tile": time.perf_counter() - start}
        service.metrics.count_stages(stage_seconds)
        service.metrics.known_requests += 1
        headers = self._headers | timing_header(exchange, stage_seconds, start - exchange.began)
        if self._form == JSON:
            return await array_response(outputs, JSON, headers)
        reply = binary_body(outputs, self._form)
        exchange.offer = self._offer(body, outputs, reply)
        return body_response(reply, headers)

    def _offer(self, body: Buffer, outputs: Result, reply: Body) -> Offer:
        """Replies to the same request differ from this one only in their arrays' bytes."""
        names = [name for array in reply.arrays for name, output in outputs.items() if output is array]
        headers, lead = self._headers | {"content-type": reply.media_type}, reply.header
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()

        def answer(body: bytes) -> Outcome:
            def written(arrays: Any) -> Answer:
                tile_seconds = time.perf_counter() - start
                stages = {"decode": start - began, "queue": 0.0, "plan": 0.0, "tile": tile_seconds}
                return Answer(lines, lead + b"".join(map(np.ndarray.tobytes, map(arrays.get, names))), stages)

            began = time.perf_counter()
            matrices, start = self._matrices(body), time.perf_counter()
            return None if matrices is None else self._replay(matrices, written)

        return Offer("/v1/matmul", len(body), min(place.offset for place in self._places), answer)

    def _matrices(self, body: Buffer) -> Matrices | None:
        """The inline operands, if the product may skip the queue, and its stored ones are as they were."""
        if self._key is None or not (self._is_tiny or self._service.has_one_request()):
            return None
        for reference, id in self._stored:
            if not self._service.matrices.is_warm(reference, id):
                return None
        return arrays_at(self._places, body)

    def _replay(
        self, matrices: Matrices, then: Callable[[Result], _T]
    ) -> "_T | asyncio.Future[_T | None] | None":
        """A worker that fails or is late is left to the usual way, which retries, and can be cancelled."""
        scheduler = self._service.scheduler
        if not self._on_workers:
            result = scheduler.replay(self._key, matrices, None, ON_LOOP_SECONDS)
            return None if result is None else then(result)
        loop = asyncio.get_running_loop()

        def settle(result: Result | None) -> None:
            timer.cancel()
            if not outcome.done():
                outcome.set_result(None if result is None else then(result))

        def on_end(result: Result | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(settle, result)

        if not scheduler.send_replay(self._key, matrices, on_end):
            return None
        outcome: asyncio.Future[_T | None] = loop.create_future()
        timer = loop.call_later(UNWATCHED_SECONDS, settle, None)
        return outcome


class Repeats(dict[Signature | None, Repeat]):
    """The known requests of one server. Only the event loop uses it."""

    def learn(
        self,
        service: Service,
        signature: Signature,
        body: Buffer,
        asked: ProductRequest,
        accepted: AcceptedProduct,
        form: str,
        headers: dict[str, str],
    ) -> None:
        """Keeps what it can of a request that was answered with arrays in this form, and these headers."""
        if (known := self.get(signature)) and known.is_for(accepted):
            return
        options = asked.options
        given = options.model_fields_set.intersection(ARRAY_OPTIONS)
        if asked.notes or any(isinstance(getattr(options, name), str) for name in given):
            return
        inline = {name: x.data for name, x in (("a", asked.a), ("b", asked.b)) if not isinstance(x, str)}
        if places := find_places(inline, body, signature[0]):
            if len(self) >= _MOST_REPEATS:
                del self[next(iter(self))]
            self[signature] = Repeat(service, accepted, places, form, headers)

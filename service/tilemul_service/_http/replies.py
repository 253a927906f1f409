"""Sends arrays in the chosen form. Large ones stream from where they lie, and `Range` picks a part."""

import asyncio
import itertools
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

import numpy as np
from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.raw import Body, Buffer
from tilemul._contract.wire import messages, tensors
from tilemul._contract.wire.json_writer import PIECE_ITEMS, count_items, json_pieces
from tilemul_service._http.conditions import entity_tag
from tilemul_service._http.exchange import Exchange
from tilemul_service._http.negotiation import JSON, SAFETENSORS
from tilemul_service._http.problems import problem_response

_WHOLE_BYTES = 1 << 20  # a smaller reply goes out in one write
_WHOLE_JSON_ITEMS = 1 << 20  # beyond this, JSON streams, with no length known
_MAX_NOTES_BYTES = 3000  # proxies refuse long headers
_RANGE = re.compile(r"bytes=(\d{0,19})-(\d{0,19})", re.ASCII | re.IGNORECASE)


class _ArrayStream(StreamingResponse):
    """A reply that lets go of its arrays as soon as the client hangs up.

    Starlette's own stops by cancelling. That traceback would keep them, and their share of the disk quota,
    until the next garbage collection.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hung_up = asyncio.ensure_future(self.listen_for_disconnect(receive))
        try:
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            async for piece in self.body_iterator:
                if hung_up.done():
                    return
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            hung_up.cancel()


def model_response(model: BaseModel, status: int, headers: dict[str, str]) -> Response:
    return Response(model.model_dump_json(), status, headers, JSON)


def notes_header(notes: Sequence[str]) -> dict[str, str]:
    while notes and len(json.dumps(notes)) > _MAX_NOTES_BYTES:
        notes = notes[:-1]
    return {"tilemul-notes": json.dumps(notes)} if notes else {}


def binary_body(outputs: Mapping[str, AnyMatrix], form: str) -> Body:
    return tensors.encode(outputs) if form == SAFETENSORS else messages.encode_reply(outputs)


async def _encode(outputs: Mapping[str, AnyMatrix], form: str) -> Body | None:
    """Encodes the outputs in that form. Returns None for JSON so large that it must stream."""
    if form != JSON:
        return binary_body(outputs, form)
    items, pieces = count_items(outputs), json_pieces(outputs)
    if items > _WHOLE_JSON_ITEMS:
        return None
    return Body(JSON, b"".join(pieces) if items <= PIECE_ITEMS else await asyncio.to_thread(b"".join, pieces))


async def array_response(outputs: Mapping[str, AnyMatrix], form: str, headers: dict[str, str]) -> Response:
    body = await _encode(outputs, form)
    if body is None:
        return _ArrayStream(json_pieces(outputs), 200, headers, JSON)
    return body_response(body, headers)


def body_response(body: Body, headers: dict[str, str]) -> Response:
    nbytes = body.nbytes
    if nbytes <= _WHOLE_BYTES:
        return Response(bytes(body), 200, headers, body.media_type)
    return _streamed(body, 0, nbytes, 200, headers)


async def stream_response(pieces: Iterator[Buffer], media_type: str, headers: dict[str, str]) -> Response:
    """Sends pieces that may block. An error before the first is still answered as a problem."""
    first = await asyncio.to_thread(next, pieces)
    return _ArrayStream(map(memoryview, itertools.chain([first], pieces)), 200, headers, media_type)


async def download_response(
    exchange: Exchange, outputs: Mapping[str, AnyMatrix], form: str, identity: str
) -> Response:
    """A download that can resume by `Range`. The arrays must not change while `identity` is the same."""
    headers = {"etag": entity_tag(identity, form), "vary": "Accept"}
    if exchange.conditions and exchange.conditions.is_unmodified(headers["etag"]):
        return Response(None, 304, headers)
    body = await _encode(outputs, form)
    if body is None:
        return _ArrayStream(json_pieces(outputs), 200, headers, JSON)
    headers["accept-ranges"] = "bytes"
    nbytes = body.nbytes
    part = _wanted_part(exchange.header(b"range"), nbytes)
    if part is None or exchange.header(b"if-range") not in ("", headers["etag"]):
        return _streamed(body, 0, nbytes, 200, headers)
    start, stop = part
    if start >= stop:
        error = InvalidRequestError(f"the range lies outside the reply's {nbytes:,} bytes", status=416)
        return problem_response(error, {"content-range": f"bytes */{nbytes}"})
    return _streamed(
        body, start, stop, 206, headers | {"content-range": f"bytes {start}-{stop - 1}/{nbytes}"}
    )


def _wanted_part(header: str, nbytes: int) -> tuple[int, int] | None:
    """The start and stop that a `Range` header asks for, or None unless it is one well-formed range."""
    first, last = match.groups() if (match := _RANGE.fullmatch(header)) else ("", "")
    if not first:
        return (max(0, nbytes - int(last)), nbytes) if last else None
    if last and int(last) < int(first):
        return None
    return int(first), min(int(last) + 1, nbytes) if last else nbytes


def _streamed(body: Body, start: int, stop: int, status: int, headers: dict[str, str]) -> Response:
    headers = headers | {"content-length": str(stop - start)}
    is_ready = stop - start == body.nbytes and all(map(_is_ready, body.arrays))
    pieces = _in_turn(body) if is_ready else _paged_in(body, start, stop)
    return _ArrayStream(pieces, status, headers, body.media_type)


def _is_ready(array: Array) -> bool:
    """True if the array's bytes can be sent as they lie, in memory that NumPy allocated."""
    owner = array if array.base is None else array.base
    return array.flags.c_contiguous and isinstance(owner, np.ndarray) and owner.flags.owndata


async def _in_turn(body: Body) -> AsyncIterator[memoryview]:
    for chunk in body:
        yield chunk
        await asyncio.sleep(0)  # a client that reads quickly would never make it wait


def _paged_in(body: Body, start: int, stop: int) -> Iterator[memoryview]:
    """The bytes in a range, copied out of their file, which may be damaged before they are sent.

    It runs in a thread, so the loop never waits for the disk.
    """
    offset = 0
    for chunk in body:
        part = chunk[max(0, start - offset) : stop - offset]
        if part:
            yield np.frombuffer(part, np.uint8).copy().data
        offset += len(chunk)
        if offset >= stop:
            return

"""Receives a body within the limits: into memory if there is room, and otherwise into a mapped file."""

import asyncio
import itertools
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator

import numpy as np
from starlette.requests import ClientDisconnect, Request

from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.raw import Buffer
from tilemul_service._http.exchange import Exchange, exchange_of
from tilemul_service._http.sections import CompressedSections, is_compressed
from tilemul_service._http.waiting import in_thread_while_wanted

# A body up to these sizes is decoded on the event loop, which spares it the hop to a thread.
ON_LOOP_BYTES = 1 << 20
JSON_ON_LOOP_BYTES = 128 << 10

_LEAD_BYTES = 256 << 10  # read before deciding where the body goes
_WRITE_BYTES = 8 << 20
_LONGEST_LINE_BYTES = 17 << 20  # more than a table may have
_MEMORY_STEP_BYTES = 2 << 20  # a huge page
_STRIPPED_BY_CURL = re.compile(rb"[\r\n\0]")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,4096}[\[{]")


def is_json(body: Buffer) -> bool:
    # A binary file may begin with a count that looks like a bracket, but then a zero byte follows.
    return _JSON_START.match(body) is not None and b"\0" not in bytes(body[:8])


def check_line_breaks(exchange: Exchange, body: Buffer) -> None:
    """Refuses a file that `curl -d` may have run into one line. Its headers are those of `--data-binary`."""
    is_form = exchange.headers.get(b"content-type", b"").startswith(b"application/x-www-form-urlencoded")
    if is_form and _STRIPPED_BY_CURL.search(body, 0, _LONGEST_LINE_BYTES) is None:
        raise BadFileError(
            "the file has no line break, and `curl -d` strips them, so use `curl --data-binary @FILE`. "
            "If it is one line, end it with a line break"
        )


def _check_size(exchange: Exchange, nbytes: int, json_advice: str | None = None) -> None:
    """Refuses a body over the limit. With `json_advice`, the limit for JSON applies too."""
    settings = exchange.service.settings
    if nbytes > settings.max_body_bytes:
        raise TooLargeError(f"the body is over this server's limit of {settings.max_body_bytes:,} bytes")
    if json_advice and nbytes > settings.max_json_bytes:
        raise TooLargeError(
            f"the body is over this server's limit for JSON, {settings.max_json_bytes:,} bytes; {json_advice}"
        )


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message["body"], message["more_body"]


async def receive_body(request: Request, *, json_advice: str = "send .npy or safetensors") -> Buffer:
    """Reads the whole body, and undoes its `Content-Encoding`. Its memory lasts until the reply is over."""
    exchange = exchange_of(request)
    compressed = is_compressed(exchange.header(b"content-encoding"))
    body = await receive_as_sent(request, may_be_json=not compressed, json_advice=json_advice)
    if not compressed or not len(body):
        return body
    scratch = exchange.service.scratch
    return await in_thread_while_wanted(
        request, lambda check_wanted: scratch.join(_inflated(exchange, body, json_advice, check_wanted))
    )


def _inflated(
    exchange: Exchange, body: Buffer, json_advice: str, check_wanted: Callable[[], None]
) -> Iterator[Buffer]:
    """Yields a compressed body's content, for as long as it is within the limits."""
    sections = CompressedSections(body, exchange.service.scratch)
    lead = sections.read(_LEAD_BYTES)
    advice, nbytes = json_advice if is_json(lead) else None, 0
    for piece in itertools.chain([lead], sections.pieces(sys.maxsize)):
        check_wanted()
        nbytes += len(piece)
        _check_size(exchange, nbytes, advice)
        yield piece


async def receive_as_sent(request: Request, *, may_be_json: bool, json_advice: str) -> Buffer:
    """Reads the whole body, and leaves its `Content-Encoding` to the caller."""
    exchange = exchange_of(request)
    if exchange.headers.get(b"content-type", b"").startswith(b"multipart/"):
        raise BadFileError("send the file itself as the body, as `curl --data-binary @FILE` does", status=415)
    promised = int(exchange.headers.get(b"content-length", 0))
    _check_size(exchange, promised)
    lead, more = await _next_chunk(request)
    while more and len(lead) < _LEAD_BYTES:
        if may_be_json and len(lead) > 8 and is_json(lead):
            _check_size(exchange, promised, json_advice)
        chunk, more = await _next_chunk(request)
        lead += chunk
    advice = json_advice if may_be_json and is_json(lead) else None
    _check_size(exchange, max(promised, len(lead)), advice)
    if not more:
        return lead

    async def chunks() -> AsyncIterator[bytes]:
        yield lead
        received, more = len(lead), True
        while more:
            chunk, more = await _next_chunk(request)
            received += len(chunk)
            _check_size(exchange, received, advice)
            yield chunk

    if promised:
        return await _into_memory(request, chunks(), promised)
    return await _into_file(chunks(), promised, exchange)


async def _into_memory(request: Request, chunks: AsyncIterator[bytes], nbytes: int) -> Buffer:
    """Reads a body into memory, charging the budget as it arrives, or into a file if that runs out."""
    exchange = exchange_of(request)
    memory = exchange.service.memory
    if not memory.take(nbytes):
        return await _into_file(chunks, nbytes, exchange)
    memory.give_back(nbytes)
    filled = taken = 0
    exchange.cleanups.append(lambda: memory.give_back(taken))
    body = np.empty(nbytes, np.uint8).data  # NumPy asks for huge pages, and does not clear them twice
    fill = request.scope.get("fill")
    while filled < nbytes:
        if filled >= taken:
            step = min(filled + _MEMORY_STEP_BYTES, nbytes) - taken
            if not memory.take(step):
                return await _into_file(chunks, nbytes, exchange, body[:filled])
            taken += step
        if filled and fill and await fill(request.scope, body[filled:taken], nbytes - filled):
            filled = taken
        else:
            chunk = await anext(chunks)
            body[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    return body


async def _into_file(
    chunks: AsyncIterator[bytes], promised_bytes: int, exchange: Exchange, start: Buffer = b""
) -> Buffer:
    """Reads a body into a mapped file, which grows as it arrives. One that cannot fit is refused at once."""
    disk = exchange.service.disk
    await asyncio.to_thread(disk.check_room, promised_bytes)
    draft = await asyncio.to_thread(disk.draft, 0)
    exchange.cleanups.append(draft.discard_soon)
    batch, received, written = [start], len(start), 0

    def write() -> None:
        draft.reserve(received)
        draft.append(batch)

    async for chunk in chunks:
        batch.append(chunk)
        received += len(chunk)
        if received - written >= _WRITE_BYTES:
            await asyncio.to_thread(write)
            batch, written = [], received
    await asyncio.to_thread(write)
    return draft.mapping()

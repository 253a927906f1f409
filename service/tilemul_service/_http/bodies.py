"""Receives a body within the limits: into memory if there is room, and otherwise into a mapped file."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator

import numpy as np
from starlette.requests import ClientDisconnect, Request

from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.raw import Buffer
from tilemul_service._http.exchange import Exchange, exchange_of

# A body up to these sizes is decoded on the event loop, which spares it the hop to a thread.
ON_LOOP_BYTES = 1 << 20
JSON_ON_LOOP_BYTES = 128 << 10
CURL_ADVICE = "`curl -d` strips line breaks from a file, so use `curl --data-binary @FILE`"

_LEAD_BYTES = 256 << 10  # read before deciding where the body goes
_WRITE_BYTES = 8 << 20
_LINE_BREAK = re.compile(rb"[\r\n]")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,4096}[\[{]")


def is_json(body: Buffer) -> bool:
    return _JSON_START.match(body) is not None and not tensors.recognises(body)


def may_have_lost_line_breaks(exchange: Exchange, body: Buffer) -> bool:
    """`curl -d @FILE` strips them, and sends the same headers as `--data-binary`, so this is only a sign."""
    is_form = exchange.headers.get(b"content-type") == b"application/x-www-form-urlencoded"
    return is_form and _LINE_BREAK.search(body, 0, _LEAD_BYTES) is None


def _check_size(exchange: Exchange, nbytes: int, *, in_json: bool) -> None:
    settings = exchange.service.settings
    if nbytes > settings.max_body_bytes:
        raise TooLargeError(f"the body is over this server's limit of {settings.max_body_bytes:,} bytes")
    if in_json and nbytes > settings.max_json_bytes:
        raise TooLargeError(
            f"the body is over this server's limit for JSON, {settings.max_json_bytes:,} bytes; "
            "send .npy or safetensors"
        )


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message["body"], message["more_body"]


async def receive_body(request: Request, *, may_be_json: bool = True) -> Buffer:
    """The body, which is valid until the reply is over."""
    exchange = exchange_of(request)
    if exchange.headers.get(b"content-type", b"").startswith(b"multipart/"):
        raise BadFileError("send the file itself as the body, as `curl --data-binary @FILE` does", status=415)
    promised = int(exchange.headers.get(b"content-length", 0))
    _check_size(exchange, promised, in_json=False)
    lead, more = await _next_chunk(request)
    while more and len(lead) < _LEAD_BYTES:
        _check_size(exchange, promised, in_json=may_be_json and len(lead) > 8 and is_json(lead))
        chunk, more = await _next_chunk(request)
        lead += chunk
    # A whole .npy file has a NUL in its version, and `curl -d` strips those too.
    if lead.startswith(npy.MAGIC) and b"\0" not in lead[:8] and may_have_lost_line_breaks(exchange, lead):
        raise BadFileError(f"the .npy file's header has no end; {CURL_ADVICE}")
    in_json = may_be_json and is_json(lead)
    _check_size(exchange, max(promised, len(lead)), in_json=in_json)
    if not more:
        return lead

    async def chunks() -> AsyncIterator[bytes]:
        yield lead
        received, more = len(lead), True
        while more:
            chunk, more = await _next_chunk(request)
            received += len(chunk)
            _check_size(exchange, received, in_json=in_json)
            yield chunk

    memory = exchange.service.memory
    if promised and memory.take(promised):
        exchange.cleanups.append(functools.partial(memory.give_back, promised))
        return await _into_memory(chunks(), promised)
    return await _into_file(chunks(), promised, exchange)


async def _into_memory(chunks: AsyncIterator[bytes], nbytes: int) -> Buffer:
    body, filled = (
        np.empty(nbytes, np.uint8).data,
        0,
    )  # NumPy asks for huge pages, and does not clear them twice
    async for chunk in chunks:
        body[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return body[:filled]


async def _into_file(chunks: AsyncIterator[bytes], promised_bytes: int, exchange: Exchange) -> Buffer:
    draft = await asyncio.to_thread(exchange.service.disk.draft, promised_bytes)
    exchange.cleanups.append(draft.discard_soon)
    batch: list[bytes] = []
    batch_bytes = 0
    async for chunk in chunks:
        batch.append(chunk)
        batch_bytes += len(chunk)
        if batch_bytes >= _WRITE_BYTES:
            await asyncio.to_thread(draft.append, batch)
            batch, batch_bytes = [], 0
    await asyncio.to_thread(draft.append, batch)
    return draft.mapping()

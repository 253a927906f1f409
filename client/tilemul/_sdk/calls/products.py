"""Asking for a product: at once, as a job, or only for its plan."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilemul._contract.errors import InvalidRequestError, NotFoundError
from tilemul._contract.records import JobRecord, MatrixRecord
from tilemul._contract.wire import raw
from tilemul._display.plan import Plan
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Channel, Meter
from tilemul._sdk import arguments
from tilemul._sdk.calls import jobs
from tilemul._sdk.calls.bodies import (
    IN_MEMORY,
    Destination,
    destination,
    encode_product,
    post,
    report_header_notes,
    result_of,
)
from tilemul._sdk.operands import OperandLike, Out, Stored
from tilemul._sdk.result_arrays import ARRAYS, copy_into

# How long a request waits for its product before it becomes a job. A job costs writes to the server's
# disk, and in return it reports progress and outlives a broken connection.
_WAIT_SECONDS = 10.0
_WAIT_SECONDS_WITH_BARS = 1.0

_READY_TO_SEND = (np.ndarray, Stored, str)


async def matmul(
    channel: Channel,
    a: OperandLike,
    b: OperandLike,
    options: Mapping[str, Any],
    out: Out | None,
    progress: bool,
) -> Any:
    """The result, which with `store_as` is a `MatrixRecord`."""
    store_as = options.get("store_as")
    arguments.expect_one_destination(store_as, out)
    if isinstance(out, ARRAYS):
        return copy_into(out, await matmul(channel, a, b, options, None, progress))
    body = await _encoded(channel, a, b, options)
    # A product that replaces its own operand must not run twice, and only a job remembers its key.
    replaces_operand = store_as is not None and any(isinstance(x, str) and x == store_as for x in (a, b))
    path = "/v1/jobs" if replaces_operand else "/v1/matmul"
    try:
        if out is None and not progress:
            return await _ask(channel, path, body, IN_MEMORY, None, stores=store_as is not None)
        with destination(out) as to, progress_bars(progress) as meter:
            return await _ask(channel, path, body, to, meter, stores=store_as is not None)
    except NotFoundError as error:
        raise arguments.path_explained(error, a, b) from None


async def _ask(
    channel: Channel, path: str, body: raw.Body, to: Destination, meter: Meter | None, *, stores: bool
) -> Any:
    prefer = _preference(_WAIT_SECONDS_WITH_BARS if meter else _WAIT_SECONDS, channel.transport.timeout)
    request = post(path, body, {"Idempotency-Key": _new_key(), "Prefer": prefer, "Accept": to.accept})
    reply = await channel.fetch(request, sink=to.sink, meter=meter)
    report_header_notes(reply)
    if reply.status == 202:
        return await _see_through(channel, reply.parse(JobRecord), to, meter)
    return reply.parse(MatrixRecord) if stores else result_of(reply, to)


@functools.lru_cache(maxsize=16)
def _preference(wait_seconds: float, timeout: float | None) -> str:
    return f"respond-async, wait={round(min(wait_seconds, (timeout or np.inf) / 2), 3):g}"


async def submit(
    channel: Channel,
    a: OperandLike,
    b: OperandLike,
    options: Mapping[str, Any],
    key: str | None,
    progress: bool,
) -> JobRecord:
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise InvalidRequestError("idempotency_key must be printable ASCII, and not empty")
    headers = {"Idempotency-Key": key or _new_key()}
    for header, operand in (("Tilemul-A-Name", a), ("Tilemul-B-Name", b)):
        if (
            isinstance(operand, Stored) and operand._record.name
        ):  # it travels as an id, which may have several
            headers[header] = operand._record.name
    request = post("/v1/jobs", await _encoded(channel, a, b, options), headers)
    with progress_bars(progress) as meter, _paths_explained(a, b):
        reply = await channel.fetch(request, meter=meter)
    report_header_notes(reply)
    return reply.parse(JobRecord)


async def explain(channel: Channel, a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> Plan:
    with _paths_explained(a, b):
        reply = await channel.fetch(post("/v1/explain", await _encoded(channel, a, b, options)))
    report_header_notes(reply)
    return reply.parse(Plan)


@contextlib.contextmanager
def _paths_explained(*operands: OperandLike) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise arguments.path_explained(error, *operands) from None


async def _see_through(channel: Channel, job: JobRecord, to: Destination, meter: Meter | None) -> Any:
    """The result of a job that the caller never sees, so whatever happens, nothing of it may linger."""
    try:
        job = await jobs.wait(channel, job, None, meter)
        return await jobs.collect(channel, job, to, meter)
    finally:
        await jobs.abandon(channel, job)


def _new_key() -> str:
    return os.urandom(16).hex()


async def _encoded(channel: Channel, a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> raw.Body:
    if isinstance(a, _READY_TO_SEND) and isinstance(b, _READY_TO_SEND):
        return encode_product(a, b, options)
    return await channel.transport.compute(lambda: encode_product(a, b, options))

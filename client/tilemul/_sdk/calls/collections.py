"""Creating, changing and searching collections. What one request cannot take goes in batches."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilemul._contract import collections as checks
from tilemul._contract.collections import MAX_CALL_ROWS, CollectionRecord, Id
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import BadFileError, ConflictError, InvalidRequestError
from tilemul._contract.names import check_name
from tilemul._contract.wire import collection_replies as replies
from tilemul._contract.wire import collection_requests as requests
from tilemul._contract.wire import tensors
from tilemul._contract.wire.raw import Body, Buffer
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Channel, Reply, target
from tilemul._sdk.calls.bodies import post
from tilemul._sdk.foreign import adapted, as_matrix, as_records

Where: TypeAlias = Mapping[str, Any] | None
T = TypeVar("T")

BATCH_BYTES = 64 << 20
_QUICK_ROWS = 256  # so few are checked on the event loop, sooner than a thread could start


def _path(name: object, *action: str) -> str:
    if not isinstance(name, str):
        raise InvalidRequestError(f"a collection's name is a string, not {repr(name)[:60]}")
    return _checked_path(name, *action)


@functools.lru_cache(maxsize=256)
def _checked_path(name: str, *action: str) -> str:
    check_name(name)
    return target("collections", name, *action)


async def create(
    channel: Channel, name: str, dim: int, metric: str, dtype: Any, exist_ok: bool
) -> CollectionRecord:
    body = requests.encode({"dim": dim, "metric": metric, "dtype": supported_dtype(dtype).name})
    reply = await channel.fetch(post(_path(name), body, {"Idempotency-Key": os.urandom(16).hex()}, "PUT"))
    record = reply.parse(CollectionRecord)
    if reply.status != HTTPStatus.CREATED and not exist_ok:
        raise ConflictError(
            f"the collection {name!r} exists already; to open it, pass exist_ok=True or --exist-ok"
        )
    return record


async def find(channel: Channel, name: str) -> CollectionRecord:
    return await channel.fetch_json("GET", _path(name), CollectionRecord)


async def find_all(channel: Channel) -> list[CollectionRecord]:
    return await channel.fetch_list("collections", CollectionRecord)


async def drop(channel: Channel, name: str) -> None:
    await channel.delete(_path(name))


async def _ask(channel: Channel, name: str, action: str, body: Body) -> Reply:
    return await channel.fetch(post(_path(name, action), body))


async def _ask_for_tensors(
    channel: Channel, name: str, action: str, body: Body, decode: Callable[[Buffer], T]
) -> T:
    reply = await channel.fetch(post(_path(name, action), body, {"Accept": tensors.MEDIA_TYPE}))
    try:
        return decode(reply.body)
    except BadFileError as error:
        raise reply.foreign() from error


def _vectors(value: Any, what: str) -> Any:
    """Lists stay lists, so that an error can name their row, and their numbers have no type yet."""
    if isinstance(value, list | tuple):
        return [item if type(item) in (list, float) else adapted(item, what) for item in value]
    return as_matrix(value, what)


def _checked_rows(
    record: CollectionRecord, ids: Any, vectors: Any, metadata: Any
) -> tuple[list[Id], Array, list[bytes] | None]:
    ids = checks.checked_ids(ids)
    checks.check_distinct(ids)
    vectors = checks.checked_vectors(_vectors(vectors, "vectors"), record.dim, record.dtype)
    checks.check_lengths(len(ids), vectors=len(vectors))
    if metadata is None:
        return ids, vectors, None
    texts = checks.metadata_texts(checks.listed(as_records(metadata), "metadata"))
    checks.check_lengths(len(ids), metadata=len(texts))
    return ids, vectors, texts


def _batches(vectors: Array, texts: list[bytes] | None, most_rows: int) -> Iterator[slice]:
    text_bytes = np.zeros(len(vectors), int) if texts is None else np.fromiter(map(len, texts), int)
    ends = np.append(0, np.cumsum(text_bytes + vectors.shape[1] * vectors.itemsize))
    start = 0
    while start < len(vectors):
        fitting = int(np.searchsorted(ends, ends[start] + BATCH_BYTES, "right")) - 1
        yield slice(start, start := min(fitting, start + most_rows))


async def upsert(
    channel: Channel,
    record: CollectionRecord,
    ids: Any,
    vectors: Any,
    metadata: Any,
    batch_rows: int,
    progress: bool,
) -> None:
    """Every row is checked before the first is sent."""
    if not isinstance(batch_rows, int | np.integer) or not 1 <= batch_rows <= MAX_CALL_ROWS:
        raise InvalidRequestError(f"batch_rows must be a whole number from 1 to {MAX_CALL_ROWS:,}")
    given = record, ids, vectors, metadata
    if isinstance(ids, list) and len(ids) <= _QUICK_ROWS:
        ids, vectors, texts = _checked_rows(*given)
    else:
        ids, vectors, texts = await channel.transport.compute(lambda: _checked_rows(*given))
    with progress_bars(progress) as meter:
        for batch in _batches(vectors, texts, batch_rows):
            body = requests.encode_upsert(ids[batch], vectors[batch], texts and texts[batch])
            try:
                (await _ask(channel, record.name, "upsert", body)).parse(replies.Upserted)
            except BaseException as error:
                if batch.start:
                    error.add_note(f"The first {batch.start:,} rows were written.")
                raise
            if meter:
                meter("rows", batch.stop, len(ids))


def _id_batches(ids: Any, most: int) -> list[list[Id]]:
    ids = checks.checked_ids(ids)
    return [ids[start : start + most] for start in range(0, len(ids) or 1, most)]


async def delete(channel: Channel, name: str, ids: Any, where: Where) -> int:
    deleted = 0
    for batch in [None] if ids is None else _id_batches(ids, MAX_CALL_ROWS):
        reply = await _ask(channel, name, "delete", requests.encode({"ids": batch, "where": where}))
        deleted += reply.parse(replies.Deleted).deleted
    return deleted


async def get(channel: Channel, name: str, ids: Any) -> replies.Rows:
    parts = []
    for batch in _id_batches(ids, MAX_CALL_ROWS):
        body = requests.encode({}, ids=requests.id_tensor(batch))
        rows, _ = await _ask_for_tensors(channel, name, "get", body, replies.decode_rows)
        parts.append(rows)
    if len(parts) == 1:
        return parts[0]
    return replies.Rows(
        [id for part in parts for id in part.ids],
        np.concatenate([part.vectors for part in parts]),
        [fields for part in parts for fields in part.metadata],
    )


async def count(channel: Channel, name: str, where: Where) -> int:
    return (
        (await _ask(channel, name, "count", requests.encode({"where": where}))).parse(replies.Counted).count
    )


async def page(
    channel: Channel, name: str, where: Where, after: str | None, limit: int
) -> tuple[replies.Rows, str | None]:
    body = requests.encode({"where": where, "after": after, "limit": limit})
    return await _ask_for_tensors(channel, name, "rows", body, replies.decode_rows)


async def search(
    channel: Channel, record: CollectionRecord, queries: Any, **members: Any
) -> replies.Hits | list[replies.Hits]:
    queries = _vectors(queries, "queries")
    if not isinstance(queries, np.ndarray):
        queries = checks.checked_queries(queries, record.dim, record.dtype)
    body = requests.encode(members, queries=queries)
    return await _ask_for_tensors(channel, record.name, "search", body, replies.decode_hits)


async def to_matrix(channel: Channel, name: str, matrix_name: str | None, where: Where) -> replies.Exported:
    body = requests.encode({"name": matrix_name, "where": where})
    return (await _ask(channel, name, "matrix", body)).parse(replies.Exported)

"""The requests that create, change and search collections. Their names and rows are checked already."""

import os
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from tilemul._contract.collections import CollectionRecord, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire import collection_replies as replies
from tilemul._contract.wire import collection_requests as requests
from tilemul._contract.wire import tensors
from tilemul._contract.wire.raw import Body, Buffer
from tilemul._http.channel import Channel, Reply
from tilemul._sdk.calls.bodies import post
from tilemul._sdk.operands import Where

T = TypeVar("T")


def _path(name: str, *action: str) -> str:
    return "/".join(["/v1/collections", name, *action])  # a checked name needs no quoting


async def create(channel: Channel, name: str, settings: Mapping[str, Any]) -> tuple[CollectionRecord, bool]:
    """The collection, and whether it is new."""
    headers = {"Idempotency-Key": os.urandom(16).hex()}
    reply = await channel.fetch(post(_path(name), requests.encode(settings), headers, "PUT"))
    return reply.parse(CollectionRecord), reply.status == HTTPStatus.CREATED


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


async def upsert(
    channel: Channel, name: str, ids: list[Id], vectors: Array, texts: list[bytes] | None
) -> None:
    (await _ask(channel, name, "upsert", requests.encode_upsert(ids, vectors, texts))).parse(replies.Upserted)


async def delete(channel: Channel, name: str, ids: list[Id] | None, where: Where) -> int:
    reply = await _ask(channel, name, "delete", requests.encode({"ids": ids, "where": where}))
    return reply.parse(replies.Deleted).deleted


async def get(channel: Channel, name: str, ids: list[Id]) -> replies.Rows:
    body = requests.encode({}, ids=requests.id_tensor(ids))
    rows, _ = await _ask_for_tensors(channel, name, "get", body, replies.decode_rows)
    return rows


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
    channel: Channel, name: str, queries: Array, members: Mapping[str, Any]
) -> replies.Hits | list[replies.Hits]:
    body = requests.encode(members, queries=queries)
    return await _ask_for_tensors(channel, name, "search", body, replies.decode_hits)


async def to_matrix(
    channel: Channel, name: str, matrix_name: str | None, where: Where
) -> tuple[MatrixRecord, list[Id]]:
    body = requests.encode({"name": matrix_name, "where": where})
    exported = (await _ask(channel, name, "matrix", body)).parse(replies.Exported)
    return exported.matrix, exported.ids
